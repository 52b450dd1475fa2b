import numpy as np
import pytest

from tests.kv import training
from tests.support.gpus import to_gpus
from tests.support.ranks import on_ranks
from tests.support.values import assert_results, whole_numbers
from topocomm import kv
from topocomm.kv import dense
from topocomm.runtime import memory

SHAPES = {**training.SHAPES, "large": (3001,)}
GPUS = [0, 1, 2]


@pytest.fixture(autouse=True)
def _small_values_are_split(monkeypatch):
    monkeypatch.setattr(dense, "SPLIT_BYTES", 4096)


def trained(kind, devices, optimizer="sgd", compression="none", path=None):
    dense.SPLIT_BYTES = 4096
    with kv.create(kind) as store:
        store.set_gradient_compression({"type": compression, "threshold": 2})
        training.begin(store, optimizer, SHAPES)
        for number in range(2):
            training.step(store, number, devices or [store.rank], SHAPES)
            if path:
                store.save(path)
                store.load(path)
        return [each.tolist() for each in store.pull(list(SHAPES))]


def assert_alike(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("device", ()),
        ("nccl", (None,)),
        ("local", (None,)),
        ("device", (None, "2bit")),
        pytest.param("device", ("adam", "1bit"), marks=pytest.mark.full),
    ],
    ids=str,
)
def test_gpus_give_the_hosts_results(virtual, kind, options, tmp_path):
    options = (*options, *("sgd", "none")[len(options) :])
    virtual.reset_counters()
    assert_alike(trained(kind, GPUS, *options, tmp_path / "c"), trained("local", [None] * 3, *options))
    assert (virtual.calls()["ncclAllReduce"] > 0) == (kind == "nccl")


@pytest.mark.parametrize("kind", ["dist_device_sync", pytest.param("dist_sync", marks=pytest.mark.full)])
def test_a_worker_on_each_gpu(kind):
    for found in on_ranks(trained, 3, kind, None, machine="dgx1-v100"):
        assert_alike(found, trained("local", [None] * 3))


def bytes_of_a_push(virtual, count=1 << 15, keys=1, compression="none", optimizer=None):
    """On each link, and the launches."""
    inputs = [each % 2 * 2 for each in whole_numbers(3, count)]
    given = [to_gpus(inputs, GPUS) for _ in range(keys)]
    with kv.create("device") as store:
        store.set_gradient_compression({"type": compression, "threshold": 2})
        store.init(list(range(keys)), to_gpus([0 * inputs[0]] * keys, [0] * keys))
        store.set_optimizer(optimizer, lr=1) if optimizer else None
        store.push(list(range(keys)), [to_gpus([0 * inputs[0]] * 3, GPUS)] * keys)
        store.barrier()
        virtual.reset_counters()
        store.pushpull(list(range(keys)), given)
        store.barrier()
        found = virtual.link_bytes(), virtual.calls()["cuLaunchKernelEx"]
    assert_results(given[-1], [0 - sum(inputs) if optimizer else sum(inputs)] * 3)
    return found


def between_gpus(links):
    return sum(count for ends, count in links.items() if all(each.startswith("gpu") for each in ends))


def test_values_stay_on_the_gpus_and_compression_sends_less(virtual):
    (plain, _), (packed, _) = (bytes_of_a_push(virtual, compression=each, optimizer="sgd") for each in ("none", "2bit"))
    assert sum(count for ends, count in plain.items() if "host" in ends) < 1000
    # The results come back whole, and the gradients go in a sixteenth.
    assert between_gpus(packed) / between_gpus(plain) == pytest.approx(17 / 32, rel=0.05)


@pytest.mark.usefixtures("one_engine")
def test_small_keys_travel_in_one_call(virtual):
    assert bytes_of_a_push(virtual, count=10, keys=30)[1] == len(GPUS)


def test_other_devices_streams_and_an_updater(cupy, virtual):
    calls = []

    def updater(key, pushed, stored):
        calls.append(type(stored))
        stored += pushed

    inputs = whole_numbers(4, 50)
    with kv.create("device", devices=[0, 1]) as store:
        store.init("w", inputs[0])
        store.set_updater(updater)
        given = [*to_gpus(inputs[1:3], [1, 5]), inputs[3]]
        outputs = to_gpus([0 * inputs[0]] * 3, [0, 1, 6])
        for device in (0, 1):
            cupy.cuda.Device(device).synchronize()
        with cupy.cuda.Stream(non_blocking=True):
            store.push("w", given)
        assert_results(store.pull("w", outputs), [sum(inputs)] * 3)
        rows = store.row_sparse_pull("w", row_ids=memory.place(np.array([3, 1]), 1))
    assert (calls, rows.device.id, rows.get().tolist()) == ([cupy.ndarray], 1, sum(inputs)[[3, 1]].tolist())


def test_servers_take_and_fill_arrays_on_gpus(create, virtual):
    inputs = whole_numbers(3, (4, 2))
    with create("servers") as store:
        store.init("w", memory.place(inputs[0], 2))
        store.init_table("t", 2)
        assert_results(store.pushpull("w", to_gpus(inputs, GPUS)), [sum(inputs)] * 3)
        ids = memory.place(np.array([9, 3, 5, 1]), 1)
        assert_results([store.pushpull("t", memory.place(inputs[1], 1), row_ids=ids)], [inputs[1]])
        assert store.pull("w").device.id == 2


@pytest.mark.full
def test_mxnets_variables(virtual, monkeypatch, capsys):
    def trees(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"MXNET_KVSTORE_{name}", value)
        with kv.create("device") as store:
            store.init(0, np.zeros(1 << 15, np.float32))
            inputs = whole_numbers(5, 1 << 15)
            assert_results(store.pushpull(0, to_gpus(inputs, range(5))), [sum(inputs)] * 5)
        return [line for line in capsys.readouterr().err.splitlines() if "all_reduce" in line]

    assert trees(LOGTREE="1") == []
    assert [line.split()[3] for line in trees(USETREE="1")] == ["kl:"]
    several = trees(TREE_ARRAY_BOUND="1000")
    assert len(several) == 5
    assert trees(TREE_LINK_USAGE_PENALTY="1") != several
    assert all("by backtrack" in line for line in trees(TREE_BACKTRACK="1"))
    monkeypatch.setenv("MXNET_ENABLE_GPU_P2P", "0")
    virtual.reset_counters()
    assert trees()
    assert between_gpus(virtual.link_bytes()) == 0
