"""Power cuts, damaged logs, full disks and full memory."""

import os
import random
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kv import training
from tests.support.commands import command
from tests.support.ranks import raised
from tests.support.servers import addresses, running
from topocomm import kv
from topocomm.kv.servers import log, room
from topocomm.kv.servers.messages import Message

UNLIMITED, SIZE = resource.RLIM_INFINITY, 1 << 17
# Beside the log, it notes how much of that each flush has covered. Flushes fail while there is a file `fails`.
NOTING_FLUSHES = """
import errno, os, pathlib, sys, time
folder, flush = pathlib.Path(sys.argv[sys.argv.index("--state") + 1]), os.fdatasync
def noted(file):
    size = os.fstat(file).st_size
    if (folder / "fails").exists():
        raise OSError(errno.EIO, "Input/output error")
    time.sleep(float(os.environ.get("FLUSH_SECONDS", 0)))
    with open(folder / "flushed", "a") as sizes:
        print(size, file=sizes)
os.fdatasync = noted
"""


def counting(servers, size=SIZE, **keywords):
    """Each push of the gradient adds 1 to a value that is on every server."""
    store = kv.create("dist_async", servers=addresses(servers), **{"namespace": "default", "timeout": 60, **keywords})
    store.init("w", np.zeros(size, np.float32))
    store.set_optimizer("sgd", lr=1)
    return store, -np.ones(size, np.float32)


def cut_the_power(servers, state):
    for each in servers:
        each.kill()
    for number, each in enumerate(servers):
        os.truncate(state / f"{number}" / "log", int((state / f"{number}" / "flushed").read_text().split()[-1]))
        each.start(waits=False)
    for each in servers:
        each.wait()


@pytest.mark.parametrize(("count", "cuts"), [(1, 2), (2, 2), pytest.param(2, 30, marks=pytest.mark.full)])
def test_a_power_cut_in_the_middle_of_pushing_loses_no_acknowledged_push(tmp_path, count, cuts):
    chooser, pushed, is_over = random.Random(0), threading.Semaphore(0), threading.Event()

    def push():
        while not is_over.is_set():
            store.push("w", gradient)
            pushed.release()

    with running(count, state=tmp_path, setup=NOTING_FLUSHES) as servers, ThreadPoolExecutor(1) as pool:
        store, gradient = counting(servers)
        with store:
            pushing = pool.submit(push)
            try:
                for _ in range(cuts):
                    assert all(pushed.acquire(timeout=60) for _ in range(chooser.randrange(3, 20)))
                    cut_the_power(servers, tmp_path)
            finally:
                is_over.set()
            pushing.result()
            acknowledged = store.num_pushes
        cut_the_power(servers, tmp_path)
        with counting(servers, resume=True)[0] as resumed:
            assert [resumed.num_pushes, *np.unique(resumed.pull("w"))] == [acknowledged] * 2


def test_with_sync_every_a_power_cut_loses_the_last_pushes_and_says_so(tmp_path):
    with running(1, "--sync-every", 1000, state=tmp_path, setup=NOTING_FLUSHES) as servers:
        store, gradient = counting(servers)
        with store:
            store.push("w", gradient)
            cut_the_power(servers, tmp_path)
            assert store.pull("w").max() == 0
            with pytest.warns(RuntimeWarning, match="has lost pushes"):
                store.push("w", gradient)
            servers[0].process.terminate()
            assert servers[0].process.wait(60) == 0
            cut_the_power(servers, tmp_path)
            assert store.pull("w").max() == 1


def test_pushes_that_wait_share_a_flush(tmp_path):
    def flushes():
        return len((tmp_path / "0" / "flushed").read_text().split())

    with running(1, state=tmp_path, setup=NOTING_FLUSHES, env={"FLUSH_SECONDS": "0.03"}) as servers:
        stores, before = [counting(servers, 1, resume=True) for _ in range(6)], flushes()
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda each: [each[0].push("w", each[1]) for _ in range(10)], stores))
        assert (stores[0][0].pull("w"), flushes() - before < 40) == (60, True)
        for store, _ in stores:
            store.close()


@pytest.mark.parametrize("count", [1, 2])
def test_a_failed_flush_says_truly_whether_the_push_counts(tmp_path, count):
    with running(count, state=tmp_path, setup=NOTING_FLUSHES) as servers:
        store, gradient = counting(servers)
        with store:
            (tmp_path / "0" / "fails").touch()
            for _ in range(2):
                before, error = store.num_pushes, raised(store.push, "w", gradient)
                counts = store.num_pushes - before
                assert error.startswith("CheckpointError")
                assert ("The push counts" in error, "Nothing was changed" in error) == (counts == 1, counts == 0)
            assert np.unique(store.pull("w")).tolist() == [store.num_pushes] == [2 - count]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.full
def test_a_full_disk_refuses_the_push_and_another_job_can_still_save_the_values(tmp_path, count):
    with running(count, state=tmp_path) as servers:
        store, gradient = counting(servers)
        with store:
            store.init_table("t", 2, "normal")
            store.push("w", gradient)
            resource.prlimit(servers[-1].process.pid, resource.RLIMIT_FSIZE, (1, UNLIMITED))
            for call in (lambda: store.push("w", gradient), lambda: store.init("v", gradient)):
                with pytest.raises(kv.CheckpointError, match=r"File too large\. Nothing was changed"):
                    call()
            assert (np.unique(store.pull("w")), store.num_pushes, store.keys()) == (1, 1, ["w", "t"])
            assert store.row_sparse_pull("t", row_ids=range(9)).all()
            with counting(servers, resume=True)[0] as rescuer:
                rescuer.save(tmp_path / "c")
            resource.prlimit(servers[-1].process.pid, resource.RLIMIT_FSIZE, (UNLIMITED, UNLIMITED))
            store.push("w", gradient)
            servers[-1].restart()
            assert np.unique(store.pull("w")) == 2
        second = command("serve", "--bind", "127.0.0.1:0", "--state", tmp_path / "0", env={})
        assert (second.returncode, "Another server is using" in second.stderr) == (2, True)
    with kv.create() as saved:
        saved.load(tmp_path / "c")
        assert np.unique(saved.pull("w")) == 1


def test_a_disk_that_fills_between_a_push_and_its_commit_does_not_tear_it(tmp_path):
    at_commit = """
import errno, topocomm.kv.servers.log as log
write = log._write
def full(file, start, message):
    if message.header.get("op") == "commit" and __import__("sys").argv[-1].endswith("1"):
        raise OSError(errno.ENOSPC, "No space left on device")
    return write(file, start, message)
log._write = full
"""
    with running(2, state=tmp_path, setup=at_commit) as servers:
        store, gradient = counting(servers)
        with store:
            store.push("w", gradient)
            assert np.unique(store.pull("w")) == 1
        servers[1].restart()
        with counting(servers, resume=True)[0] as resumed:
            assert (np.unique(resumed.pull("w")), resumed.num_pushes) == (1, 1)


@pytest.mark.full
def test_a_server_out_of_memory_refuses_that_push_and_can_be_emptied():
    def push(step):
        store.push(["w", "t"], [gradient, np.ones((2048, 1024), "f4")], row_ids=[None, np.arange(2048) + 2048 * step])

    with running(2) as servers:
        store, gradient = counting(servers)
        with store:
            store.init_table("t", 1024)
            store.set_optimizer("adam", keys="t")
            pages = int(Path(f"/proc/{(pid := servers[1].process.pid)}/statm").read_text().split()[0])
            resource.prlimit(pid, resource.RLIMIT_AS, (pages * resource.getpagesize() + (330 << 20), UNLIMITED))
            with pytest.raises(MemoryError, match=f"{servers[1].address}.*no memory.*Nothing was changed"):
                list(map(push, range(40)))
            with pytest.raises(MemoryError, match="no memory"):
                store.init("large", np.zeros(400 << 20, np.uint8))
            assert (np.unique(store.pull("w")), store.num_rows("t")) == (pushes := store.num_pushes, 2048 * pushes)
            assert store.evict("t", idle_pushes=0) == 2048 * pushes > 0
            assert store.keys() == ["w", "t"]


def test_memory_is_counted_within_every_control_group(tmp_path, monkeypatch):
    for folder, names in ((tmp_path, ("max", "current")), (tmp_path / "memory", ("limit_in_bytes", "usage_in_bytes"))):
        folder.mkdir(exist_ok=True)
        for name, value in zip(names, (1000, 900), strict=True):
            (folder / f"memory.{name}").write_text(f"{value}\n")
        (folder / "memory.stat").write_text(
            "active_file 20\ninactive_file 3\ntotal_active_file 20\ntotal_inactive_file 3\n"
        )
    monkeypatch.setattr(room, "_CGROUPS", tmp_path)
    assert room.available_bytes() == 123
    with pytest.raises(MemoryError), room.Room().for_write(1):
        pass


@pytest.mark.parametrize("kind", ["local", "dist_async", "servers"])
def test_loading_optimizer_states_that_is_cut_short_changes_nothing(create, tmp_path, monkeypatch, kind):
    def until_the_table(self, saved, *others):
        if saved.spec.is_table:
            raise KeyboardInterrupt
        return fetch(self, saved, *others)

    fetch = kv.checkpoint.Reader.fetch
    with create(kind) as store, kv.create() as untouched:
        for each in (store, untouched):
            training.begin(each)
            training.step(each, 0)
            each.save_optimizer_states(tmp_path / "states")
            training.step(each, 1)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(kv.checkpoint.Reader, "fetch", until_the_table)
            store.load_optimizer_states(tmp_path / "states")
        for number in (2, 3):
            for each in (store, untouched):
                training.step(each, number)
                each.load_optimizer_states(tmp_path / "states")
            assert training.digest(store) == training.digest(untouched)


@settings(max_examples=150)
@given(st.data())
def test_only_a_torn_last_record_is_dropped_and_other_damage_names_the_remedy(tmp_path_factory, data):
    def records(each):
        return [(header, [array.tobytes() for array in arrays]) for header, arrays in each]

    written = [Message({"number": {"sizes": [each]}}, [np.arange(3 * each, dtype=np.uint8)] * 2) for each in range(5)]
    first = log.Log(path := tmp_path_factory.mktemp("log") / "log")
    first.rewrite(written[:2])
    ends = [path.stat().st_size]
    for each in written[2:]:
        first.append(each, may_wait=False)
        ends.append(path.stat().st_size)
    text, how = path.read_bytes(), data.draw(st.sampled_from(["flipped", "cut", "zeroed"]))
    at = data.draw(st.integers(data.draw(st.sampled_from([0, ends[0]])), len(text) - 1))
    rest = {"flipped": bytes([text[at] ^ 1 << data.draw(st.integers(0, 7))]) + text[at + 1 :], "cut": b""}
    path.write_bytes(damaged := text[:at] + rest.get(how, bytes(len(text) - at)))
    # A length in the last record that has grown cannot be told from a record that is cut short.
    if how == "flipped" and ends[-2] <= at < ends[-2] + 16:
        return
    # Zeros from a record's first byte on may all be one record's.
    has_zeroed_several = how == "zeroed" and at < ends[-2] and at not in ends
    if at < ends[0] or how == "flipped" or has_zeroed_several:
        with pytest.raises(kv.CheckpointError, match=r"damaged at byte.*load a checkpoint"):
            list(log.Log(path).replay())
        assert path.read_bytes() == damaged
    else:
        assert records(log.Log(path).replay()) == records(written[: 1 + sum(at >= each for each in ends)])
