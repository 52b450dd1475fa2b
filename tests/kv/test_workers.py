import numpy as np
import pytest

from tests.kv import training
from tests.support.ranks import on_machines, on_ranks, raised
from tools import vgpu
from topocomm import kv
from topocomm.runtime import memory


def trained(kind, optimizer, steps=3):
    with kv.create(kind, timeout=100) as store:
        training.begin(store, optimizer)
        for number in range(steps):
            training.step(store, number, (None, None))
        if store.rank == 0:
            store.pull("large")
        return training.digest(store)


@pytest.mark.parametrize(
    ("workers", "optimizer"), [(3, "adam"), (2, None), pytest.param(6, "sgd", marks=pytest.mark.full)]
)
def test_any_number_of_workers_gives_the_bits_of_one(workers, optimizer):
    assert on_ranks(trained, workers, "dist_sync", optimizer) == [trained("local", optimizer)] * workers


@pytest.mark.full
def test_also_on_several_machines():
    assert (
        on_machines(trained, "aab", "dist_device_sync", "adagrad", env={"CUDA_VISIBLE_DEVICES": ""})
        == [trained("local", "adagrad")] * 3
    )


def compressed(kind, bits, updates):
    with kv.create(kind) as store:
        store.set_gradient_compression({"type": bits, "threshold": 2})
        training.begin(store, None if updates else "sgd")
        if updates:
            store.set_updater(lambda key, pushed, stored: np.add(stored, pushed, out=stored))
        for number in range(3):
            training.step(store, number, (None,) * (3 // store.num_workers))
        return training.digest(store)


@pytest.mark.parametrize(("bits", "updates"), [("2bit", False), ("1bit", True)])
def test_workers_compress_as_devices_do(bits, updates):
    assert on_ranks(compressed, 3, "dist_sync", bits, updates) == [compressed("local", bits, updates)] * 3


def disagreeing():
    with kv.create("dist_sync") as store:
        store.init(["a", "b"], [np.zeros(2)] * 2)
        errors = [raised(store.push, "ab"[store.rank], np.ones(2)), raised(store.push, "ax"[store.rank], np.ones(2))]
        errors.append(raised(store.set_optimizer, "sgd", lr=1 + store.rank))
        store.push("b", np.ones(2))
        return errors, [each.tolist() for each in store.pull(["a", "b"])]


def test_workers_that_name_other_keys_are_told_so():
    for (keys, unknown, rates), pulled in on_ranks(disagreeing, 2):
        assert keys.startswith("MismatchError")
        assert "passed ['b']" in keys
        assert "no key 'x'" in unknown
        assert rates.startswith("MismatchError")
        assert pulled == [[0, 0], [2, 2]]


def pushed_on_the_copy_engine(kind):
    with kv.create(kind, engine="copy") as store:
        values = [memory.place(np.full(1000, each, np.float32), store.rank) for each in (0, store.rank + 1)]
        store.init("w", values[0])
        vgpu.reset_counters()
        store.pushpull("w", values[1], out=values[0])
        return np.unique(values[0].get()).tolist(), vgpu.calls()["cuMemcpyAsync"] > 0


@pytest.mark.usefixtures("one_engine")
def test_the_workers_use_the_copy_engine_if_it_is_asked_for():
    assert on_ranks(pushed_on_the_copy_engine, 2, "dist_device_sync", machine="dgx1-v100") == [[[3], True]] * 2
