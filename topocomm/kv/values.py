"""The caller's arrays as NumPy or CuPy ones, and copies between the host and GPUs that keep the streams in order."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from topocomm.errors import ArgumentError, ArgumentTypeError, MismatchError
from topocomm.kv.keys import Array, Spec
from topocomm.runtime import arrays
from topocomm.runtime.arithmetic import DType, scalar_of
from topocomm.runtime.cuda import api
from topocomm.runtime.flat import flat_on, opaque

_flat = cache(flat_on)
_NOTHING = nullcontext()


def device_of(array: Any) -> int | None:
    return None if isinstance(array, np.ndarray) else int(array.device.id)


def library_on(device: int | None) -> Any:
    return np if device is None else api.cupy()


def on(device: int | None) -> AbstractContextManager[Any]:
    return _NOTHING if device is None else api.cupy().cuda.Device(device)


def zeros(shape: Any, dtype: DType, device: int | None) -> Any:
    with on(device):
        return library_on(device).zeros(shape, dtype)


def empty(shape: Any, dtype: DType, device: int | None) -> Any:
    with on(device):
        return library_on(device).empty(shape, dtype)


def flat(array: Any) -> Any:
    """The array in one dimension: on the same memory, unless it is strided."""
    with on(device_of(array)):
        return array.reshape(-1) if array.flags.c_contiguous else array.copy().reshape(-1)


def placed(array: Any, device: int | None) -> Any:
    """The array, flat and on that device. It may be the same memory."""
    return flat(array) if device_of(array) == device else copied(array, device)


def copied(array: Any, device: int | None) -> Any:
    copy(made := empty(array.size, array.dtype, device), array)
    return made


def copy(target: Any, source: Any) -> None:
    """Copies between arrays of one size and type. Each GPU's current stream takes part."""
    to, origin = device_of(target), device_of(source)
    if not target.size:
        return
    if to == origin or not target.flags.c_contiguous:
        with on(to):
            library_on(to).copyto(target, placed(source, to).reshape(target.shape))
        return
    target, source = (each.view(opaque(1)) for each in (flat(target), flat(source)))
    with on(origin if to is None else to):
        if to is None:
            source.get(out=target)
        else:
            # From another GPU by way of the host, as only communicators know which links have passed their test.
            target.set(placed(source, None))
            # It may be pinned memory, which is read later.
            api.cupy().cuda.get_current_stream().synchronize()


def order_after(device: int, stream: int, leading_device: int, leading: int) -> None:
    cuda = api.cupy().cuda
    if (device, stream) != (leading_device, leading):
        with cuda.Device(leading_device):
            cuda.runtime.eventRecord((event := cuda.Event(disable_timing=True)).ptr, leading)
        with cuda.Device(device):
            cuda.runtime.streamWaitEvent(stream, event.ptr)


def _current(device: int) -> int:
    return int(api.cupy().cuda.get_current_stream(device).ptr)


class Like(NamedTuple):
    """The library and device in which a result is made, if the caller gives no `out`."""

    is_tensor: bool = False
    device: int | None = None

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        if not self.is_tensor:
            return empty(shape, dtype, self.device)
        torch, device = sys.modules["torch"], "cpu" if self.device is None else self.device
        return torch.empty(shape, dtype=getattr(torch, dtype.name), device=device)


class ArrayReader:
    """Reads the arrays of one call. Work is on CuPy's current streams, for which PyTorch's wait at the end."""

    def __init__(self) -> None:
        self._kept: list[object] = []
        self._tensor_devices: set[int] = set()
        # By their ids, as CuPy's arrays have no flag for it.
        self._read_only: dict[int, object] = {}

    def __enter__(self) -> "ArrayReader":
        return self

    def __exit__(self, *_: object) -> None:
        for device in self._tensor_devices:
            order_after(device, sys.modules["torch"].cuda.current_stream(device).cuda_stream, device, _current(device))

    def take(self, given: Any, subject: str) -> Any:
        if isinstance(given, np.ndarray):
            array = np.asarray(given)
        elif isinstance(given, np.generic):
            # A scalar cannot be an output.
            (array := np.array(given)).flags.writeable = False
        elif type(given).__module__ == "cupy":
            array = given
        else:
            try:
                array = self._foreign(given.detach() if arrays.is_tensor(given) else given)
            except (TypeError, ValueError, BufferError, RuntimeError) as error:
                raise ArgumentTypeError(f"{subject}, a {type(given).__name__}, cannot be used: {error}.") from None
        if not scalar_of(array.dtype):
            raise ArgumentTypeError(f"{subject} holds {array.dtype}, which is not supported.")
        return array

    def matching(self, given: Sequence[Any], spec: Spec, shape: tuple[int, ...], role: str) -> list[Any]:
        taken = [each if type(each) is np.ndarray else self.take(each, f"The {role} of {spec.key!r}") for each in given]
        for array in taken:
            if array.shape != shape or array.dtype != spec.dtype:
                raise MismatchError(
                    f"The {role} of {spec.key!r} is {array.dtype}{list(array.shape)}, but must be "
                    f"{spec.dtype}{list(shape)}. Nothing was changed."
                )
        if role == "output":
            self.check_writable(taken, spec)
        return taken

    def check_writable(self, taken: Sequence[Any], spec: Spec) -> None:
        if not all(
            each.flags.writeable if type(each) is np.ndarray else id(each) not in self._read_only for each in taken
        ):
            raise ArgumentError(f"The output of {spec.key!r} is read-only, or a scalar. Nothing was changed.")

    def ids(self, given: Any) -> Array:
        """Row ids on the host, by their 64 bits, so that -1 is 2**64 - 1."""
        if isinstance(given, list | tuple | range | int):
            listed = np.array(given, object)
            if not all(isinstance(each, int | np.integer) and not isinstance(each, bool) for each in listed.flat):
                raise ArgumentTypeError(
                    "row_ids holds something else than integers. Floats would lose the low bits of ids."
                )
            if not all(-(2**63) <= each < 2**64 for each in listed.flat):
                raise ArgumentError("row_ids holds a number that does not fit 64 bits.")
            return np.array([int(each) % 2**64 for each in listed.flat], np.uint64).reshape(listed.shape)
        array = self.take(given, "row_ids")
        if array.dtype.kind not in "iu":
            raise ArgumentTypeError(
                f"row_ids holds {array.dtype}. Pass integers: floats would lose the low bits of ids."
            )
        ids: Array = placed(array, None).astype(np.uint64).reshape(array.shape)
        return ids

    def like(self, given: Any) -> Like:
        is_array = not isinstance(given, list | tuple | range | int)
        return Like(arrays.is_tensor(given), device_of(self.take(given, "The array")) if is_array else None)

    def _foreign(self, given: Any) -> Any:
        device = arrays.dlpack_device(given) if hasattr(given, "__dlpack_device__") else None
        with on(device):
            view = arrays.from_foreign(given, None if device is None else _current(device))
        self._kept.append(view)
        if view.device is not None and view.producer_stream:
            order_after(view.device, _current(view.device), view.device, view.producer_stream)
        if view.device is not None and arrays.is_tensor(given):
            self._tensor_devices.add(view.device)
        array = _flat(view.device).of(view, view.dtype)
        if view.device is None:
            array.flags.writeable = view.writable
        elif not view.writable:
            self._read_only[id(array)] = array
        return array
