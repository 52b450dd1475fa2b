"""The one place that accepts arrays: NumPy, CuPy, the buffer protocol, DLPack and the CUDA array interface."""

import math
import sys
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from topocomm.core import _native
from topocomm.errors import ArgumentTypeError
from topocomm.runtime.arithmetic import TYPE_NAMES, DType, bfloat16

# From the DLPack specification. Pinned memory is host memory, and managed memory belongs to its GPU.
_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)
_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_DLPACK_BFLOAT16 = (4, 16, 1)


_native.ARRAY_TYPES[np.ndarray] = "numpy", None


class View(NamedTuple):
    """Where an array's elements are. `device` is a CUDA ordinal, or None for the host."""

    array: object
    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: int | None
    writable: bool
    # Adjacent and in row-major order.
    dense: bool
    # A CUDA stream that the array's producer says may still be writing it.
    producer_stream: int | None = None
    # The DLPack export that keeps the memory alive.
    capsule: object = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def describe(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def type_number(dtype: DType) -> int:
    """The number by which the C core's cache knows a type. From now on the core reads arrays of it."""
    return _native.ELEMENT_TYPES.setdefault(dtype, (TYPE_NAMES.index(dtype.name), dtype.itemsize))[0]


@cache
def _register_tensors(torch: Any) -> None:
    """Lets the C core read PyTorch's plain tensors and its streams."""

    def read(tensor: Any) -> tuple[int, object, object, int] | None:
        is_plain = tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_neg() or tensor.is_conj())
        if not is_plain or not (tensor.is_cuda or tensor.is_cpu) or not tensor.is_contiguous():
            return None
        # The core sees a freed storage by its null address, unless an offset hides that.
        is_freed = tensor.storage_offset() and not tensor.untyped_storage().nbytes()
        return None if is_freed else (tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.get_device())

    for number, name in enumerate(TYPE_NAMES):
        _native.ELEMENT_TYPES[getattr(torch, name)] = number, getattr(torch, name).itemsize
    # Where torch has this, the core reads most tensors without `read`.
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    for kind in (torch.Tensor, torch.nn.Parameter):
        _native.ARRAY_TYPES[kind] = read, getattr(torch._C, "_cuda_getCurrentRawStream", None), exchange
    _native.STREAM_TYPES[torch.cuda.Stream] = "cuda_stream", "device_index"


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def from_numpy(array: np.ndarray[Any, Any]) -> View:
    flags = array.flags
    address = _native.address_of(array)
    return View(array, address, array.dtype, array.shape, array.strides, None, flags.writeable, flags.c_contiguous)


def from_cupy(array: Any) -> View:
    data = array.data
    return View(
        array, data.ptr, array.dtype, array.shape, array.strides, data.device_id, True, array.flags.c_contiguous
    )


def is_tensor(array: object) -> bool:
    """Whether it is PyTorch's, without importing that."""
    return (torch := sys.modules.get("torch")) is not None and isinstance(array, torch.Tensor)


def dlpack_device(array: Any) -> int | None:
    kind, ordinal = array.__dlpack_device__()
    if kind not in _DLPACK_HOST + _DLPACK_CUDA:
        raise BufferError(f"it is on a DLPack device of type {int(kind)}, which is neither the host nor a CUDA GPU")
    return int(ordinal) if kind in _DLPACK_CUDA else None


def from_foreign(array: Any, stream: int | None = None) -> View:
    """Any array. A GPU array's producer is asked to order its work before `stream`. Raises what the producer does."""
    if isinstance(array, np.ndarray):
        return from_numpy(array)
    if isinstance(array, np.void):
        # One record. Its buffer format loses the places of its fields.
        return from_numpy(np.array(array))._replace(writable=False)
    try:
        # First, because it always says whether the array may be written.
        return from_numpy(np.asarray(memoryview(array)))
    except (TypeError, ValueError, BufferError):
        pass
    if hasattr(array, "__dlpack__"):
        return _from_dlpack(array, stream)
    if hasattr(array, "__cuda_array_interface__"):
        return _from_cuda_interface(array)
    raise ArgumentTypeError("it has neither the buffer protocol, DLPack nor __cuda_array_interface__")


def _from_dlpack(array: Any, stream: int | None) -> View:
    # PyTorch exports the memory of a lazily negated tensor without its sign.
    if hasattr(array, "is_neg") and array.is_neg():
        raise BufferError("its values are negated lazily; call resolve_neg() first")
    if is_tensor(array):
        _register_tensors(torch := sys.modules["torch"])
        if array.layout is torch.strided and array.numel() and not array.untyped_storage().nbytes():
            raise BufferError("it has no memory, as its storage has been resized to 0")
    device = dlpack_device(array)
    # DLPack calls the legacy stream 1, not 0.
    keywords = {} if device is None else {"stream": stream or 1}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **keywords)
    except TypeError:
        capsule = array.__dlpack__(**keywords)
    address, element, shape, strides, writable = _native.read_dlpack(capsule)
    code, bits, lanes = element
    if element != _DLPACK_BFLOAT16 and (code not in _DLPACK_KINDS or lanes != 1 or bits % 8):
        raise ArgumentTypeError(f"its elements are of DLPack type {code} with {bits} bits, which is not supported")
    dtype = bfloat16() if element == _DLPACK_BFLOAT16 else np.dtype(f"{_DLPACK_KINDS[code]}{bits // 8}")
    byte_strides = strides and tuple(stride * dtype.itemsize for stride in strides)
    view = _view(array, address, dtype, shape, byte_strides, device, _is_writable(array, writable))
    return view._replace(capsule=capsule)


def _is_writable(array: Any, by_dlpack: bool | None) -> bool:
    """One of its protocols must say so, and none deny it. A capsule without a version, as JAX's is, says nothing."""
    if is_tensor(array):
        return by_dlpack is not False
    answers = {by_dlpack}
    for name in ("__array_interface__", "__cuda_array_interface__"):
        # Libraries refuse an interface in many ways, for a type or a device that it does not cover.
        with suppress(Exception):
            answers.add(not getattr(array, name)["data"][1])
    return True in answers and False not in answers


def _from_cuda_interface(array: Any) -> View:
    from topocomm.runtime.cuda import api

    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ArgumentTypeError("it has a mask, which is not supported")
    address, read_only = interface["data"]
    # The interface has no name for bfloat16: it says only "two bytes".
    is_bfloat16 = str(getattr(array, "dtype", "")).endswith("bfloat16")
    dtype = bfloat16() if is_bfloat16 else np.dtype(interface["typestr"])
    shape, device = tuple(interface["shape"]), api.device_of(address)
    view = _view(array, address, dtype, shape, interface.get("strides"), device, not read_only)
    return view._replace(producer_stream=interface.get("stream"))


def _view(
    array: object,
    address: int,
    dtype: DType,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    device: int | None,
    writable: bool,
) -> View:
    packed = dense_strides(shape, dtype.itemsize)
    strides = tuple(strides) if strides else packed
    is_dense = all(length == 1 or ours == usual for length, ours, usual in zip(shape, strides, packed, strict=True))
    return View(array, address, dtype, shape, strides, device, writable, is_dense)
