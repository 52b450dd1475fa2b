"""Listing, setting, deleting and evicting rows, and an optimizer for each key."""

import os
import random
import signal
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kv import training
from tests.support.ranks import Job, alone, on_ranks
from tests.support.values import assert_same_bits, noise
from topocomm import kv

IDS = st.lists(st.sampled_from([*range(150), 2**63, 2**64 - 1]), max_size=90)
STEPS = st.lists(st.tuples(st.sampled_from(["push", "push", "set", "delete", "pull", "evict"]), IDS), max_size=12)


class Model:
    """A table under SGD with a momentum of 1 and a rate of 1, as a dictionary of [value, momentum, last push]."""

    def __init__(self):
        self.rows, self.pushes = {}, 0

    def do(self, call, ids, values):
        before = len(self.rows)
        if call in ("delete", "evict"):
            idle = [each for each, row in self.rows.items() if self.pushes - row[2] >= len(ids) % 4]
            self.rows = {each: row for each, row in self.rows.items() if each not in (idle if call == "evict" else ids)}
            return before - len(self.rows)
        self.pushes += call == "push"
        for each in set(ids):
            row = self.rows.setdefault(each, [0, 0, self.pushes])
            own = [value for other, value in zip(ids, values, strict=True) if other == each]
            if call == "push":
                row[:] = row[0] - row[1] - sum(own), row[1] + sum(own), self.pushes
            elif call == "set":
                row[0], row[2] = own[-1], self.pushes
        return None


def do(store, call, ids, values):
    rows = np.outer(values, [1, 2]).astype(np.float32)
    if call == "pull":
        store.row_sparse_pull("t", row_ids=ids)
        return None
    if call == "evict":
        return store.evict("t", idle_pushes=len(ids) % 4)
    if call == "delete":
        return store.delete_rows("t", row_ids=ids)
    return (store.push if call == "push" else store.set_rows)("t", rows, row_ids=ids)


def assert_like(store, model):
    ids = sorted(model.rows)
    assert (store.row_ids("t").tolist(), store.num_rows("t")) == (ids, len(ids))
    pulled = store.row_sparse_pull("t", row_ids=[*ids, 999], create=False).tolist()
    assert pulled == [*([model.rows[each][0], 2 * model.rows[each][0]] for each in ids), [0, 0]]


@pytest.mark.parametrize("kind", ["local", "dist_async", "servers"])
@given(STEPS, st.integers(0, 12))
def test_every_edit_matches_a_dictionary_also_across_a_checkpoint(create, tmp_path_factory, kind, steps, reload):
    with create(kind) as store:
        store.init_table("t", 2)
        store.set_optimizer("sgd", lr=1, momentum=1)
        model = Model()
        for number, (call, ids) in enumerate(steps):
            if number == reload:
                store.save(path := tmp_path_factory.getbasetemp() / "table")
                store.load(path)
            values = list(range(number, number + len(ids)))
            assert do(store, call, ids, values) == model.do(call, ids, values)
            assert_like(store, model)


def editing_together():
    chooser, model = random.Random(0), Model()
    with kv.create("dist_sync") as store:
        store.init_table("t", 2)
        store.set_optimizer("sgd", lr=1, momentum=1)
        for call in ["push", "set", "push", "delete", "pull", "push", "evict", "push"] * 2:
            ids, values = chooser.choices(range(60), k=30 + 3 * (call == "push")), chooser.choices(range(9), k=33)
            values, own = values[: len(ids)], slice(store.rank * len(ids) // 3, (store.rank + 1) * len(ids) // 3)
            assert do(store, call, ids[own], values[own]) == model.do(call, ids, values)
            assert_like(store, model)
        return len(model.rows)


def test_synchronous_workers_edit_one_table():
    assert min(on_ranks(editing_together, 3)) > 0


def evicting_for_ever():
    with kv.create("dist_async") as store:
        store.init_table("t", 8)
        for push in range(10**9 * store.rank):
            ids = np.random.default_rng([os.getpid(), push]).integers(1, 1 << 20, 20_000)
            store.set_rows("t", np.outer(ids, np.ones(8)).astype(np.float32), row_ids=ids)
            store.delete_rows("t", row_ids=ids[::3])
            store.delete_rows("t", row_ids=ids[1::3])
        while not Path(os.environ["DONE"]).exists():
            time.sleep(0.01)
        ids = store.row_ids("t")
        rows = store.row_sparse_pull("t", row_ids=ids, create=False)
        # A row whose set_rows was undone reads as new.
        is_right = (rows == ids[:, None]).all(axis=1)
        assert (is_right | (rows == 0).all(axis=1)).all()
        assert len(np.unique(ids)) == len(ids) == store.delete_rows("t", row_ids=ids)
        return int(is_right.sum())


def killed_while_deleting():
    job, chooser = Job(evicting_for_ever, 2), random.Random(0)
    time.sleep(0.3)
    for _ in range(25):
        time.sleep(chooser.uniform(0.02, 0.06))
        job.restart(1, signal.SIGKILL)
    os.kill(job.pids[1], signal.SIGKILL)
    Path(os.environ["DONE"]).touch()
    return job.results()[0]


@pytest.mark.full
def test_a_worker_that_is_killed_while_it_deletes_leaves_every_row_with_its_id(tmp_path):
    assert alone(killed_while_deleting, env={"DONE": str(tmp_path / "done")}) > 1000


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def streaming(kind, batches):
    rows, sizes = np.ones((10_000, 16), np.float32), []
    with kv.create(kind) as store:
        store.init_table("t", 16)
        store.set_optimizer("adagrad")
        for batch in range(batches):
            store.push("t", rows, row_ids=np.arange(10_000) + 10_000 * batch)
            if batch % 10 == 9:
                store.evict("t", idle_pushes=10)
                sizes.append(resident_bytes())
        return store.num_rows("t"), max(sizes[2:]) - sizes[2]


@pytest.mark.parametrize("batches", [100, pytest.param(1000, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", ["local", "dist_async"])
def test_memory_stays_flat_under_a_stream_of_new_ids(kind, batches):
    rows, growth = alone(streaming, kind, batches)
    # Ten batches take 14 MB.
    assert (rows, growth < 7e6) == (100_000, True)


def test_each_key_may_have_its_own_optimizer(store, tmp_path):
    start, gradients = noise(1, 5)[0], noise(4, 5, seed=1)
    expected = [torch.tensor(start, requires_grad=True) for _ in range(3)]
    optimizers = [
        torch.optim.Adam([expected[0]], 0.1),
        torch.optim.SGD([expected[1]], 0.5, 0.9),
        torch.optim.Adagrad([expected[2]], 0.2),
    ]
    store.init(["a", "b", "c", "count"], [start, start, start, np.zeros(1, int)])
    store.set_optimizer("adam", keys=["a"], lr=0.1)
    store.set_optimizer("sgd", keys="b", lr=0.5, momentum=0.9)
    store.push("count", np.full(1, 7))
    store.set_optimizer("adagrad", lr=0.2)
    for step, gradient in enumerate(gradients):
        if step == 2:
            store.save(tmp_path / "c")
            store.load(tmp_path / "c")
            store.set_learning_rate(0.3, keys=["a"])
            optimizers[0].param_groups[0]["lr"] = 0.3
        store.push(["a", "b", "c"], [gradient] * 3)
        for each, optimizer in zip(expected, optimizers, strict=True):
            each.grad = torch.tensor(gradient)
            optimizer.step()
    np.testing.assert_allclose(store.pull(["a", "b", "c"]), [each.detach() for each in expected], 1e-5)
    assert (store.learning_rate, store.pull("count")) == (0.2, 7)


def with_mixed_optimizers():
    with kv.create("dist_sync") as store:
        training.begin(store, None)
        store.set_optimizer("adam", keys=["small", "table"], lr=0.1)
        store.set_optimizer("sgd", keys=["other", "large"], lr=0.5, momentum=0.5)
        for number in range(2):
            training.step(store, number)
        return training.digest(store)


def test_workers_with_several_optimizers_give_the_bits_of_one():
    assert on_ranks(with_mixed_optimizers, 3) == [with_mixed_optimizers()] * 3


def test_pushpull_of_rows_gives_each_id_its_row(store):
    store.init_table("t", 2)
    store.init("w", np.zeros(1, np.float32))
    store.set_optimizer("sgd", lr=1)
    rows, dense = np.arange(8, dtype=np.float32).reshape(2, 2, 2), np.ones(1, np.float32)
    store.pushpull(["t", "w"], [rows, dense], row_ids=[np.array([[5, -1], [9, 5]]), None])
    assert_same_bits(rows, -np.array([[[6, 8], [2, 3]], [[4, 5], [6, 8]]], np.float32))
    assert dense == -1


def test_random_tables_that_would_start_alike_get_a_warning():
    with kv.create() as store, warnings.catch_warnings():
        warnings.simplefilter("error")
        for key, initializer, seed in [(0, "normal", 0), (1, "normal", 1), (2, "zeros", 0), (3, "zeros", 0)]:
            store.init_table(key, 4, initializer, seed=seed)
        with pytest.warns(UserWarning, match="tables 1 and 4 have the same initializer and the seed 1"):
            store.init_table(4, 8, "normal", seed=1)
