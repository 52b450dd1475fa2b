import itertools
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import topocomm
from tests.kv.counting import WORKERS, worker
from tests.support.commands import run, succeeded
from tests.support.ranks import Job, alone, die, on_ranks, raised, rank
from topocomm import kv
from topocomm.polling import poll

DEADLINE = time.monotonic() + 60


def with_kills(pushes, kills):
    may_end, end = os.pipe()
    with tempfile.NamedTemporaryFile() as file:
        progress, chooser = np.memmap(file.name, np.int64, "w+", shape=WORKERS), random.Random(0)
        job = Job(worker, WORKERS, pushes, file.name, may_end)
        for kill in range(kills):
            # Paced by the pushes, so that the kills fall among them on a machine of any speed.
            assert poll(lambda kill=kill: progress[1:].min() > kill * pushes // kills, 100)
            job.restart(chooser.randrange(1, WORKERS), signal.SIGKILL)
        os.write(end, b".")
        return job.results(500)


@pytest.mark.parametrize(
    ("pushes", "kills"),
    [(1000, 15), pytest.param(25_000, 0, marks=pytest.mark.full), pytest.param(25_000, 300, marks=pytest.mark.full)],
)
def test_every_push_counts_once_and_whole_though_workers_are_killed_and_rejoin(pushes, kills):
    assert alone(with_kills, pushes, kills) == [[pushes] * (1 + WORKERS) + [1 + WORKERS * pushes]] * WORKERS


def interrupted_in_the_middle(how):
    def updater(key, pushed, stored):
        stored += pushed
        if key == "b" and pushed[0] == 100:
            die() if how == "killed" else 1 / 0

    with kv.create("dist_async", timeout=20) as store:
        store.init(["a", "b"], [np.full(1, float(store.rank))] * 2)
        store.set_updater(updater)
        store.push(["a", "b"], [np.ones(1)] * 2)
        if store.rank == 1:
            assert raised(store.push, ["a", "b"], [np.full(1, 100.0)] * 2).startswith("ZeroDivisionError")
            store.push("a", np.zeros(1))
        store.barrier()
        return [each.item() for each in store.pull(["a", "b"])]


@pytest.mark.parametrize("how", ["killed", "raises"])
def test_a_push_that_ends_half_way_is_undone_and_the_others_carry_on(how):
    assert on_ranks(interrupted_in_the_middle, 2, how)[0] == [2, 2]


def uneven(staleness):
    with kv.create("dist_async", staleness=staleness, timeout=1.5) as store:
        store.init("w", np.zeros(2))
        store.set_optimizer("sgd", lr=1)
        leads = []
        for _ in range(12):
            time.sleep(0.02 * store.rank)
            fast, slow = store.pushpull("w", -np.eye(2)[store.rank])
            leads.append(fast - slow)
        if store.rank:
            time.sleep(2.5)
            return None
        return max(leads), raised(lambda: [store.push("w", np.zeros(2)) for _ in range(9)])


def test_staleness_is_bounded_if_that_is_asked_for(env):
    lead, error = on_ranks(uneven, 2, 2, env=env)[0]
    assert (lead, error) == (3, "CollectiveTimeoutError: Worker 1 did not catch up within 1.5 s.")


def late_with_the_same_script(path):
    with kv.create("dist_async") as store:
        time.sleep(0.5 * rank())
        store.load(path)
        store.set_optimizer("sgd", lr=1)
        if rank() == 0:
            store.set_learning_rate(0.5)
        store.push("w", np.ones(1))
        store.barrier()
        return store.pull("w").item()


def test_a_late_worker_does_not_undo_the_others_by_loading_and_setting_up_again(tmp_path, env):
    with kv.create() as store:
        store.init("w", np.full(1, 5.0))
        store.save(tmp_path / "c")
    assert on_ranks(late_with_the_same_script, 2, str(tmp_path / "c"), env=env) == [4, 4]


@pytest.mark.parametrize("flags", [(), ("--asynchronous",)])
def test_the_example_learns(flags):
    launch = (sys.executable, "-m", "topocomm", "launch", "-n", "2", "--")
    process = run("examples/logistic_regression.py", "--steps", "150", *flags, prefix=launch)
    assert float(succeeded(process).split()[-1]) > 0.8


def scheduling(rates, is_last):
    with kv.create("dist_async") as store:
        if not is_last:
            # A rank that died before any other had joined could not be told from an earlier run's.
            store.barrier()
        if rank():
            while store.learning_rate != 0.125:
                time.sleep(0.01)
            return True
        store.set_optimizer("sgd", lr=9)
        seen = [store.learning_rate]
        for rate in rates:
            store.set_learning_rate(rate)
            seen.append(store.learning_rate)
        if not is_last:
            die()
        return seen


def with_a_new_scheduler():
    job = Job(scheduling, 2, [8, 7, 6, 5, 4], False)
    os.waitid(os.P_PID, job.pids[0], os.WEXITED | os.WNOWAIT)
    job._call = (scheduling, ([3, 2, 0.125], True))
    job.restart(0, signal.SIGKILL)
    return job.results()


def test_a_restarted_worker_neither_resets_the_schedule_nor_is_ignored(env):
    assert alone(with_a_new_scheduler, env=env) == [[4, 3, 2, 0.125], True]


def resuming(path):
    """A script as people write one: it loads at its start, saves now and then, and has barriers in its loop."""
    with kv.create("dist_async", staleness=2, timeout=20) as store:
        is_restarted = store.num_pushes > 0
        store.load(path)
        store.barrier()
        for step in range(store.num_pushes, 60):
            store.push("w", -np.ones(1))
            if step % 10 == 9:
                store.barrier()
                store.save(path)
            if (rank(), step, is_restarted) == (1, 24, False):
                die()
            time.sleep(0.005)
        while store.pull("w") < 120 and time.monotonic() < DEADLINE:
            time.sleep(0.01)
        return store.pull("w").item()


def with_one_restart(path):
    job = Job(resuming, 2, path)
    os.waitid(os.P_PID, job.pids[1], os.WEXITED | os.WNOWAIT)
    job.restart(1, signal.SIGKILL)
    return job.results()


def test_a_restarted_script_neither_loads_again_nor_holds_up_the_barriers(tmp_path, env):
    with kv.create() as store:
        store.init("w", np.zeros(1))
        store.set_optimizer("sgd", lr=1)
        store.save(tmp_path / "c")
    assert alone(with_one_restart, str(tmp_path / "c"), env=env) == [120, 120]


def interrupted_at_random():
    def interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    chooser, rows = random.Random(0), -np.ones((3000, 16), np.float32)
    with kv.create("dist_async") as store:
        store.init_table("t", 16)
        store.set_optimizer("sgd", lr=1)
        # The alarm's range follows how long a push takes, so that some finish and some do not on any machine.
        latest = 1e-3
        for attempt in range(150):
            try:
                signal.setitimer(signal.ITIMER_REAL, latest * chooser.uniform(0.02, 1))
                store.push("t", rows, row_ids=np.arange(3000) * (1 + 3000 * attempt))
                signal.setitimer(signal.ITIMER_REAL, 0)
                latest /= 1.5
            except KeyboardInterrupt:
                latest *= 1.1
        counted = store.num_pushes
        assert store.row_sparse_pull("t", row_ids=store.row_ids("t")).sum(dtype=float) == rows.size * counted
        return store.row_sparse_pull("t", row_ids=[0])[0, 0].item(), counted


@pytest.mark.full
def test_ctrl_c_at_any_moment_applies_a_push_whole_or_not_at_all(env):
    applied, counted = alone(interrupted_at_random, env=env)
    assert 0 < applied == counted < 150


def test_an_updater_that_calls_the_store_is_refused_and_its_push_undone():
    with kv.create("dist_async") as store:
        store.init(["a", "b"], [np.zeros(1)] * 2)
        store.set_updater(lambda key, pushed, stored: stored.fill(1) if key == "a" else store.pull("a"))
        with pytest.raises(ValueError, match="must not call the store"):
            store.push(["a", "b"], [np.ones(1)] * 2)
        assert (store.pull(["a", "b"]), store.num_pushes) == ([0, 0], 0)


def taking_turns(path):
    """Both have made each kind of call before, and more often than the one that makes it now."""
    with kv.create("dist_async", timeout=20) as store:
        store.init("w", np.zeros(1))
        store.set_optimizer("sgd", lr=1)
        seen = []
        for turn in (0, 1, 1, 0):
            store.barrier()
            store.push("w", np.ones(1))
            store.barrier()
            for rate in (0.5, 1) * (store.rank == turn):
                store.save(path)
                store.push("w", np.full(1, np.nan))
                store.load(path)
                store.set_learning_rate(rate)
                seen.append([store.pull("w").item(), store.learning_rate])
        return seen


def test_any_worker_can_roll_back_and_change_the_rate_at_any_time(tmp_path, env):
    expected = [[[value, rate] for value in values for rate in (0.5, 1)] for values in ((-2, -8), (-4, -6))]
    assert on_ranks(taking_turns, 2, str(tmp_path / "c"), env=env) == expected


def many_keys(kind, count, path):
    def mappings():
        return len(Path("/proc/self/maps").read_text().splitlines())

    keys, values = [f"layer.{number}" for number in range(count)], np.arange(2.0 * count).reshape(count, 2)
    with kv.create(kind) as store:
        before = mappings()
        store.init(keys, list(values))
        store.set_optimizer("sgd", lr=0.5, momentum=0.5)
        store.push(keys, list(values))
        store.save(path)
        store.load(path)
        store.push(keys, list(0 * values))
        assert (np.array(store.pull(keys)) == values / 4).all()
        return mappings() - before


@pytest.mark.parametrize("count", [3000, pytest.param(100_000, marks=pytest.mark.full)])
@pytest.mark.full
def test_many_keys_share_a_few_mappings(env, count, tmp_path):
    assert alone(many_keys, "dist_async", count, str(tmp_path / "c"), env=env) < 200


def making_a_key_during(looks):
    """For each number, worker 0 makes a key just before that look of worker 1's at the shared catalogue."""

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == "SharedCatalogue.current" and next(counter) == look:
            comm.barrier(), comm.barrier()

    with topocomm.init(timeout=20) as comm, kv.create("dist_async", timeout=20) as store:
        for look in looks:
            counter = itertools.count()
            sys.setprofile(watch) if store.rank else comm.barrier()
            store.init(look, np.full(1, float(look + store.rank)))
            sys.setprofile(None) if store.rank else comm.barrier()
        return [each.item() for each in store.pull(looks)]


def test_a_key_may_appear_at_any_moment_of_another_workers_init():
    assert on_ranks(making_a_key_during, 2, [0, 1, 2, 3, 4]) == [[0, 1, 2, 3, 4]] * 2
