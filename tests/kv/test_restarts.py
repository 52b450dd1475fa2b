"""Scripts as people write them, whose workers are restarted by the launcher or whose job is run again."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support.commands import run, succeeded
from tests.support.ranks import die, on_ranks, rank
from topocomm import kv
from topocomm.polling import poll

ONE = np.ones(1)


@pytest.fixture
def start(tmp_path):
    """A checkpoint with which each push of -1 adds 1."""
    with kv.create() as store:
        store.init("w", 0 * ONE)
        store.set_optimizer("sgd", lr=1)
        store.save(tmp_path / "c")
    return str(tmp_path / "c")


def launched(function, ranks, *arguments, env, restarts=1):
    """Each rank's result, sorted."""
    launch = (sys.executable, "-m", "topocomm", "launch", "-n", ranks, "--max-restarts", restarts, "--")
    script = f"import os, {__name__} as m; os.write(1, b'%f ' % m.{function.__name__}(*{arguments}))"
    process = run("-c", script, prefix=launch, env=env | {"TOPOCOMM_TIMEOUT": "30"})
    assert "Starting it again" in process.stderr
    return sorted(map(float, succeeded(process).split()))


def is_first_start():
    return os.environ["TOPOCOMM_RESTART_COUNT"] == "0"


def in_epochs(path):
    """Rank 0 dies between an epoch's last push and its barrier, and rank 1 is slow."""
    with kv.create("dist_async") as store:
        store.load(path)
        for step in range(store.num_pushes, 9):
            time.sleep(0.05 * store.rank)
            store.push("w", -ONE)
            if (store.rank, step, is_first_start()) == (0, 2, True):
                die()
            if step % 3 == 2:
                store.barrier()
                assert step == 2 or store.pull("w") >= 2 * (step + 1)
        return store.pull("w").item()


def test_the_others_wait_for_a_restart_and_its_barriers_pair_with_theirs(start, env):
    assert launched(in_epochs, 2, start, env=env) == [18, 18]


def with_a_schedule(path):
    """The last rank sets the first rate and dies. It comes back to find that rank 0 has set the second."""
    store = kv.create("dist_async")
    store.load(path)
    store.barrier()
    first_rate_is_set = Path(f"{path}.first-rate")
    for step in range(store.num_pushes, 8):
        if step == 6:
            assert poll(first_rate_is_set.exists, 60)
        if step in (3, 6):
            store.set_learning_rate(1 / step)
        if store.rank == store.num_workers - 1 and step == 3 and is_first_start():
            first_rate_is_set.touch()
            assert store.num_workers == 1 or poll(lambda: store.learning_rate == 1 / 6, 60)
            sys.exit(1)
        store.push("w", -ONE * (step < 3))
        if step == 4 and store.rank:
            assert store.learning_rate == 1 / 6
    return store.pull("w").item()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_worker_that_exits_with_an_error_comes_back_without_undoing_anything(start, servers, ranks):
    assert launched(with_a_schedule, ranks, start, env=servers)[-1] >= 3 + 3 * (ranks - 1) / 6


def leaving_without_a_word():
    store = kv.create("dist_async", staleness=0)
    store.init("w", ONE)
    if store.rank and is_first_start():
        sys.exit(1)
    for _ in range(1 if store.rank else 5):
        store.push("w", ONE)
    return store.num_pushes


@pytest.mark.full
def test_the_launcher_tells_a_worker_that_has_ended_from_one_that_comes_back(env):
    assert launched(leaving_without_a_word, 2, env=env) == [1, 5]


def pretrained(stop, dies_at):
    """Its rows start at random, as those of an unseeded script do."""
    with kv.create("dist_async", timeout=30) as store:
        store.init_table("t", 1)
        store.set_optimizer("sgd", lr=1)
        store.set_rows("t", np.float32([[100], [np.random.default_rng().random()]]), row_ids=[7, 8])
        for step in range(store.num_pushes, stop):
            if step == dies_at and is_first_start():
                die()
            store.push("t", -np.ones((1, 1), np.float32), row_ids=[7])
        store.barrier()
        return store.row_sparse_pull("t", row_ids=[7]).item()


def test_a_restarted_worker_keeps_the_trained_rows(servers):
    assert launched(pretrained, 1, 10, 6, env=servers) == [110]


def writing_rows_late():
    with kv.create("dist_async", timeout=30) as store:
        store.init_table("t", 1)
        while rank() and store.row_sparse_pull("t", row_ids=[7], create=False) != 103:
            time.sleep(0.01)
        store.set_optimizer("sgd", lr=1)
        for value in (100, 50, 100):
            store.set_rows("t", np.float32([[value]]), row_ids=[7])
        for _ in range(3):
            store.push("t", -np.ones((1, 1), np.float32), row_ids=[7])
        store.barrier()
        found = store.row_sparse_pull("t", row_ids=[7]).item()
        store.barrier()
        # After its first push, the same call takes effect.
        store.set_rows("t", np.float32([[100]]), row_ids=[7])
        return found, store.row_sparse_pull("t", row_ids=[7]).item()


def test_a_late_worker_skips_the_rows_of_its_set_up_and_says_so(env):
    outcome = on_ranks(writing_rows_late, 2, env=env)
    assert outcome == [[106, 100]] * 2
    assert outcome.stderr.count("Worker 1 skips set_rows of 't'") == 1


def test_a_resumed_job_keeps_what_it_has_trained_and_takes_the_settings_that_it_changes(create):
    def run_once(rate):
        with create("servers", namespace="resumed", resume=True) as store:
            store.init_table("t", 1)
            store.set_optimizer("sgd", lr=rate)
            store.set_rows("t", np.float32([[100]]), row_ids=[7])
            store.push("t", -np.ones((1, 1), np.float32), row_ids=[7])
            store.set_learning_rate(0.5)
            return store.row_sparse_pull("t", row_ids=[7]).item()

    # The second run goes on at the rate that the first had come to.
    assert [run_once(rate) for rate in (1, 1, 2, 1)] == [101, 101.5, 103.5, 104.5]


def test_every_resumed_job_may_go_back_to_its_stores_own_checkpoint(create, tmp_path):
    found = []
    for number in range(3):
        with create("servers", namespace="rolled back", resume=True) as store:
            store.init("w", ONE)
            store.load(tmp_path / "c") if number else store.save(tmp_path / "c")
            found.append(store.pull("w").item())
            store.push("w", np.nan * ONE)
    assert found == [1, 1, 1]


def test_loads_take_effect_again_where_no_training_has_followed_them(create, tmp_path):
    for value in (1, 2):
        with kv.create() as store:
            store.init("w", value * ONE)
            store.save(tmp_path / str(value))

    def run_once(pushes):
        with create("servers", namespace="evaluated", resume=True) as store:
            found = [store.load(tmp_path / name) or store.pull("w").item() for name in "12"]
            for _ in range(pushes):
                store.push("w", 7 * ONE)
            return found

    assert list(map(run_once, (0, 0, 1, 0))) == [[1, 2], [1, 2], [1, 2], [7, 7]]


def as_torch_resumes(path):
    """It dies twice before its second checkpoint, and once after. Each step also makes a new row."""
    import torch

    from topocomm.kv.nn import Embedding

    with kv.create("dist_async") as store:
        model, first = Embedding.from_pretrained(store, "t", torch.zeros(1, 1), False, initializer="zeros"), 0
        optimizer = torch.optim.SGD(model.parameters(), 1)
        if os.path.exists(path):
            state, first = torch.load(path)
            model.load_state_dict(state)
        for step in range(first, 9):
            optimizer.zero_grad()
            (-model(torch.tensor([0, 1 + step])).sum()).backward()
            optimizer.step()
            if step % 3 == 2:
                torch.save([model.state_dict(), step + 1], path)
            if (os.environ["TOPOCOMM_RESTART_COUNT"], step) in (("0", 4), ("1", 4), ("2", 7)):
                die()
        return model.state_dict()["weight"].sum().item()


@pytest.mark.full
def test_a_models_state_is_loaded_at_each_restart_of_the_whole_job(servers, tmp_path):
    assert launched(as_torch_resumes, 1, str(tmp_path / "c"), env=servers, restarts=3) == [18]


def loading_other_contents(path):
    with kv.create("dist_async") as store, kv.create() as other:
        while rank() and not store.keys():
            time.sleep(0.01)
        other.init("w", ONE * (10 + rank()))
        other.save(path)
        store.load(path)
        store.barrier()
        return store.pull("w").item()


def test_a_file_with_other_contents_is_no_repeat(tmp_path, env):
    assert on_ranks(loading_other_contents, 2, str(tmp_path / "c"), env=env) == [11, 11]
