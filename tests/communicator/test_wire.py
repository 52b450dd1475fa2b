"""The narrow wire formats: their error bound, their special values, and the bytes that they save."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import topocomm
from tests.support.gpus import to_gpus, to_host
from tests.support.ranks import on_ranks, raised, rank
from tests.support.values import (
    BFLOAT16,
    assert_results,
    assert_same_bits,
    assert_within_wire_bound,
    left_to_right,
    noise,
    oracle,
    whole_numbers,
)
from topocomm.core import _native
from topocomm.tuning import samples

# Just past 64 KiB for 16-bit types, with a short last block and a short last group.
COUNT = 33_001
FORMATS = [("bf16", np.float32), ("int8", np.float32), ("int8", np.float16), ("int8", BFLOAT16)]
FORMAT_IDS = [f"{wire}-{np.dtype(dtype).name}" for wire, dtype in FORMATS]
KINDS = ("normal", "outliers", "zeros", "subnormals", "cancelling", "every scale")


def terms(kind, ranks, dtype, seed, count=COUNT):
    random, is_half = np.random.default_rng(seed), dtype == np.float16
    values = random.normal(size=(ranks, count))
    if kind == "outliers":
        values *= np.where(random.random(values.shape) < 0.01, 500 if is_half else 1e6, 1)
    elif kind == "zeros":
        values *= np.repeat(random.random((ranks, count)) < 0.3, 50, axis=1)[:, :count]
    elif kind == "subnormals":
        values *= 2.0 ** random.integers(*((-25, -13) if is_half else (-150, -122)), count).repeat(64)[:count]
    elif kind == "cancelling":
        values[-1] = 1e-3 * values[-1] - values[:-1].sum(axis=0)
    elif kind == "every scale":
        values *= 2.0 ** random.integers(*((-20, 9) if is_half else (-140, 120)), count).repeat(20)[:count]
    return list(values.astype(dtype))


def reduced_on_host(inputs, op="sum", **options):
    with topocomm.Communicator(["cpu"] * len(inputs), **options) as comm:
        return comm.all_reduce([each.copy() for each in inputs], op)


@given(
    st.sampled_from(FORMATS),
    st.sampled_from(KINDS),
    st.integers(2, 8),
    st.sampled_from(["direct", "ps", "ring", "tree"]),
    st.sampled_from(["sum", "avg"]),
    st.integers(0, 1000),
)
@example(FORMATS[1], "subnormals", 3, "direct", "sum", 0)
@example(FORMATS[3], "subnormals", 8, "ring", "avg", 0)
@example(FORMATS[0], "subnormals", 2, "ps", "avg", 0)
def test_the_error_stays_within_the_bound_and_all_ranks_get_the_same_bits(format_, kind, ranks, algorithm, op, seed):
    (wire, dtype), topology = format_, topocomm.Topology.load("dgx1-v100").select(range(ranks))
    inputs = terms(kind, ranks, dtype, seed)
    results = reduced_on_host(inputs, op, wire=wire, algorithm=algorithm, topology=topology)
    assert_same_bits(results, [results[0]] * ranks)
    assert_within_wire_bound(results[0], inputs, op, wire, 2 if algorithm == "direct" else ranks + 1)


@pytest.mark.parametrize(("wire", "dtype"), FORMATS, ids=FORMAT_IDS)
def test_the_bound_is_not_slack(wire, dtype):
    inputs = terms("normal", 2, dtype, 0)
    with pytest.raises(AssertionError):
        assert_within_wire_bound(reduced_on_host(inputs, wire=wire, algorithm="direct")[0], inputs, "sum", wire, 0.3)


@pytest.mark.parametrize(("wire", "dtype"), FORMATS, ids=FORMAT_IDS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_instruction_set_gives_the_same_bits(monkeypatch, wire, dtype, kind):
    inputs, results = with_special_values(terms(kind, 3, dtype, 1)), []
    for name in _native.instruction_sets():
        monkeypatch.setattr(_native, "instruction_sets", lambda name=name: (name,))
        results.append(reduced_on_host(inputs, "avg", wire=wire, algorithm="direct")[0])
    assert_same_bits(results, [results[0]] * len(results))


def with_special_values(inputs):
    inputs[0][[5, 100, 4000]] = np.inf, np.inf, -np.inf
    inputs[1][[6, 100, COUNT - 1]] = np.nan, -np.inf, np.nan
    return inputs


def assert_special_values_show(results, inputs, wire, narrowings):
    assert_same_bits(results, [results[0]] * len(results))
    expected = left_to_right(inputs)
    is_special = ~np.isfinite(expected.astype(np.float32))
    assert is_special.sum() == 5
    assert_same_bits(results[0][is_special], expected[is_special])
    # Their neighbours in the block are as good as ever.
    finite = [np.where(np.isfinite(each.astype(np.float32)), each, 0).astype(each.dtype) for each in inputs]
    result = np.where(is_special, left_to_right(finite), results[0])
    assert_within_wire_bound(result, finite, "sum", wire, narrowings)


@pytest.mark.parametrize(("wire", "dtype"), FORMATS, ids=FORMAT_IDS)
def test_nan_and_infinity_show_and_spare_their_neighbours(wire, dtype):
    inputs = with_special_values(terms("normal", 3, dtype, 2))
    assert_special_values_show(reduced_on_host(inputs, wire=wire, algorithm="ring"), inputs, wire, 3)


@pytest.mark.parametrize(
    ("collective", "op", "dtype", "count"),
    [
        ("all_reduce", "sum", np.float32, 16_383),
        ("all_reduce", "max", np.float32, COUNT),
        ("all_reduce", "sum", np.float64, COUNT),
        ("all_reduce", "sum", np.int32, COUNT),
        ("all_reduce", "sum", np.complex64, COUNT),
        ("all_gather", None, np.float32, COUNT),
    ],
)
def test_every_other_call_stays_exact(collective, op, dtype, count):
    inputs = noise(2, count, dtype)
    with topocomm.Communicator(["cpu"] * 2, wire="int8", algorithm="direct") as comm:
        results = getattr(comm, collective)([each.copy() for each in inputs], *[op] * bool(op))
    assert_results(results, oracle(collective, inputs, op))


def test_a_named_algorithm_is_narrow_from_exactly_64_kib_in_one_size_class():
    with topocomm.Communicator(["cpu"] * 2, wire="int8", algorithm="direct") as comm:
        for count in (16_383, 16_384, 16_383, 16_385):
            inputs = noise(2, count)
            result = comm.all_reduce([each.copy() for each in inputs])[0]
            assert np.array_equal(result, sum(inputs)) == (count < 16_384)


def test_it_is_off_by_default_and_the_variable_switches_it_on(monkeypatch):
    inputs = noise(2, COUNT)
    assert_same_bits(reduced_on_host(inputs, algorithm="direct")[0], sum(inputs))
    monkeypatch.setenv("TOPOCOMM_WIRE", "bf16")
    result = reduced_on_host(inputs, algorithm="ring")[0]
    assert_same_bits(result, result.astype(BFLOAT16).astype(np.float32))


@pytest.mark.parametrize(
    ("options", "text"),
    [({"wire": "int4"}, "int4.*exact.*bf16.*int8"), ({"wire": "int8", "deterministic": True}, "deterministic")],
)
def test_a_bad_wire_is_refused(options, text):
    with pytest.raises(ValueError, match=text):
        topocomm.Communicator(["cpu"] * 2, **options)
    with pytest.raises(ValueError, match=text):
        topocomm.plan(topocomm.Topology.load("pcie-no-p2p"), nbytes=1 << 20, **options)


def test_auto_is_narrow_only_where_the_model_finds_that_faster():
    def wire(machine, nbytes):
        return topocomm.plan(topocomm.Topology.load(machine), "auto", nbytes=nbytes, wire="int8").wire

    assert (wire("pcie-no-p2p", 25 << 20), wire("hgx-h100", 64 << 10)) == ("int8", "exact")


@pytest.mark.parametrize("collective", ["reduce", "reduce_scatter"])
def test_strided_arrays_in_the_other_reductions(collective):
    inputs = [each[::2] for each in noise(3, 6 * 32 * 600)]
    with topocomm.Communicator(["cpu"] * 3, wire="int8", algorithm="ring") as comm:
        results = getattr(comm, collective)([each.repeat(2)[::2] for each in inputs])
    result = results[0] if collective == "reduce" else np.concatenate(results)
    assert not np.array_equal(result, sum(inputs))
    assert_within_wire_bound(result, inputs, "sum", "int8", 3)


@pytest.mark.usefixtures("one_engine")
@pytest.mark.parametrize("engine", ["fused", "copy"])
@pytest.mark.parametrize(
    ("wire", "dtype"),
    [pytest.param(*each, marks=[pytest.mark.full] * (each != FORMATS[1])) for each in FORMATS],
    ids=FORMAT_IDS,
)
def test_on_gpus(gpus, monkeypatch, wire, dtype, engine):
    cases = [("direct", "subnormals", "0", 2), ("ps", "outliers", "1", 3), ("ring", "every scale", "1", 4)]
    for algorithm, kind, p2p_disable, narrowings in cases:
        monkeypatch.setenv("NCCL_P2P_DISABLE", p2p_disable)
        inputs = with_special_values(terms(kind, 4, dtype, 3))
        with topocomm.Communicator(gpus, wire=wire, algorithm=algorithm, engine=engine) as comm:
            results = to_host(comm.all_reduce(to_gpus(inputs, gpus)))
        assert_special_values_show(results, inputs, wire, narrowings)


@pytest.mark.usefixtures("one_engine")
def test_a_gpu_and_the_host_give_the_same_bits(gpus):
    inputs = terms("every scale", 2, np.float32, 4)
    # The bits depend on the plan. Ranks that share a GPU have their own for an all-reduce, but a pair's reduce has one.
    for collective in ["reduce", *["all_reduce"] * (gpus[0] != gpus[1])]:
        results = []
        for devices, arrays in ((gpus[:2], to_gpus(inputs, gpus[:2])), (["cpu"] * 2, [each.copy() for each in inputs])):
            with topocomm.Communicator(devices, wire="int8", algorithm="ring") as comm:
                results.append(getattr(comm, collective)(arrays, "avg"))
        assert_same_bits(to_host(results[0]), results[1])
        assert not np.array_equal(results[1][0], left_to_right(inputs, "avg"))


@pytest.mark.full
@pytest.mark.usefixtures("one_engine")
@pytest.mark.parametrize(("engine", "p2p_disable"), [("fused", "0"), ("copy", "1")])
def test_the_bytes_on_the_links(virtual, gpus, monkeypatch, engine, p2p_disable):
    monkeypatch.setenv("NCCL_P2P_DISABLE", p2p_disable)

    def moved(wire, dtype):
        arrays = to_gpus(whole_numbers(4, 1 << 18, dtype), gpus)
        with topocomm.Communicator(gpus, wire=wire, algorithm="ring", engine=engine) as comm:
            virtual.reset_counters()
            comm.all_reduce(arrays)
            comm.synchronize()
            return sum(virtual.link_bytes().values())

    exact = moved("exact", np.float32)
    assert 0.25 < moved("int8", np.float32) / exact <= 0.28
    assert 0.49 < moved("bf16", np.float32) / exact <= 0.52
    assert 0.5 < moved("int8", BFLOAT16) / moved("exact", BFLOAT16) <= 0.55


def test_refusals_name_the_variable_and_nccl_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="NCCL has no wire format int8"):
        topocomm.Communicator(["cpu"] * 2, algorithm="nccl", wire="int8")
    for value in ("int4", "int8"):
        monkeypatch.setenv("TOPOCOMM_WIRE", value)
        with pytest.raises(ValueError, match="TOPOCOMM_WIRE"):
            topocomm.Communicator(["cpu"] * 2, deterministic=True)


def test_a_plan_for_large_messages_has_its_wire():
    machine = topocomm.Topology.load("pcie-no-p2p")
    assert [topocomm.plan(machine, "ring", wire=each).wire for each in ("int8", None)] == ["int8", "exact"]


@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize("dtype", [np.dtype(np.float32), np.dtype(BFLOAT16)], ids=str)
@pytest.mark.full
def test_the_check_of_a_narrow_sum_passes_the_longest_ring_and_sees_any_lost_term(dtype, op):
    ranks, count = 64, 1 << 15
    data = samples.narrow_sample(op, dtype, ranks, count, seed=1)
    inputs = [data.values(rank, 0, count) for rank in range(ranks)]
    with topocomm.Communicator(["cpu"] * ranks, wire="int8", algorithm="ring") as comm:
        assert data.count_wrong(comm.all_reduce([each.copy() for each in inputs], op)[0], None, 0) == 0
        lost, inputs[5] = np.count_nonzero(inputs[5]), np.zeros_like(inputs[5])
        assert data.count_wrong(comm.all_reduce(inputs, op)[0], None, 0) == lost > 0


def three_wires():
    return raised(topocomm.init, "cpu", wire=["int8", "bf16", "exact", "bf16"][rank()])


def test_ranks_with_different_wires_are_each_named_with_theirs():
    assert all(
        "rank 0 has wire=int8, but ranks 1 and 3 wire=bf16, and rank 2 wire=exact" in each
        for each in on_ranks(three_wires, 4)
    )
