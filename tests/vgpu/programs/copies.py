"""Move data between GPUs that may be broken."""

import numpy
from cupy.cuda import runtime

from tools import vgpu

from ..support import allow, copy, load, new_stream, on_device, run

SENT = numpy.arange(1, 9)


def fates(pairs, ways):
    """What becomes of each way of moving data between each pair. The process exits with hung work still queued."""
    for device in {device for pair in pairs for device in pair}:
        load(device, "forward")
    return {way: [_fate(way, source, target) for source, target in pairs] for way in ways}


def _fate(way, source, target):
    outgoing, incoming = on_device(source, SENT), on_device(target, 0 * SENT)
    stream = new_stream(target if way == "loads" else source)
    if way != "staged copy":
        allow(source, target)
        allow(target, source)
    if way in ("loads", "stores"):
        run("forward", stream, incoming, outgoing, 4, 1, 0, 0)
    else:
        copy(incoming, outgoing, stream)
    return fate_of(incoming, stream)


def fate_of(incoming, stream):
    vgpu.calls()  # Returns once the devices have done all they can.
    if not stream.done:
        return "hung"
    received = incoming.get()
    return "intact" if (received == SENT).all() else "corrupted" if received.any() else "dropped"


def share():
    """The first step of sharing memory that fails, and its error."""
    step = "export"
    try:
        handle, step = runtime.ipcGetMemHandle(runtime.malloc(8)), "open"
        runtime.ipcOpenMemHandle(handle)
    except runtime.CUDARuntimeError as error:
        return step, str(error).partition(":")[0]
