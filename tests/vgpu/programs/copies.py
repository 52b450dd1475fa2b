"""Copies between GPUs."""

import cupy
import numpy

from ..support import allow, copy, on_device


def fates(pairs, direct):
    """What becomes of a copy between each pair. The process then exits with any hung copy still queued."""
    from tools import vgpu

    sent, found = numpy.arange(1, 9, dtype=numpy.uint8), []
    buffers = [(on_device(source, sent), on_device(target, 0 * sent)) for source, target in pairs]
    for (source, target), (outgoing, incoming) in zip(pairs, buffers, strict=True):
        if direct:
            allow(source, target)
        with cupy.cuda.Device(source):
            stream = cupy.cuda.Stream(non_blocking=True)
        copy(incoming, outgoing, stream)
        vgpu.calls()  # Returns once the devices have done all they can.
        found.append(fate(sent, incoming.get()) if stream.done else "hung")
    return found


def fate(sent, received):
    return "intact" if (received == sent).all() else "corrupted" if received.any() else "dropped"
