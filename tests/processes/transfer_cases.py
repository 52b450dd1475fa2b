"""`sendrecv`, groups and structured arrays, alike on the host, on GPUs and across machines."""

import random

import numpy as np
import pytest

from tests.support.cases import placed
from tests.support.values import assert_same_bits, call_of, oracle, whole_numbers
from topocomm import MismatchError
from topocomm.runtime.memory import fetch

# 19 bytes, so that no record but the first is aligned.
PARTICLE = np.dtype([("position", "f4", 3), ("id", "i4"), ("name", "S3")])


def particles(ranks, count, seed=0):
    data = np.random.default_rng(seed).integers(0, 256, (ranks, count * PARTICLE.itemsize), np.uint8)
    return list(data.view(PARTICLE))


def assert_same_records(actual, expected):
    actual = fetch(actual)
    assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def shifts_round_a_ring(comm, count):
    inputs = whole_numbers(comm.size, count)
    for step in range(comm.size):
        after, before = (comm.rank + step) % comm.size, (comm.rank - step) % comm.size
        own, received = placed(comm, inputs[comm.rank]), placed(comm, np.zeros_like(inputs[0]))
        assert comm.sendrecv(own, after, received, before) is received
        assert_same_bits(fetch(received), inputs[before])
        # The halves overlap, so that a receive that overtook the send would show.
        assert comm.sendrecv(own[:-7], after, own[7:], before, async_op=True).wait().shape == (count - 7,)
        assert_same_bits(fetch(own), np.concatenate([inputs[comm.rank][:7], inputs[before][:-7]]))
    after, before = comm.rank + 1 if comm.rank + 1 < comm.size else None, comm.rank - 1 if comm.rank else None
    own = placed(comm, inputs[comm.rank])
    assert_same_bits(fetch(comm.sendrecv(own, after, own, before)), inputs[before or 0])


def a_group_in_any_order(comm, count, rounds=2):
    """Each rank sends two messages to every rank, with a collective among them."""
    for seed in range(rounds):
        inputs = whole_numbers(comm.size, (comm.size, 2, count), seed=seed)
        own, received = placed(comm, inputs[comm.rank]), placed(comm, np.zeros_like(inputs[0]))
        total = placed(comm, inputs[comm.rank][0, 0])
        calls = [
            (call, [(array[peer, 0], peer), (array[peer, 1], peer)])
            for call, array in ((comm.send, own), (comm.recv, received))
            for peer in range(comm.size)
        ] + [(comm.all_reduce, [(total,)])]
        turns = [index for index, (_, arguments) in enumerate(calls) for _ in arguments]
        random.Random(comm.size * seed + comm.rank).shuffle(turns)
        with comm.group():
            for index in turns:
                calls[index][0](*calls[index][1].pop(0))
        assert_same_bits(fetch(received), np.array([each[comm.rank] for each in inputs]))
        assert_same_bits(fetch(total), sum(inputs)[0, 0])


def a_group_beside_plain_calls(comm):
    """The send must start although a collective comes before it, which rank 1 makes only after its receive."""
    inputs = whole_numbers(comm.size, 6)
    own, total = placed(comm, inputs[comm.rank]), placed(comm, inputs[comm.rank])
    if comm.rank == 1:
        comm.recv(own, 0)
        comm.all_reduce(total)
        gathered, count = comm.all_gather(own), comm.all_reduce(1)
    else:
        with comm.group():
            work = comm.all_reduce(total, async_op=True)
            with comm.group():
                if comm.rank == 0:
                    comm.send(own, 1)
            with pytest.raises(ValueError, match="Wait after that"):
                work.wait()
            gathered, count = comm.all_gather(own), comm.all_reduce(1)
        assert work.wait() is total
    assert count == comm.size
    assert_same_bits(fetch(total), sum(inputs))
    assert_same_bits(fetch(gathered), np.concatenate([inputs[0], inputs[0], *inputs[2:]]))


def sends_to_oneself(comm):
    (values,), rank = whole_numbers(1, (3, 4), seed=comm.rank), comm.rank
    own, received = placed(comm, values), placed(comm, np.zeros_like(values))
    comm.send(own[0], rank)
    comm.sendrecv(own[1], rank, own[0], None)
    comm.recv(received[1], rank), comm.recv(own[0], rank)
    work = comm.recv(received[0, :3], rank, async_op=True)
    assert not work.is_completed()
    comm.send(own[:, 2], rank)
    work.wait()
    assert_same_bits(fetch(received)[:2], np.array([[*values[[1, 1, 2], 2], 0], values[0]], np.float32))
    with pytest.raises(ValueError, match="has sent itself nothing"):
        comm.recv(received, rank)
    with pytest.raises(MismatchError, match=r"sent itself float32\[4\], but receives float32\[3, 4\]"):
        comm.sendrecv(own[0], rank, received, rank)
    assert_same_bits(fetch(comm.sendrecv(own[2], rank, received[2], rank)), values[2])
    comm.synchronize()


def records_are_moved(comm):
    inputs, (after, before) = particles(comm.size, 5 * comm.size), ((comm.rank + i) % comm.size for i in (1, -1))
    for collective in ("broadcast", "all_gather", "gather", "scatter", "all_to_all"):
        result = getattr(comm, collective)(placed(comm, inputs[comm.rank]), **call_of(collective, root=1))
        if (expected := oracle(collective, inputs, root=1)[comm.rank]) is not None:
            assert_same_records(result, expected)
    counts = [[(sender + 2 * receiver) % 4 for receiver in range(comm.size)] for sender in range(comm.size)]
    uneven = [each[: sum(rows)] for each, rows in zip(inputs, counts, strict=True)]
    expected = oracle("all_to_all", uneven, counts=counts)[comm.rank]
    # Bytes in between, as they share the records' type in the core's cache.
    for arrays, wanted in [(uneven, expected), ([x.view(np.uint8).reshape(-1, 19) for x in uneven], None)] * 2:
        result = fetch(comm.all_to_all(placed(comm, arrays[comm.rank]), counts=counts[comm.rank]))
        assert result.tobytes() == expected.tobytes()
        assert wanted is None or result.dtype == PARTICLE
    own, received = placed(comm, inputs[comm.rank]), comm.empty(len(inputs[0][::2]), PARTICLE)
    assert_same_records(comm.sendrecv(own[::2], after, received, before), inputs[before][::2])
    assert_same_records(comm.sendrecv(own[::2], comm.rank, received, comm.rank), inputs[comm.rank][::2])
    renamed = np.dtype([("position", "f4", 3), ("mass", "f4"), ("name", "S3")])
    with pytest.raises(MismatchError, match=r"passed the type \{'position': float32\[3\], 'mass': float32"):
        comm.broadcast(placed(comm, inputs[0].view(renamed if comm.rank else PARTICLE)))
    with pytest.raises(MismatchError, match=r"passed the shape \[4\]"):
        comm.broadcast(own[: 4 if comm.rank else 3])
    with pytest.raises(MismatchError, match="passed the type uint8"):
        comm.broadcast(own if comm.rank else placed(comm, inputs[0].view(np.uint8).reshape(-1, 19)))
