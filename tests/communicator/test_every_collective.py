"""Every collective by every algorithm, against NumPy, on each engine of a one-process communicator."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.gpus import to_gpus, to_host
from tests.support.values import (
    COLLECTIVES,
    COMBINATIONS,
    assert_results,
    assert_same_bits,
    call_of,
    noise,
    oracle,
    uneven_case,
    whole_numbers,
)
from topocomm import Communicator, MismatchError, Topology
from topocomm.planning.planner import SHAPES

pytestmark = pytest.mark.usefixtures("without_nccl")

DGX = Topology.load("dgx1-v100")


@given(
    gpus=st.lists(st.sampled_from(DGX.gpus), min_size=1, max_size=6, unique=True),
    algorithm=st.sampled_from(SHAPES),
    combination=st.sampled_from(COMBINATIONS),
    rows=st.sampled_from([1, 9, 700]),
    row_shape=st.sampled_from([(), (3,), (2, 0)]),
    seed=st.integers(0, 99),
)
def test_on_the_host(gpus, algorithm, combination, rows, row_shape, seed):
    (dtype, op), ranks = combination, len(gpus)
    with Communicator(["cpu"] * ranks, topology=DGX.select(gpus), algorithm=algorithm, deterministic=True) as comm:
        for collective in COLLECTIVES:
            inputs, counts = uneven_case(collective, ranks, rows, row_shape, dtype, seed, noise)
            expected = oracle(collective, inputs, op, seed % ranks, counts)
            # In Fortran's order on odd ranks.
            arrays = [np.array(each, order="CF"[rank % 2]) for rank, each in enumerate(inputs)]
            assert_results(getattr(comm, collective)(arrays, **call_of(collective, op, seed % ranks, counts)), expected)


@pytest.mark.parametrize("engine", ["fused", "copy"])
@pytest.mark.parametrize("algorithm", SHAPES)
@pytest.mark.parametrize("ordinals", [[4, 0, 1, 6], [0, 5, 0]], ids=str)
def test_on_gpus(cupy, engine, algorithm, ordinals):
    devices = [each % cupy.cuda.runtime.getDeviceCount() for each in ordinals]
    with Communicator(devices, algorithm=algorithm, engine=engine) as comm:
        for seed, collective in enumerate(COLLECTIVES):
            inputs, counts = uneven_case(collective, len(devices), 3000, (), np.float32, seed)
            results = getattr(comm, collective)(to_gpus(inputs, devices), **call_of(collective, root=2, counts=counts))
            assert_results(results, oracle(collective, inputs, root=2, counts=counts))


@pytest.mark.parametrize("algorithm", ["auto", "kl", "ring", "ps"])
def test_arrays_from_empty_are_used_where_they_lie(cupy, gpus, algorithm):
    with Communicator(gpus, algorithm=algorithm) as comm:
        for collective in COLLECTIVES:
            inputs = whole_numbers(4, 20_000)
            expected = oracle(collective, inputs, root=1)
            arrays, outputs = comm.empty(20_000), comm.empty(len(expected[1]))
            for array, values in zip(arrays, inputs, strict=True):
                with array.device:
                    array.set(values)
            out = None if len(expected[1]) == 20_000 and collective != "all_to_all" else outputs
            assert_results(getattr(comm, collective)(arrays, out=out, **call_of(collective, root=1)), expected)


@pytest.mark.parametrize("on_gpus", [False, True])
def test_a_rank_may_gather_into_and_scatter_from_the_array_that_holds_its_own_part(gpus, on_gpus):
    inputs, devices = whole_numbers(4, (4, 500)), gpus if on_gpus else [None] * 4
    with Communicator(gpus if on_gpus else ["cpu"] * 4) as comm:
        wholes = to_gpus([each.copy() for each in inputs], devices)
        parts = [whole[rank : rank + 1] for rank, whole in enumerate(wholes)]
        comm.reduce_scatter(wholes, out=parts)
        comm.all_gather(parts, out=wholes)
        assert_same_bits(to_host(wholes), [sum(inputs)] * 4)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda c, a: c.reduce_scatter([x[:5] for x in a]), ValueError, "5 rows cannot be split evenly among 3"),
        (lambda c, a: c.scatter(a[0], counts=[1, 2, 2]), MismatchError, "adds up to 5, but the array has 6 rows"),
        (lambda c, a: c.scatter(a[0], counts=[7, -1, 0]), ValueError, "0 or more"),
        (lambda c, a: c.scatter(a[0], counts=[2.0] * 3), TypeError, "list of integers"),
        (lambda c, a: c.all_gather([a[0], a[1], a[2][:, :1]]), MismatchError, r"rank 2 passed float32\[6, 1\]"),
        (lambda c, a: c.all_gather(a, out=a), MismatchError, r"its result is float32\[18, 2\]"),
        (
            lambda c, a: c.all_gather([x[:2] for x in a], out=a),
            ValueError,
            "rank [12]'s array and rank [12]'s output share",
        ),
        (lambda c, a: c.all_to_all(a, out=a), ValueError, "share memory"),
        (lambda c, a: c.reduce_scatter([x[0, 0, ...] for x in a]), ValueError, "no axes"),
    ],
)
def test_a_bad_gather_or_scatter_is_refused(call, kind, message):
    arrays = whole_numbers(3, (6, 2))
    with Communicator(["cpu"] * 3) as comm, pytest.raises(kind, match=message):
        call(comm, arrays)
    assert_same_bits(arrays, whole_numbers(3, (6, 2)))
