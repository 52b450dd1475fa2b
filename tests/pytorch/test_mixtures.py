"""Seeded mixtures of blocking calls, asynchronous ones, callbacks and sends."""

import random
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import rank
from tests.support.torch_jobs import job


def mixture(seed, steps):
    """The steps whose sums were wrong. All have one length, so a sum that pairs with another step's raises nothing."""
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    sys.setswitchinterval(1e-6)
    ranks, common, private = dist.get_world_size(), random.Random(seed), random.Random(seed + 1 + rank())
    wrong, futures, waits = [], [], []

    def start(step, is_async):
        tensor = torch.empty(16)[:: private.choice([1, 1, 2])][:8].copy_(torch.arange(8) * step + rank())

        def check(_=None):
            if not tensor.equal(torch.arange(8.0) * step * ranks + sum(range(ranks))):
                wrong.append(step)

        if (work := dist.all_reduce(tensor, async_op=is_async)) is None:
            return check()
        waits.append(lambda: check(work.wait()))
        return work

    def shift(step, count):
        sent, got = torch.arange(count) + step * rank(), torch.empty(2 * count)[:: private.choice([1, 2])][:count]
        starts = [lambda: dist.isend(sent.float(), (rank() + 1) % ranks), lambda: dist.irecv(got, (rank() - 1) % ranks)]
        works = [each() for each in starts[:: private.choice([1, -1])]]

        def wait():
            if not all(each.wait() for each in works) or not got.equal(
                torch.arange(count) + step * ((rank() - 1.0) % ranks)
            ):
                wrong.append(step)

        waits.append(wait)

    for step in range(steps):
        if private.random() < 0.1:
            time.sleep(private.random() / 2000)
        kind = common.choice(["blocking", "blocking", "asynchronous", "future", "future", "callback", "shift", "wait"])
        if kind == "future":
            futures.append(start(step, True).get_future())
        elif kind == "callback" and futures:
            futures.append(common.choice(futures).then(lambda _: time.sleep(0)))
        elif kind == "shift":
            shift(step, common.choice([0, 1, 17, 9000, 131_056, 131_057, 300_000]))
        elif kind == "wait":
            torch.futures.wait_all(futures)
            for each in waits:
                each()
            futures, waits = [], []
        else:
            start(step, kind == "asynchronous")
    for each in waits:
        each()
    dist.destroy_process_group()
    return wrong


@pytest.mark.parametrize(("ranks", "steps"), [(2, 3000), pytest.param(3, 30_000, marks=pytest.mark.full)])
def test_every_sum_is_right_when_its_call_or_its_wait_returns(ranks, steps):
    assert job(mixture, ranks, 0, steps) == [[]] * ranks
