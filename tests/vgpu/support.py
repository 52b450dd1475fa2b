"""Helpers for tests and programs. CuPy is imported late, because virtual GPUs must be activated first."""

import functools
from pathlib import Path

import numpy

ALREADY_ENABLED = 704


def on_device(device, values):
    import cupy

    with cupy.cuda.Device(device):
        array = cupy.asarray(values)
        cupy.cuda.runtime.deviceSynchronize()
    return array


def new_stream(device=0):
    import cupy

    with cupy.cuda.Device(device):
        return cupy.cuda.Stream(non_blocking=True)


def copy(target, source, stream):
    from cupy.cuda import runtime

    runtime.memcpyAsync(target.data.ptr, source.data.ptr, source.nbytes, runtime.memcpyDefault, stream.ptr)


def allow(device, peer):
    import cupy

    with cupy.cuda.Device(device):
        try:
            cupy.cuda.runtime.deviceEnablePeerAccess(peer)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status != ALREADY_ENABLED:
                raise


@functools.cache
def module():
    """All the tests' kernels are in one module, because each module takes a while to compile."""
    import cupy

    return cupy.RawModule(code=Path(__file__).with_name("kernels.cu").read_text())


def run(name, stream, *arguments, blocks=1, threads=32):
    """Launch a kernel on the stream's device. Python's integers become 64-bit arguments."""
    import cupy

    arguments = tuple(numpy.int64(item) if isinstance(item, int) else item for item in arguments)
    with cupy.cuda.Device(stream.device_id):
        module().get_function(name)((blocks,), (threads,), arguments, stream=stream)
