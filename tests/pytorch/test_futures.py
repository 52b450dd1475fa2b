"""Futures and their callbacks, while one rank is ahead of the other. Each case has a new group in one job."""

import gc
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import raised, rank
from tests.support.torch_jobs import job

CASES = {}


def expecting(result):
    def add(function):
        CASES[function.__name__] = function, result
        return function

    return add


def new_group(seconds=3):
    return dist.new_group(timeout=timedelta(seconds=seconds))


def own(scale=1):
    """The two ranks' sum is [1, 3] times the scale."""
    return (torch.arange(2.0) + rank()) * scale


def start(tensor, group):
    return dist.all_reduce(tensor, group=group, async_op=True)


def delay_rank_1(seconds=0.1):
    time.sleep(seconds * rank())


@expecting([0.25, 0.75])
def a_wait_covers_the_callbacks(group):
    def halve(_):
        time.sleep(0.05)
        tensor.div_(2)

    delay_rank_1()
    (work := start(tensor := own(), group)).get_future().then(halve).then(halve)
    work.wait()
    return tensor.tolist()


def halved_slowly(group):
    delay_rank_1()
    work = start(tensor := own(), group)
    work.get_future().then(lambda _: (time.sleep(0.1), tensor.div_(2)))
    return work, tensor


@expecting([0.5, 1.5])
def so_does_polling(group):
    work, tensor = halved_slowly(group)
    while not work.is_completed():
        time.sleep(0.001)
    return tensor.tolist()


@expecting([0.5, 1.5])
def so_does_a_wait_in_another_groups_callback(group):
    other = new_group()
    work, tensor = halved_slowly(group)
    return start(own(), other).get_future().then(lambda _: work.wait() and tensor.tolist()).wait()


@expecting([2, 6])
def destroying_the_group_lets_a_callback_make_its_calls(group):
    delay_rank_1()
    start(tensor := own(), group).get_future().then(lambda _: (time.sleep(0.1), dist.all_reduce(tensor, group=group)))
    dist.destroy_process_group(group)
    return tensor.tolist()


@expecting([True, True])
def a_failed_call_runs_its_callbacks_and_lets_go_of_its_tensor(group):
    def fail():
        delay_rank_1()
        tensor, seen = torch.ones(2 + rank()), []
        future = (work := start(tensor, group)).get_future()
        future.add_done_callback(lambda _: (time.sleep(0.05), seen.append(True)))
        assert "MismatchError" in raised(work.wait)
        return bool(seen), weakref.ref(tensor)

    has_run, alive = fail()
    dist.barrier(group)
    gc.collect()
    return [has_run, alive() is None]


@expecting(2)
def other_futures_are_left_alone(_):
    class Unhashable(torch.futures.Future):
        __hash__ = None

    chained = (future := Unhashable()).then(lambda done: done.wait() + 1)
    future.set_result(1)
    return torch.futures.wait_all([future, chained])[1]


@expecting(0)
def a_completed_work_has_a_completed_future(group):
    pending = 0
    for _ in range(20):
        delay_rank_1(0.002)
        future = (work := start(own(), group)).get_future()
        while not work.is_completed():
            continue
        pending += not future.done()
    return pending


@expecting([1, 3])
def a_finished_calls_future_does_not_wait_for_later_calls(group):
    (work := start(own(), group)).wait()
    delay_rank_1()
    later = dist.all_gather([own(), own()], own(), group=group, async_op=True)
    is_done = (future := work.get_future()).done()
    later.wait()
    return is_done and future.value()[0].tolist()


@expecting([1, 3])
def an_asynchronous_barrier_returns_at_once_after_a_call_of_gloos(group):
    dist.all_reduce(torch.tensor([1]), dist.ReduceOp.BOR, group=group)
    if rank():
        dist.recv(own(), 0, group=group)
    works = start(tensor := own(), group), dist.barrier(group, async_op=True)
    if not rank():
        dist.send(own(), 1, group=group)
    return all(each.wait() for each in works) and tensor.tolist()


@expecting([11, 33])
def a_callback_waits_for_a_later_future(group):
    delay_rank_1()
    first, second = (start(own(scale), group).get_future() for scale in (1, 10))
    return first.then(lambda done: done.value()[0] + second.wait()[0]).wait().tolist()


@expecting([8, 24])
def callbacks_go_to_another_group_and_back(group):
    def second(_):
        delay_rank_1()
        start(tensor, other).get_future().then(lambda _: dist.all_reduce(tensor, group=group)).wait()

    other = new_group()
    delay_rank_1()
    start(tensor := own(2), group).get_future().then(second).wait()
    return tensor.tolist()


def every_case():
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))
    return {name: function(new_group()) for name, (function, _) in CASES.items()}


@pytest.fixture(scope="module")
def results():
    return job(every_case, 2)


@pytest.mark.parametrize("name", CASES)
def test_both_ranks_get_the_result(results, name):
    assert [each[name] for each in results] == [CASES[name][1]] * 2


def in_different_orders():
    """Only rank 0's script makes its next call before the callback does."""
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    if rank():
        dist.recv(own(), 0)
    future = start(own(), None).get_future().then(lambda _: raised(dist.all_reduce, own(10)))
    if rank():
        future.wait()
        return future.value() + raised(dist.all_reduce, own(100))
    work = start(own(100), None)
    dist.send(own(), 1)
    return raised(work.wait) + future.wait()


def test_a_callbacks_call_that_meets_the_scripts_is_an_error():
    for errors in job(in_different_orders, 2):
        assert "the ranks had those in different orders" in errors
