"""Which calls the C core makes by itself. One that goes through Python costs tens of times as much."""

import json

import numpy as np
import pytest

import topocomm
from tests.support.cases import placed
from tests.support.commands import ANY
from tests.support.gpus import to_gpus, to_host, watch_uncached_calls
from tests.support.ranks import on_ranks
from tests.support.values import (
    COLLECTIVES,
    assert_results,
    assert_same_bits,
    call_of,
    oracle,
    uneven_case,
    whole_numbers,
)

pytestmark = pytest.mark.usefixtures("without_nccl")


def settle(comm, call):
    call()
    comm.synchronize()
    return watch_uncached_calls(comm)


@pytest.fixture(params=["host", pytest.param("gpus", marks=pytest.mark.any_gpu)])
def devices(request):
    return ["cpu"] * 3 if request.param == "host" else request.getfixturevalue("gpus")[:3]


def place(arrays, devices):
    return [each.copy() for each in arrays] if devices[0] == "cpu" else to_gpus(arrays, devices)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_a_new_size_of_the_same_class_is_cached(devices, collective):
    with topocomm.Communicator(devices) as comm:
        method, keywords = getattr(comm, collective), call_of(collective, root=1)
        seen = settle(comm, lambda: method(place(whole_numbers(3, 270), devices), **keywords))
        for count in range(258, 285, 3):
            inputs = whole_numbers(3, count, seed=count)
            assert_results(method(place(inputs, devices), **keywords), oracle(collective, inputs, root=1))
    assert seen == []


@pytest.mark.parametrize("collective", ["all_to_all", "all_gather", "reduce_scatter"])
def test_new_counts_are_prepared_once_for_each_size_class(devices, collective, monkeypatch):
    with topocomm.Communicator(devices) as comm:
        seen = watch_uncached_calls(comm)
        for seed in range(40):
            inputs, counts = uneven_case(collective, 3, 300, (2,), np.float32, seed)
            results = getattr(comm, collective)(place(inputs, devices), counts=counts)
            assert_results(results, oracle(collective, inputs, counts=counts))
    assert 1 <= len(seen) <= 6


def test_asynchronous_and_traced_calls_are_cached(devices, monkeypatch, tmp_path):
    monkeypatch.setenv("TOPOCOMM_TRACE", str(tmp_path))
    inputs = whole_numbers(3, 300)
    with topocomm.Communicator(devices) as comm:
        seen = settle(comm, lambda: comm.all_reduce(place(inputs, devices)))
        assert_results(comm.all_reduce(place(inputs, devices), async_op=True).wait(), [sum(inputs)] * 3)
    assert seen == []
    (trace,) = tmp_path.glob("rank0-*.json")
    events = json.loads(trace.read_text())["traceEvents"]
    assert sum(each["name"] == "all_reduce" for each in events) == 1 + 1


def test_a_call_on_given_streams_is_cached(cupy, gpus):
    inputs, streams = whole_numbers(4, 300), []
    for gpu in gpus:
        with cupy.cuda.Device(gpu):
            streams.append(cupy.cuda.Stream())
    with topocomm.Communicator(gpus) as comm:
        seen = settle(comm, lambda: comm.all_reduce(to_gpus(inputs, gpus)))
        assert_same_bits(to_host(comm.all_reduce(to_gpus(inputs, gpus), stream=streams)), [sum(inputs)] * 4)
    assert seen == []


def test_torch_tensors_are_cached_and_get_tensors_back():
    torch = pytest.importorskip("torch")
    with topocomm.Communicator(["cpu"] * 3) as comm:
        seen = settle(comm, lambda: comm.all_gather([torch.zeros(100, dtype=torch.bfloat16) for _ in range(3)]))
        inputs = [torch.arange(101, dtype=torch.bfloat16) + rank for rank in range(3)]
        assert all(torch.equal(each, torch.cat(inputs)) for each in comm.all_gather(inputs))
    assert seen == []


def dynamic_shapes(device):
    with topocomm.init(device) as comm:
        rank = comm.rank

        def both(seed):
            inputs, counts = whole_numbers(2, 300 + seed, seed=seed), [[150, 150 + seed], [160 + seed, 140]]
            assert_results([comm.all_reduce(placed(comm, inputs[rank]), async_op=True).wait()], [sum(inputs)])
            exchanged = comm.all_to_all(placed(comm, inputs[rank]), counts=counts[rank])
            assert_results([exchanged], [oracle("all_to_all", inputs, counts=counts)[rank]])

        seen = settle(comm, lambda: (comm.all_reduce(placed(comm, np.zeros(300, "f4"))), both(0)))
        for seed in range(1, 20):
            both(seed)
    return seen


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.any_gpu)])
def test_processes_cache_new_sizes_and_counts_too(device):
    assert on_ranks(dynamic_shapes, 2, device, machine=ANY if device == "cuda" else None) == [[], []]


@pytest.mark.parametrize("is_cached", [False, True])
def test_the_cache_changes_no_verdict(is_cached, monkeypatch):
    torch = pytest.importorskip("torch")
    with topocomm.Communicator(["cpu"] * 2) as comm:

        def columns():
            return [torch.arange(4.0)[None].t() + rank for rank in range(2)]

        for _ in range(is_cached):
            for method in (comm.all_reduce, comm.reduce_scatter, comm.all_to_all):
                method(columns())
        for counts in (np.array(2), np.array([True, True])):
            with pytest.raises(TypeError, match="Pass a list of integers"):
                comm.all_to_all([each[:2] for each in columns()], counts=counts)
        for start in (0, 1):
            (freed := torch.zeros(4 + start, 1)[start:]).untyped_storage().resize_(0)
            with pytest.raises(TypeError, match="has no memory"):
                comm.all_reduce(columns(), out=[freed, torch.zeros(4, 1)])
        assert comm.all_to_all(columns(), counts=torch.tensor([2, 2]))[1].ravel().tolist() == [2, 3, 3, 4]
        whole = columns()
        assert comm.reduce_scatter(whole, out=[whole[0][:2], whole[1][2:]])[1].ravel().tolist() == [5, 7]
