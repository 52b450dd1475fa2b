"""NCCL on other machines than the tests' own, and in several processes."""

import os

import ml_dtypes
import numpy
from cupy.cuda import nccl

from ..support import nccl_group, new_stream, on_device
from .copies import SENT, fate_of
from .processes import Team


def is_available():
    return nccl.available


def in_processes():
    team = Team(4)

    def main():
        identity = team.exchange(nccl.get_unique_id())[0]
        communicator, stream = nccl.NcclCommunicator(team.size, identity, team.rank), new_stream(team.rank)
        data = on_device(team.rank, numpy.full(5, team.rank + 1.0))
        communicator.allReduce(data.data.ptr, data.data.ptr, 5, nccl.NCCL_FLOAT64, nccl.NCCL_SUM, stream.ptr)
        stream.synchronize()
        return data.get().tolist()

    return team.run(main)


def _on_two_gpus(peer, rows, call):
    """Start a call on GPU 0 and a peer. Returns the communicators, and the peer's buffer and stream."""
    communicators = nccl.NcclCommunicator.initAll([0, peer])
    buffers, streams = [on_device(0, rows[0]), on_device(peer, rows[1])], [new_stream(0), new_stream(peer)]
    with nccl_group():
        for communicator, buffer, stream in zip(communicators, buffers, streams, strict=True):
            call(communicator, buffer.data.ptr, stream.ptr)
    return communicators, buffers, streams[1]


def _fate(peer):
    def broadcast(communicator, buffer, stream):
        communicator.bcast(buffer, SENT.size, nccl.NCCL_INT64, 0, stream)

    communicators, buffers, stream = _on_two_gpus(peer, [SENT, 0 * SENT], broadcast)
    fate = fate_of(buffers[1], stream)
    for communicator in communicators:
        communicator.abort()
    return fate


def fates():
    """What becomes of a broadcast to each of four GPUs, before and after the variable has changed."""
    direct = [_fate(peer) for peer in range(1, 5)]
    os.environ["NCCL_P2P_LEVEL"] = "SYS" if "NCCL_P2P_LEVEL" in os.environ else "LOC"
    return [direct, [_fate(peer) for peer in range(1, 5)]]


def eight_bit_mismatches():
    """Add all pairs of finite values, and count the sums that differ from the saturated, rounded ones."""
    wrong = 0
    for code, dtype in ((10, ml_dtypes.float8_e4m3fn), (11, ml_dtypes.float8_e5m2)):
        codes = numpy.arange(256, dtype="u1")
        codes = codes[numpy.isfinite(codes.view(dtype))]
        rows = numpy.array(numpy.meshgrid(codes, codes)).reshape(2, -1)

        def add(communicator, buffer, stream, code=code, count=rows.shape[1]):
            communicator.allReduce(buffer, buffer, count, code, nccl.NCCL_SUM, stream)

        _, buffers, stream = _on_two_gpus(1, rows, add)
        stream.synchronize()
        largest = float(ml_dtypes.finfo(dtype).max)
        expected = rows.view(dtype).astype("f8").sum(0).clip(-largest, largest).astype(dtype)
        wrong += int((buffers[1].get().view(dtype) != expected).sum())
    return wrong
