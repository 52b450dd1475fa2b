"""Measure transfers with events, in microseconds."""

import cupy
from cupy.cuda import nccl, runtime

from .. import driver
from ..support import allow, copy, nccl_group, new_stream, pinned, run, zeros
from .processes import Team

WORDS = 1 << 17
CHUNKS = 16


def _elapsed(streams, issue):
    """From before the work until all these streams have finished it."""
    with cupy.cuda.Device(streams[0].device_id):
        start = streams[0].record()
    kept = issue()
    for stream in reversed(streams):
        with cupy.cuda.Device(stream.device_id):
            end = stream.record()
        streams[0].wait_event(end)
    end.synchronize()
    del kept
    return 1000 * cupy.cuda.get_elapsed_time(start, end)


def _copies(*pairs):
    buffers = [(zeros(target, WORDS), zeros(source, WORDS), new_stream(source)) for source, target in pairs]
    return _elapsed([stream for _, _, stream in buffers], lambda: [copy(*arguments) for arguments in buffers])


def _kernel(target):
    source, stream = zeros(0, WORDS), new_stream(0)
    return _elapsed([stream], lambda: run("forward", stream, target, source, WORDS // 2, 1, 0, 0, blocks=4))


def _nccl(words):
    communicators = nccl.NcclCommunicator.initAll([0, 2])
    buffers, streams = [zeros(0, words), zeros(2, words)], [new_stream(0), new_stream(2)]

    def issue():
        with nccl_group():
            for communicator, buffer, stream in zip(communicators, buffers, streams, strict=True):
                communicator.bcast(buffer.data.ptr, words, nccl.NCCL_INT64, 0, stream.ptr)

    return _elapsed(streams, issue)


def transfers():
    for peer in (1, 2, 3):
        allow(0, peer)
    host = pinned(WORDS)
    return {
        "one lane": _copies((0, 1)),
        "two lanes": _copies((0, 3)),
        "shared link": _copies((0, 1), (0, 1)),
        "separate links": _copies((0, 1), (0, 2)),
        "staged": _copies((0, 5)),
        "kernel to peer": _kernel(zeros(1, WORDS)),
        "kernel to host": _kernel(host.ctypes.data),
        "small nccl": _nccl(1),
        "large nccl": _nccl(WORDS),
    }


def _replay(event_node):
    """Three kernels that move nothing, with an event node after the first."""
    stream, event = new_stream(), cupy.cuda.Event(disable_timing=True)
    stream.begin_capture()
    run("forward", stream, 0, 0, 0, 0, 0, 0)
    if event_node == "on the stream":
        driver.call("cuEventRecordWithFlags", event.ptr, stream.ptr, driver.EXTERNAL)
    elif event_node == "beside it":
        graph, tails = driver.capture_info(stream)
        driver.make("cuGraphAddEventRecordNode", graph, tails, 1, event.ptr)
    for _ in range(2):
        run("forward", stream, 0, 0, 0, 0, 0, 0)
    graph = stream.end_capture()
    return _elapsed([stream], lambda: graph.launch(stream))


def event_nodes():
    return [_replay(place) for place in ("nowhere", "on the stream", "beside it")]


def pipeline():
    """GPU 0 sends chunks to GPU 1, which passes them on to GPU 3. Each has a process, and the first finishes early."""
    team = Team(2)

    def main():
        device = team.rank
        own, stream = zeros(device, WORDS + 2), new_stream(device)
        inbox = team.exchange(runtime.ipcGetMemHandle(own.data.ptr))[1][:64]
        if team.rank == 0:
            inbox = runtime.ipcOpenMemHandle(inbox)
            arguments = (inbox, own, WORDS // 2 // CHUNKS, CHUNKS, 0, inbox + 8 * WORDS)
        else:
            allow(1, 3)
            arguments = (zeros(3, WORDS), own, WORDS // 2 // CHUNKS, CHUNKS, own[WORDS:], 0)
        team.meet()
        start = stream.record()
        team.meet()
        if team.rank == 1:
            team.meet()
        run("forward", stream, *arguments)
        end = stream.record()
        end.synchronize()
        if team.rank == 0:
            team.meet()
        return 1000 * cupy.cuda.get_elapsed_time(start, end)

    return team.run(main)
