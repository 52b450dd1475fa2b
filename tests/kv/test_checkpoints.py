import json
import os
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st

from tests.kv import training
from tests.support.ranks import Job, alone, die, on_ranks, raised
from tests.support.values import DTYPES, assert_same_bits, noise
from topocomm import kv
from topocomm.kv import checkpoint


def noisy_run(path, steps, then_die=False):
    """These sums round, and the residuals count."""
    with kv.create("dist_sync", deterministic=True) as store:
        if steps[0]:
            store.load(path)
        else:
            training.begin(store)
        for number in range(*steps):
            if number in (1, 5):
                store.set_gradient_compression({"type": "2bit" if number == 1 else "none"})
            for key, shape in training.SHAPES.items():
                store.push(key, noise(3, shape, seed=number)[store.rank])
            store.push("table", noise(3, (9, 3), seed=number)[store.rank], row_ids=training.IDS[number : number + 9])
        if then_die:
            store.save(path)
            die()
        return training.digest(store)


def broken_and_unbroken(path):
    Job(noisy_run, 3, path, (0, 3), True).results()
    return [Job(noisy_run, 3, path, steps).results() for steps in ((3, 7), (0, 7))]


def test_save_kill_load_and_continue_equals_an_unbroken_run(tmp_path):
    resumed, unbroken = alone(broken_and_unbroken, str(tmp_path / "c"))
    assert resumed == unbroken


def leg(kind, path, number):
    checkpoint.CHUNK_BYTES = 100
    with kv.create(kind) as store:
        store.load(path) if number else training.begin(store)
        training.step(store, number)
        store.save(path)
        return training.digest(store)


def relay(path):
    legs = [("dist_sync", 3), ("dist_sync", 2), ("dist_async", 1), ("local", 1), ("dist_sync", 4)]
    return [Job(leg, workers, kind, path, number).results()[-1] for number, (kind, workers) in enumerate(legs)]


def test_it_loads_with_other_workers_and_kinds(tmp_path):
    with kv.create() as store:
        training.begin(store)
        expected = [(training.step(store, number), training.digest(store))[1] for number in range(5)]
    assert alone(relay, str(tmp_path / "c")) == expected


def with_residuals(path, saves):
    with kv.create("dist_sync") as store:
        if saves:
            store.set_gradient_compression({"type": "2bit", "threshold": 10})
            store.init("w", np.zeros(1, np.float32))
            store.push("w", np.array([4 + store.rank], np.float32))
            return store.save(path)
        store.load(path)
        return store.pushpull("w", np.zeros(1, np.float32)).item()


def test_fewer_workers_take_over_the_residuals(tmp_path):
    on_ranks(with_residuals, 3, str(tmp_path / "c"), True)
    assert on_ranks(with_residuals, 2, str(tmp_path / "c"), False) == [10, 10]


def test_every_type_and_odd_keys_come_back_and_the_library_reads_the_file(tmp_path):
    keys = [1, "1", "#1", "a/value", "é\n", *(dtype.name for dtype in DTYPES)]
    arrays = [noise(1, (2, 3), dtype, seed)[0] for seed, dtype in enumerate([np.float32] * 5 + DTYPES)]
    with kv.create() as store, kv.create("dist_async") as other:
        store.init(keys, arrays)
        store.save(tmp_path / "c")
        other.load(tmp_path / "c")
        assert other.keys() == keys
        for key, array in zip(keys, arrays, strict=True):
            assert_same_bits(other.pull(key), array)
    with safetensors.safe_open(tmp_path / "c", "numpy") as file:
        assert json.loads(file.metadata()["topocomm"])["version"] == 3
        assert_same_bits(file.get_tensor("#1/value"), arrays[0])
        assert_same_bits(file.get_tensor("int16/value"), arrays[keys.index("int16")])


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    with kv.create() as store:
        training.begin(store, shapes={"w": (4,)})
        store.save(path := tmp_path_factory.mktemp("good") / "c")
    return path


@given(st.data())
def test_any_damage_is_refused_by_name_and_changes_nothing(good, data):
    text = good.read_bytes()
    at = data.draw(st.integers(0, len(text) - 1))
    flipped = text[:at] + bytes([text[at] ^ 1 << data.draw(st.integers(0, 7))]) + text[at + 1 :]
    good.with_name("damaged").write_bytes(data.draw(st.sampled_from([flipped, text[:at], text + b"\0"])))
    with kv.create() as store:
        store.init("kept", np.ones(1))
        with pytest.raises(kv.CheckpointError, match=r"damaged'.*unchanged"):
            store.load(good.with_name("damaged"))
        assert store.keys() == ["kept"]


def test_a_later_version_is_refused(tmp_path, monkeypatch):
    with kv.create() as store:
        with monkeypatch.context() as patch:
            patch.setattr(checkpoint, "VERSION", 4)
            store.save(tmp_path / "c")
        with pytest.raises(kv.CheckpointError, match="Upgrade topocomm"):
            store.load(tmp_path / "c")


def saving_for_ever(path):
    with kv.create() as store:
        store.init(["a", "b"], [np.zeros(1 << 19)] * 2)
        for number in range(10**6):
            store.push(["a", "b"], [np.full(1 << 19, float(number))] * 2)
            store.save(path)


def killed_while_saving(folder):
    path, seen = Path(folder, "c"), set()
    for attempt in range(10):
        before, job = path.exists() and path.stat().st_mtime_ns, Job(saving_for_ever, 1, str(path))
        while not path.exists() or path.stat().st_mtime_ns == before:
            time.sleep(0.001)
        time.sleep(0.013 * attempt)
        os.kill(job.pids[0], signal.SIGKILL)
        job.results()
        with kv.create() as store:
            store.load(path)
            (value,) = np.unique(store.pull(["a", "b"]))
            seen.add(value)
    return sorted(seen)


def test_a_kill_during_save_leaves_the_previous_one_whole(tmp_path):
    assert set(alone(killed_while_saving, str(tmp_path))) <= set(range(100))
    # Only a kill between naming the finished file and renaming it leaves one more.
    assert len(os.listdir(tmp_path)) <= 3


def on_a_full_disk(path):
    with kv.create("dist_sync") as store:
        training.begin(store)
        training.step(store, 0)
        store.save(path)
        before = training.digest(store)
        training.step(store, 1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        errors = [raised(store.save, path), raised(store.load, f"{path}.missing")]
        store.load(path)
        return errors, training.digest(store) == before


def test_every_worker_hears_why_it_failed_and_the_previous_one_stays(tmp_path):
    for (full, missing), is_whole in on_ranks(on_a_full_disk, 2, str(tmp_path / "c")):
        assert ("File too large" in full, "c.missing" in missing, is_whole) == (True, True, True)
    assert os.listdir(tmp_path) == ["c"]


def test_every_tensor_is_aligned_to_its_type(store, tmp_path):
    types = ("u1", "f2", "c16", "f4", "i8")
    store.init(list(types), [np.ones(3, each) for each in types])
    store.init_table("table", 3, dtype="float16")
    store.row_sparse_pull("table", row_ids=[1])
    store.save(tmp_path / "c")
    text = (tmp_path / "c").read_bytes()
    tensors = json.loads(text[8 : (start := 8 + int.from_bytes(text[:8], "little"))])
    del tensors["__metadata__"]
    assert [(start + each["data_offsets"][0]) % (int(each["dtype"][1:]) // 8) for each in tensors.values()] == [0] * 8
