"""Calls that are the same on the host and on GPUs."""

import hashlib
import random

import numpy as np

import topocomm
from tests.support.values import (
    COLLECTIVES,
    COMBINATIONS,
    assert_results,
    assert_same_bits,
    assert_within_wire_bound,
    call_of,
    left_to_right,
    noise,
    oracle,
    uneven_case,
    whole_numbers,
)
from topocomm.runtime import memory


def placed(comm, values):
    return memory.place(values.copy(), None if comm.device == "cpu" else int(comm.device[5:]))


def every_collective(comm, rows, dtype=np.float32, op="sum", seed=0, values=whole_numbers):
    root = seed % comm.size
    for collective in COLLECTIVES:
        inputs, counts = uneven_case(collective, comm.size, rows, (), dtype, seed, values)
        own = counts[comm.rank] if collective == "all_to_all" else counts
        result = getattr(comm, collective)(placed(comm, inputs[comm.rank]), **call_of(collective, op, root, own))
        assert_results([result], [oracle(collective, inputs, op, root, counts)[comm.rank]])


def every_algorithm(device, topology, algorithms, rows):
    for seed, algorithm in enumerate(algorithms):
        with topocomm.init(device, topology=topology, algorithm=algorithm, timeout=100) as comm:
            every_collective(comm, rows, seed=seed)
    return comm.device


def deterministic_bits(device, combinations, sizes):
    chooser = random.Random(0)
    with topocomm.init(device, deterministic=True, timeout=100) as comm:
        for seed, (dtype, op) in enumerate(combinations or COMBINATIONS):
            every_collective(comm, chooser.choice(sizes), np.dtype(dtype), op, seed, noise)
    return True


def arrays_from_empty(device, count):
    with topocomm.init(device, timeout=100) as comm:
        for number, collective in enumerate(COLLECTIVES * 2):
            inputs = whole_numbers(comm.size, comm.size * count, seed=number)
            expected = oracle(collective, inputs, root=1)
            array, out = comm.empty(len(inputs[0])), comm.empty(len(expected[1]))
            # The second time, one rank's array is an ordinary one, so all must go through scratch.
            if number >= len(COLLECTIVES) and comm.rank == 0:
                array = placed(comm, inputs[0])
            (array.set if device == "cuda" else lambda values, to=array: np.copyto(to, values))(inputs[comm.rank])
            result = getattr(comm, collective)(
                array, out=None if collective == "all_reduce" else out, **call_of(collective, root=1)
            )
            assert_results([result], [expected[comm.rank]])
    return True


def sends(device, count):
    with topocomm.init(device, timeout=100) as comm:
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        for length in (0, 3, count):
            inputs = whole_numbers(comm.size, (2, length), seed=length)
            own, received = placed(comm, inputs[comm.rank]), placed(comm, np.zeros((2, length), np.float32))
            works = [comm.send(own[row], after, async_op=True) for row in (0, 1)]
            works += [comm.recv(received[row], before, async_op=True) for row in (0, 1)]
            for work in works:
                work.wait()
            assert_same_bits(memory.fetch(received), inputs[before])
            # And one by one, along the chain.
            if comm.rank:
                comm.recv(own, before)
            if after:
                comm.send(own, after)
            assert_same_bits(memory.fetch(own), inputs[0])
    return True


def splits(device):
    with topocomm.init(device, timeout=100) as comm:
        part = comm.split(comm.rank % 2 if comm.rank != 2 else None, key=-comm.rank)
        if part is None:
            return None
        with part:
            return memory.fetch(part.all_gather(placed(part, np.array([comm.rank], np.float32)))).tolist()


def queued_calls(device, count):
    with topocomm.init(device, timeout=100) as comm:
        inputs = whole_numbers(comm.size, (6, count))
        own = placed(comm, inputs[comm.rank])
        works = [comm.all_reduce(own[row], async_op=True) for row in range(5)]
        comm.all_reduce(own[5])
        for work in reversed(works):
            work.wait()
        comm.synchronize()
        assert all(work.is_completed() for work in works)
        assert_same_bits(memory.fetch(own), sum(inputs))
    return True


def narrow_sums(device, count, engine="auto", formats=3):
    """Returns a hash of the results that all ranks share."""
    shared = hashlib.blake2b()
    for wire, dtype, op in [("int8", "float32", "sum"), ("int8", "bfloat16", "avg"), ("bf16", "float32", "avg")][
        :formats
    ]:
        with topocomm.init(device, algorithm="direct", engine=engine, wire=wire, timeout=100) as comm:
            inputs = noise(comm.size, comm.size * count, dtype)
            whole = memory.fetch(comm.all_reduce(placed(comm, inputs[comm.rank]), op))
            part = memory.fetch(comm.reduce_scatter(placed(comm, inputs[comm.rank]), op))
            # Between machines, a term is also narrowed on its way to its machine's sum, and from there.
            assert_within_wire_bound(whole, inputs, op, wire, 4)
            assert_within_wire_bound(part, [np.split(each, comm.size)[comm.rank] for each in inputs], op, wire, 4)
            assert np.abs(whole.astype(float) - left_to_right(inputs, op).astype(float)).max() > 1e-3
            shared.update(whole.tobytes())
    return shared.hexdigest()
