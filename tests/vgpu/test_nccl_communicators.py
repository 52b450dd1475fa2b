"""The parts of the stand-in NCCL that CuPy does not bind: splits, communicators that do not block, and more."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy
import pytest

from tools import vgpu
from tools.vgpu import build

from .support import new_stream, on_device, wait_until

INVALID_ARGUMENT, IN_PROGRESS, INT64, SUM, NO_COLOR = 4, 7, 4, 0, -1
ON_DEVICE, ON_HOST = 0, 1


class Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    """The start of ncclConfig_t, which says how long it is."""

    _fields_ = (("size", c_size_t), ("magic", ctypes.c_uint), ("version", c_int), ("blocking", c_int))


@pytest.fixture
def nccl(cupy):
    return ctypes.CDLL(build.NCCL)


def answer(function, comm):
    found = c_int()
    assert function(comm, byref(found)) == 0
    return found.value


def settle(nccl, comms):
    wait_until(lambda: all(answer(nccl.ncclCommGetAsyncError, each) != IN_PROGRESS for each in comms))
    assert [answer(nccl.ncclCommGetAsyncError, each) for each in comms] == [0] * len(comms)


def without_blocking(nccl, size, ranks):
    """One thread makes several ranks with no group, which only such communicators allow."""
    import cupy

    nccl.ncclGetUniqueId(byref(identity := Id()))
    comms, config = [c_void_p() for _ in ranks], Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21400, 0)
    for rank, comm in zip(ranks, comms, strict=True):
        with cupy.cuda.Device(rank):
            assert nccl.ncclCommInitRankConfig(byref(comm), size, identity, rank, byref(config)) == IN_PROGRESS
    return comms


def blocking(nccl, size):
    comms = (c_void_p * size)()
    assert nccl.ncclCommInitAll(comms, size, None) == 0
    return list(map(c_void_p, comms))


def sums(nccl, comms, ops=None, ends_with=0):
    """Of [1, 2] times ten to the power of each rank's GPU."""
    devices = [answer(nccl.ncclCommCuDevice, each) for each in comms]
    arrays = [on_device(each, numpy.array([1, 2]) * 10**each) for each in devices]
    streams = list(map(new_stream, devices))
    nccl.ncclGroupStart()
    for comm, array, stream, op in zip(comms, arrays, streams, ops or [SUM] * len(comms), strict=True):
        address = c_void_p(array.data.ptr)
        assert nccl.ncclAllReduce(address, address, c_size_t(2), INT64, op, comm, c_void_p(stream.ptr)) == 0
    assert nccl.ncclGroupEnd() == ends_with
    settle(nccl, comms)
    return [array.get(stream).tolist() for array, stream in zip(arrays, streams, strict=True)]


def test_only_its_own_library_has_nccls_symbols(nccl):
    assert hasattr(nccl, "ncclCommShrink")
    assert not any(hasattr(ctypes.CDLL(build.CORE), each) for each in ("ncclAllReduce", "ncclCommShrink"))


def test_a_split_orders_ranks_by_key_and_then_as_in_the_parent_again_and_again(nccl):
    parents = blocking(nccl, 5)
    for _ in range(3):
        children = [c_void_p(1) for _ in parents]
        nccl.ncclGroupStart()
        for parent, child, color, key in zip(parents, children, [7, 2, 7, NO_COLOR, 7], [5, 0, -1, 0, 5], strict=True):
            assert nccl.ncclCommSplit(parent, color, key, byref(child), None) == 0
        assert nccl.ncclGroupEnd() == 0
        assert children.pop(3).value is None
        assert [answer(nccl.ncclCommUserRank, each) for each in children] == [1, 0, 0, 2]
        assert sums(nccl, children) == [[10101, 20202], [10, 20], [10101, 20202], [10101, 20202]]
        assert [nccl.ncclCommDestroy(each) for each in children] == [0] * 4


def test_communicators_that_do_not_block_start_split_add_and_end_in_the_background(nccl):
    settle(nccl, parents := without_blocking(nccl, 2, [0, 1]))
    children = [c_void_p(1), c_void_p(1)]
    assert nccl.ncclCommSplit(parents[0], 0, 1, byref(children[0]), None) == 0
    assert (children[0].value, answer(nccl.ncclCommGetAsyncError, parents[0])) == (None, IN_PROGRESS)
    assert nccl.ncclCommSplit(parents[1], 0, 0, byref(children[1]), None) == 0
    settle(nccl, parents)
    assert sums(nccl, children, ends_with=IN_PROGRESS) == [[11, 22]] * 2
    assert [nccl.ncclCommFinalize(each) for each in children] == [IN_PROGRESS] * 2
    settle(nccl, children)
    assert [nccl.ncclCommDestroy(each) for each in children + parents] == [0] * 4


def test_one_that_waits_for_a_rank_refuses_calls_and_can_be_aborted(nccl):
    (comm,) = without_blocking(nccl, 2, [0])
    assert nccl.ncclAllReduce(None, None, c_size_t(0), INT64, SUM, comm, None) == INVALID_ARGUMENT
    assert vgpu.take_problems() == ["ncclAllReduce: the communicator is not ready"]
    assert nccl.ncclCommAbort(comm) == 0


def test_a_group_cannot_mix_the_two_kinds(nccl):
    settle(nccl, comms := blocking(nccl, 1) + without_blocking(nccl, 1, [0]))
    nccl.ncclGroupStart()
    codes = [nccl.ncclAllReduce(None, None, c_size_t(0), INT64, SUM, each, None) for each in comms]
    assert [*codes, nccl.ncclGroupEnd()] == [0, INVALID_ARGUMENT, INVALID_ARGUMENT]
    (problem,) = vgpu.take_problems()
    assert "communicators that block, and others that do not" in problem


def test_a_premultiplied_sum_reads_a_hosts_scalar_at_once_and_a_gpus_when_it_runs(nccl):
    comms, ops = blocking(nccl, 2), [c_int(), c_int()]
    on_host, on_gpu = ctypes.c_int64(3), on_device(1, numpy.array([0]))
    assert nccl.ncclRedOpCreatePreMulSum(byref(ops[0]), byref(on_host), INT64, ON_HOST, comms[0]) == 0
    assert nccl.ncclRedOpCreatePreMulSum(byref(ops[1]), c_void_p(on_gpu.data.ptr), INT64, ON_DEVICE, comms[1]) == 0
    on_host.value = 0
    with on_gpu.device:
        on_gpu.set(numpy.array([4]))
        on_gpu.device.synchronize()
    assert sums(nccl, comms, ops) == [[43, 86]] * 2
    assert [nccl.ncclRedOpDestroy(ops[0], comms[0]) for _ in range(2)] == [0, INVALID_ARGUMENT]
    assert len(vgpu.take_problems()) == 1


def test_its_own_memory_is_registered_only_within_its_bounds(nccl):
    (comm,), memory, handle, before = blocking(nccl, 1), c_void_p(), c_void_p(), vgpu.allocated_bytes(0)
    assert nccl.ncclMemAlloc(byref(memory), c_size_t(4096)) == 0
    codes = [nccl.ncclCommRegister(comm, memory, c_size_t(each), byref(handle)) for each in (4097, 4096)]
    assert [*codes, nccl.ncclCommDeregister(comm, handle), nccl.ncclMemFree(memory)] == [INVALID_ARGUMENT, 0, 0, 0]
    (problem,) = vgpu.take_problems()
    assert "overrun" in problem
    assert vgpu.allocated_bytes(0) <= before
