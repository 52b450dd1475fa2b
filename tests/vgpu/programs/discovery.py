"""Ask NVML and the driver about the machine, without CuPy."""

import ctypes
import uuid

import pynvml


def _answer(function, *arguments):
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        return type(error).__name__.removeprefix("NVMLError_")


def _describe(handle, handles):
    active = [link for link in range(18) if _answer(pynvml.nvmlDeviceGetNvLinkState, handle, link) == 1]
    return {
        "name": _answer(pynvml.nvmlDeviceGetName, handle),
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "bus_id": pynvml.nvmlDeviceGetPciInfo(handle).busId,
        "width": pynvml.nvmlDeviceGetCurrPcieLinkWidth(handle),
        "remotes": [pynvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link).busId for link in active],
        "remote_types": [pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link) for link in active],
        "readable": [pynvml.nvmlDeviceGetP2PStatus(handle, peer, 0) == 0 for peer in handles],
    }


def nvml():
    pynvml.nvmlInit()
    handles = [_answer(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(pynvml.nvmlDeviceGetCount())]
    usable = [handle for handle in handles if not isinstance(handle, str)]
    return [handle if isinstance(handle, str) else _describe(handle, usable) for handle in handles]


def cuda_order():
    """The NVML index of each CUDA device, by bus id and by UUID, or else cuInit's error."""
    driver, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    if error := driver.cuInit(0):
        return error
    gpus, order = nvml(), []
    assert driver.cuDeviceGetCount(ctypes.byref(count)) == 0
    for ordinal in range(count.value):
        bus_id, identity = ctypes.create_string_buffer(13), ctypes.create_string_buffer(16)
        assert driver.cuDeviceGet(ctypes.byref(device), ordinal) == 0
        assert driver.cuDeviceGetPCIBusId(bus_id, len(bus_id), device) == 0
        assert driver.cuDeviceGetUuid_v2(identity, device) == 0
        (index,) = (index for index, gpu in enumerate(gpus) if gpu["bus_id"].endswith(bus_id.value.decode()))
        assert gpus[index]["uuid"] == f"GPU-{uuid.UUID(bytes=identity.raw)}"
        order.append(index)
    assert driver.cuDeviceGet(ctypes.byref(device), count.value) == 101  # CUDA_ERROR_INVALID_DEVICE
    return order


def enable_all_peers():
    """The runtime's answers as GPU 0 enables access to each other GPU."""
    runtime, count = ctypes.CDLL("libcudart.so.13"), ctypes.c_int()
    runtime.cudaGetDeviceCount(ctypes.byref(count))
    return [runtime.cudaDeviceEnablePeerAccess(peer, 0) for peer in range(1, count.value)]


def misuse(status):
    """Destroy a stream that never existed, ignore the error, and exit."""
    ctypes.CDLL("libcudart.so.13").cudaStreamDestroy(ctypes.c_void_p(64))
    raise SystemExit(status)
