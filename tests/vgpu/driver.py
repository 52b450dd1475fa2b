"""The calls of the driver that CuPy does not wrap."""

import ctypes
import struct

from .support import module

ADD, SET = 0, 1
EXTERNAL = 1
_DEPENDENT, _DOMAIN = 6, 10


class DriverError(Exception):
    pass


def call(name, *arguments):
    """Python's integers become 64-bit arguments, and lists become arrays of them."""

    def convert(item):
        if isinstance(item, list):
            return (ctypes.c_uint64 * len(item))(*item)
        return ctypes.c_uint64(item) if isinstance(item, int) else item

    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*map(convert, arguments)):
        raise DriverError(status)


def make(name, *arguments):
    """Call a function whose first argument takes the handle that it makes."""
    handle = ctypes.c_uint64()
    call(name, ctypes.byref(handle), *arguments)
    return handle.value


def stream_id(handle):
    found = ctypes.c_uint64()
    call("cuStreamGetId", handle, ctypes.byref(found))
    return found.value


def capture_info(stream):
    """The graph that is being captured, and the nodes that the stream's next one will depend on."""
    status, graph, count = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_size_t()
    nodes = ctypes.POINTER(ctypes.c_uint64)()
    call("cuStreamGetCaptureInfo_v2", stream.ptr, ctypes.byref(status), 0, *map(ctypes.byref, (graph, nodes, count)))
    return graph.value, nodes[: count.value]


def launch(name, stream, *arguments, blocks=1, is_remote=False, is_dependent=False):
    """Launch a kernel of the tests with cuLaunchKernelEx. Its arguments are arrays and 64-bit integers."""
    pairs = ((_DOMAIN, is_remote), (_DEPENDENT, is_dependent))
    attributes = ctypes.create_string_buffer(b"".join(struct.pack("i4xi60x", *pair) for pair in pairs))
    config = struct.pack("7IPPI", blocks, 1, 1, 32, 1, 1, 0, stream.ptr, ctypes.addressof(attributes), len(pairs))
    values = [ctypes.c_uint64(item if isinstance(item, int) else item.data.ptr) for item in arguments]
    call("cuLaunchKernelEx", config, module().get_function(name).kernel.ptr, list(map(ctypes.addressof, values)), 0)
