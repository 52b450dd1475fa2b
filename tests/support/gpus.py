"""Arrays and streams on GPUs, and looks inside a communicator."""

import numpy as np

from tools import vgpu
from topocomm.api.base import world_of
from topocomm.runtime import memory


def to_gpus(arrays, devices):
    return [memory.place(array, device) for array, device in zip(arrays, devices, strict=True)]


def to_host(arrays):
    return [memory.fetch(array) for array in arrays]


def streams_on(devices):
    import cupy

    streams = []
    for device in devices:
        with cupy.cuda.Device(device):
            streams.append(cupy.cuda.Stream(non_blocking=True))
    return streams


def hold_stream():
    """Keeps CuPy's current stream busy until the first element of the returned array is set."""
    import cupy

    flag = np.frombuffer(cupy.cuda.alloc_pinned_memory(4), np.int32, 1)
    flag[0] = 0
    source = 'extern "C" __global__ void hold(volatile int *is_free) { while (!*is_free); }'
    cupy.RawKernel(source, "hold")((1,), (1,), (np.uint64(flag.ctypes.data),))
    return flag


def selector_of(communicator):
    return world_of(communicator).machine_group.selector


def watch_uncached_calls(communicator):
    """A list that grows by one whenever the C core hands a call to Python."""
    group, seen = world_of(communicator).group, []
    in_python = group.call
    group.call = lambda *arguments: seen.append(arguments[0]) or in_python(*arguments)
    return seen


def nccl_calls():
    return sum(
        count for name, count in vgpu.calls().items() if name.startswith(("ncclAll", "ncclB", "ncclRe", "ncclSend"))
    )


ORDERING = {"cuEventRecordWithFlags", "cuStreamWaitEvent", "cuEventQuery", "cuThreadExchangeStreamCaptureMode"}


ORDERING |= {
    "cuStreamGetId",
    "cudaEventRecord",
    "cudaStreamWaitEvent",
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
    "cudaSetDevice",
    "cudaGetDevice",
}


ONE_QUEUE = {"env": {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, "flags": ["--fault", "jitter:3"]}
