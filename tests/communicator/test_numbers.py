"""Lists of numbers, and of structured arrays, in one process."""

import enum

import numpy as np
import pytest

from tests.processes.number_cases import assert_same_number
from tests.processes.transfer_cases import PARTICLE, assert_same_records, particles
from tests.support.gpus import to_gpus
from tests.support.values import COMBINATIONS, assert_same_bits, left_to_right, noise
from topocomm import Communicator, MismatchError, TopocommError


@pytest.fixture(scope="module")
def comm():
    with Communicator(["cpu"] * 3) as communicator:
        yield communicator


def test_numpy_numbers_get_the_bits_of_deterministic_arrays(comm):
    for seed, (dtype, op) in enumerate(COMBINATIONS * 3):
        values = noise(3, (), dtype, seed)
        values = [np.array(each % 5) for each in values] if dtype.kind in "iu" else values
        expected = np.sum(values) if (dtype, op) == (bool, "sum") else left_to_right(values, op).astype(dtype)[()]
        for result in comm.all_reduce([each[()] for each in values], op):
            assert_same_number(result, expected)


@pytest.mark.parametrize(("kind", "count"), [(bool, 2), (np.bool_, np.int64(2))])
def test_the_sum_of_bools_counts_them(comm, kind, count):
    flags = [kind(True), kind(False), kind(True)]
    for op, expected in {"sum": count, "avg": count / 3, "prod": flags[1], "min": flags[1], "max": flags[0]}.items():
        assert_same_number(comm.all_reduce(flags, op)[0], expected)
    assert_same_number(comm.reduce([True, np.True_, kind(True)], root=1)[1], 3)


def test_nan_propagates(comm):
    for op in ("min", "max"):
        assert np.isnan(comm.all_reduce([1.0, float("nan"), 2.0], op)).all()


def test_each_call_gives_a_list(comm):
    given = [1, 20, enum.IntEnum("Step", {"LAST": 300}).LAST]
    assert comm.all_reduce(given) == [321] * 3
    assert comm.reduce(given, "max", root=1, async_op=True).wait() == [1, 300, 300]
    assert comm.broadcast([None, 2.5, None], 1) == [2.5] * 3
    assert comm.scatter(given) == given == [1, 20, 300]
    assert_same_bits(comm.all_gather(given), [[1, 20, 300]] * 3)
    assert [each is None for each in comm.gather(given, 2)] == [True, True, False]
    out = np.zeros(3, np.float32)
    assert comm.gather(list(np.float32(given)), 1, out=out) is out
    assert out.tolist() == given
    assert comm.ordinals == (None,) * 3


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda c: c.all_reduce(list(np.uint8([200, 50, 6]))), OverflowError, "does not fit uint8"),
        (lambda c: c.all_reduce(list(np.int64([2**32, 2**31, 1])), "prod"), OverflowError, "does not fit int64"),
        (lambda c: c.all_gather([1, 2**63, 3]), OverflowError, "int64 cannot hold"),
        (lambda c: c.all_reduce([1, 2j, 3], "max"), TypeError, "no order"),
        (lambda c: c.all_reduce([1, 2]), MismatchError, "3 ranks"),
        (lambda c: c.all_reduce([1, np.zeros(()), 3]), TypeError, "if every rank passes one"),
        (lambda c: c.reduce_scatter([1, 2, 3]), TypeError, r"numpy.array\(\[x\]\)"),
        (lambda c: c.broadcast([None, 1, 2]), ValueError, "The root passed None"),
        (lambda c: c.reduce([1, 2, 0.5], out=np.zeros((), int)), MismatchError, "the result is float64"),
        (lambda c: c.gather([1, 2, 3], out=np.zeros(2, int)), MismatchError, r"the shape \(3,\)"),
        (lambda c: c.all_reduce([1, 2, 3], stream=0), ValueError, "Numbers stay on the host"),
        (lambda c: c.all_reduce(particles(3, 2)), TypeError, "A structured array cannot be reduced"),
        (lambda c: c.broadcast([np.zeros(2, "i4,O") for _ in range(3)]), TypeError, "hold Python objects"),
        (lambda c: c.broadcast([np.zeros(2, f"i4,{t}") for t in ("f4", "i4", "f4")]), MismatchError, "rank 1 passed"),
        (lambda c: c.broadcast([x[["position", "name"]] for x in particles(3, 2)]), ValueError, "only some fields"),
    ],
)
def test_a_bad_call_names_its_cause(comm, call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call(comm)
    assert isinstance(caught.value, TopocommError)


def test_records_of_any_fields_and_strides(comm):
    kind = np.dtype([("when", "M8[s]"), ("inner", PARTICLE), ("big", ">i2"), ("text", "U2")], align=True)
    inputs = [np.zeros((4, 3), kind) for _ in range(3)]
    for rank, each in enumerate(inputs):
        each["big"], each["inner"] = np.arange(12).reshape(4, 3) + 100 * rank, particles(3, 12)[rank].reshape(4, 3)
    for result in comm.all_gather([each.T for each in inputs]):
        assert result.dtype == kind
        for name in ("big", "inner"):
            assert_same_records(result[name], np.concatenate([each[name].T for each in inputs], dtype=kind[name]))
    comm.broadcast([each[:, 0] for each in inputs], root=2)
    assert inputs[0]["big"][1].tolist() == [203, 4, 5]
    assert comm.gather([each[1, 1] for each in inputs])[0]["big"].tolist() == [4, 104, 204]


def test_on_gpus(gpus, one_engine):
    with Communicator(gpus[:2]) as comm:
        assert comm.ordinals == tuple(gpus[:2])
        assert comm.all_reduce([1, 2.5]) == comm.all_reduce([3, 0.5], async_op=True).wait() == [3.5, 3.5]
        inputs = particles(2, 50)
        with comm.group():
            results = comm.all_gather(to_gpus(inputs, gpus[:2]))
        for result in results:
            assert_same_records(result, np.concatenate(inputs))


def test_a_time_is_not_taken_for_its_bytes():
    with Communicator(["cpu"] * 2) as comm, pytest.raises(TypeError, match="as integers"):
        comm.all_gather([np.datetime64("2020")] * 2)
