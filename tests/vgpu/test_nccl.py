"""The stand-in NCCL, under CuPy's binding."""

import ml_dtypes
import numpy
import pytest
from numpy.testing import assert_array_equal

from tools import vgpu

from .support import copy, nccl_group, new_stream, on_device, zeros

TYPES = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16]  # In the order of ncclDataType_t.
INT64, SUM = 4, 0
DEVICES = [5, 0, 3, 1]  # The ring is not in the order of the ranks.


@pytest.fixture
def nccl(cupy):
    from cupy.cuda import nccl

    return nccl


@pytest.fixture
def ranks(nccl):
    communicators = nccl.NcclCommunicator.initAll(DEVICES)
    yield [(communicator, new_stream(communicator.device_id())) for communicator in communicators]
    for communicator in communicators:
        communicator.destroy()


def collective(ranks, name, inputs, output_count, *arguments):
    """Each rank's output. With no count for it, the call is in place."""
    sources = [on_device(device, row.view("u1")) for device, row in zip(DEVICES, inputs, strict=True)]
    targets = [on_device(device, numpy.zeros(output_count * inputs.itemsize, "u1")) for device in DEVICES]
    targets = targets if output_count else sources
    with nccl_group():
        for (communicator, stream), source, target in zip(ranks, sources, targets, strict=True):
            getattr(communicator, name)(source.data.ptr, target.data.ptr, *arguments, stream.ptr)
    for _, stream in ranks:
        stream.synchronize()
    return numpy.array([target.get().view(inputs.dtype) for target in targets])


@pytest.mark.parametrize("count", [1, 7, 270_001])  # The last takes several pieces.
def test_the_five_collectives(ranks, count):
    data = numpy.random.default_rng(count).integers(-1000, 1000, (4, count))
    total, nothing = data.sum(0), numpy.zeros(count)
    assert_array_equal(collective(ranks, "allReduce", data, 0, count, INT64, SUM), [total] * 4)
    assert_array_equal(collective(ranks, "broadcast", data, count, count, INT64, 2), [data[2]] * 4)
    assert_array_equal(collective(ranks, "reduce", data, count, count, INT64, SUM, 1), [nothing, total, *[nothing] * 2])
    assert_array_equal(collective(ranks, "allGather", data, 4 * count, count, INT64), [data.ravel()] * 4)
    if part := count // 4:
        scattered = collective(ranks, "reduceScatter", data, part, part, INT64, SUM)
        assert_array_equal(scattered.ravel(), total[: 4 * part])


@pytest.mark.parametrize("code", range(len(TYPES)))
def test_every_type_and_operation(ranks, code):
    dtype = numpy.dtype(TYPES[code])
    exact = numpy.random.default_rng(code).integers(0 if dtype.kind == "u" else -3, 4, (4, 50))
    for op, function in enumerate([numpy.sum, numpy.prod, numpy.max, numpy.min, numpy.mean]):
        result = collective(ranks, "allReduce", exact.astype(dtype), 50, 50, code, op)
        assert_array_equal(result.astype("f8"), [function(exact, axis=0).astype(dtype).astype("f8")] * 4)


def test_all_to_all_by_sends_and_receives(ranks):
    data = numpy.arange(16).reshape(4, 4)
    sources = [on_device(device, row) for device, row in zip(DEVICES, data, strict=True)]
    targets = [zeros(device, 4) for device in DEVICES]
    with nccl_group():
        for (communicator, stream), source, target in zip(ranks, sources, targets, strict=True):
            for peer in range(4):
                communicator.recv(target[peer:].data.ptr, 1, INT64, peer, stream.ptr)
                communicator.send(source[peer:].data.ptr, 1, INT64, peer, stream.ptr)
    for _, stream in ranks:
        stream.synchronize()
    assert_array_equal([target.get() for target in targets], data.T)


def all_reduce_each(ranks, buffers, counts):
    for (communicator, stream), buffer, count in zip(ranks, buffers, counts, strict=False):
        communicator.allReduce(buffer.data.ptr, buffer.data.ptr, count, INT64, SUM, stream.ptr)


def test_bytes_go_round_a_ring_of_the_widest_links(nccl):
    ranks = [(communicator, new_stream(rank)) for rank, communicator in enumerate(nccl.NcclCommunicator.initAll(8))]
    buffers = [zeros(device, 800) for device in range(8)]
    vgpu.reset_counters()
    with nccl_group():
        all_reduce_each(ranks, buffers, [800] * 8)
    ring = [0, 3, 2, 1, 5, 6, 7, 4]
    assert vgpu.link_bytes() == {(f"gpu{ring[i - 1]}", f"gpu{ring[i]}"): 2 * 7 * 800 for i in range(8)}


def test_calls_can_be_captured(ranks):
    buffers = [on_device(device, numpy.ones(4, "i8")) for device in DEVICES]
    for _, stream in ranks:
        stream.begin_capture()
    with nccl_group():
        all_reduce_each(ranks, buffers, [4] * 4)
    graphs = [(stream.end_capture(), stream) for _, stream in ranks]
    for graph, stream in graphs * 2:
        graph.launch(stream)
    for _, stream in ranks:
        stream.synchronize()
    assert buffers[0].get().tolist() == [16] * 4


def test_buffers_are_checked_for_races(ranks):
    buffers, spare = [zeros(device, 4) for device in DEVICES], zeros(DEVICES[0], 4)
    with nccl_group():
        all_reduce_each(ranks, buffers, [4] * 4)
    copy(spare, buffers[0], new_stream(DEVICES[0]))
    # Some schedules give more than one report.
    problems = vgpu.take_problems()
    assert all(each.startswith("race") for each in problems)
    assert any("ncclAllReduce of rank 0" in each for each in problems)


def test_one_thread_needs_a_group(ranks):
    buffers = [zeros(device, 4) for device in DEVICES]
    all_reduce_each(ranks, buffers, [4] * 4)
    assert vgpu.take_problems() == ["deadlock: one thread calls ncclAllReduce for several ranks, and not in one group"]


def test_mismatched_calls(nccl, ranks):
    buffers = [zeros(device, 4) for device in DEVICES]
    ranks[0][0].check_async_error()
    with nccl_group():
        all_reduce_each(ranks, buffers, [4, 4, 3, 4])
    (problem,) = vgpu.take_problems()
    assert problem.startswith("mismatched calls: rank 2 calls ncclAllReduce(count 3")
    with pytest.raises(nccl.NcclError, match="INVALID_USAGE"):
        ranks[0][0].check_async_error()


def test_abort_ends_a_call_that_waits(ranks):
    (communicator, stream), buffer = ranks[0], zeros(DEVICES[0], 4)
    all_reduce_each(ranks, [buffer], [4])
    assert not stream.done
    communicator.abort()
    stream.synchronize()


def test_a_short_buffer_is_refused(nccl, ranks):
    with pytest.raises(nccl.NcclError, match="INVALID_ARGUMENT"):
        all_reduce_each(ranks, [zeros(DEVICES[0], 4)], [5])
    (problem,) = vgpu.take_problems()
    assert "overrun" in problem


def test_two_ranks_cannot_share_a_gpu(nccl):
    with pytest.raises(nccl.NcclError, match="INVALID_USAGE"):
        nccl.NcclCommunicator.initAll([0, 0])


def test_ranks_in_separate_processes(launch):
    assert launch("--machine bridged-pairs --shuffle", "nccl.in_processes").result == [[10.0] * 5] * 4


@pytest.mark.parametrize("variable", [None, "NCCL_P2P_DISABLE=1", "NCCL_P2P_LEVEL=LOC"])
def test_faults_reach_it_unless_peers_were_disabled_when_it_first_read_its_variables(launch, monkeypatch, variable):
    if variable:
        monkeypatch.setenv(*variable.split("="))
    broken = "--machine hgx-h100 --patience 0.05 --fault drop:0-1 --fault corrupt:0-2 --fault hang:0-3"
    assert (
        launch(broken, "nccl.fates").result
        == [["intact"] * 4 if variable else ["dropped", "corrupted", "hung", "intact"]] * 2
    )


def test_eight_bit_floats(launch):
    assert launch("--machine hgx-h100", "nccl.eight_bit_mismatches").result == 0


def test_nccl_can_be_absent(launch):
    assert launch("--machine dgx1-v100 --no-nccl", "nccl.is_available").result is False
