"""The modules under DistributedDataParallel, with batches that differ by rank."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

from tests.kv.models import assert_alike, batches, loss, pair, plain_steps
from tests.support.ranks import raised, rank
from tests.support.torch_jobs import job
from topocomm import kv


class Sometimes(nn.Module):
    """On rank 1 it does not use its table."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model[1](torch.ones(len(ids), 4)) if rank() == 1 else self.model(ids)


def train(model):
    """Only rank 1's loss overflows, in the third step."""
    optimizer, scaler = optim.Adagrad(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    for number, halves in enumerate(batches(2, 3 + rank(), seed=rank())):
        optimizer.zero_grad()
        for ids, context in zip(halves, (model.no_sync, nullcontext), strict=True):
            with context():
                scaler.scale(loss(model, ids) * (1e38 if (number, rank()) == (2, 1) else 1)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()


def beside_torch(kinds):
    dist.init_process_group("gloo")
    found = []
    for kind, options in (
        (kind, each) for kind in kinds for each in ("gradient_as_bucket_view", "find_unused_parameters")
    ):
        with kv.create(kind) as store:
            models = pair(store)
            for each in models:
                train(
                    DistributedDataParallel(
                        Sometimes(each) if "unused" in options and kind != "dist_sync" else each, **{options: True}
                    )
                )
            assert_alike(*models)
            found.append([store.num_pushes, *models[0][1].weight.flatten().tolist()])
    return found


def test_every_kind_of_store_gives_torchs_weights_and_the_replicas_keep_the_same_bits():
    first, *others = job(beside_torch, 3, ["local", "dist_sync", "dist_async"], env={"TOPOCOMM": "0"})
    assert (others, {each[0] for each in first}) == ([first] * 2, {4})


@pytest.mark.full
def test_on_servers_too(servers):
    first, second = job(beside_torch, 2, ["dist_async"], env=servers)
    assert first == second


def drifting():
    def attempt(use):
        with kv.create("dist_sync") as store:
            model = pair(store)[0]
            return raised(use, store, model, optim.SGD(model.parameters(), 0.1))

    def outside(store, model, optimizer):
        plain_steps(nn.Sequential(model[0], DistributedDataParallel(model[1])), optimizer)

    def never_synchronised(store, model, optimizer):
        with (wrapped := DistributedDataParallel(model)).no_sync():
            plain_steps(wrapped, optimizer)

    def rescaled(store, model, optimizer):
        store.set_optimizer("sgd", rescale_grad=1 / (2 * 7))
        plain_steps(DistributedDataParallel(model), optimizer)

    def by_hand(store, model, optimizer):
        loss(model, batches(3)[0]).backward()
        for each in model.parameters():
            dist.all_reduce(each.grad.data)

    def skipping_the_table(store, model, optimizer):
        plain_steps(DistributedDataParallel(Sometimes(model), find_unused_parameters=True), optimizer)

    def at_different_rates(store, model, optimizer):
        plain_steps(model, optim.SGD(model.parameters(), 1 + rank()))

    def loaded_on_one_rank(*_):
        with kv.create("local") as own:
            model = pair(own)[0]
            own.set_rows("t", torch.ones(1, 4) * rank(), row_ids=[3])
            plain_steps(DistributedDataParallel(model), optim.SGD(model.parameters()))

    dist.init_process_group("gloo")
    uses = (loaded_on_one_rank, outside, never_synchronised, rescaled, by_hand, skipping_the_table, at_different_rates)
    return list(map(attempt, uses))


def test_what_would_make_replicas_drift_or_mix_rows_is_refused():
    texts = ["same seed", "Put it inside", "outside no_sync", "Remove rescale_grad", "this worker's own ids"]
    texts += ["MismatchError"] * 2
    for errors in job(drifting, 2):
        assert [text if text in error else error for text, error in zip(texts, errors, strict=True)] == texts
