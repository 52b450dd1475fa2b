"""Tensors as flat memory for a communicator, through scratch if they are strided or several.

Not by `numpy()`, which forbids resizing the storage, as FSDP does, and not by DLPack, which is slow.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch

from topocomm.runtime.arithmetic import TYPE_NAMES, DType, named_type
from topocomm.runtime.arrays import Memory, type_number
from topocomm.runtime.flat import flat_on, opaque

Tensors = Sequence[Any]

BYTES = opaque(1)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


@cache
def type_of(dtype: Any) -> DType | None:
    """NumPy's type for one of torch's, or None for a type that topocomm can only copy."""
    if (name := str(dtype).removeprefix("torch.")) not in TYPE_NAMES:
        return None
    type_number(found := named_type(name))
    return found


def is_plain(tensor: Any) -> bool:
    """Whether its values are what its memory holds. The dispatcher makes sure of that, except in a list of lists."""
    is_subclass = (
        type(tensor) not in _PLAIN_TYPES and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )
    return not (is_subclass or tensor.is_neg() or tensor.is_conj())


def is_one_array(tensors: Tensors) -> bool:
    return len(tensors) == 1 and tensors[0].is_contiguous()


class StagingBuffers:
    """Copies between the tensors of one device and their scratch. `stream` is a handle, or None on the host."""

    def __init__(self, device: Any) -> None:
        self._device, self._index = device, device.index if device.type == "cuda" else -1
        self._flat = flat_on(None if self._index < 0 else self._index)

    def memory(self, tensor: Any, dtype: DType) -> Memory:
        """Of a contiguous tensor."""
        return tuple.__new__(Memory, (tensor.data_ptr(), (tensor.nbytes // dtype.itemsize,), dtype, self._index))

    def scratch(self, tensors: Tensors) -> Any:
        """A contiguous tensor for all of these, one after another."""
        return torch.empty(sum(each.nbytes for each in tensors), dtype=torch.uint8, device=self._device)

    def read(self, whole: Any, tensors: Tensors, stream: int | None) -> None:
        for part, tensor in self._parts(whole, tensors):
            self._copy(part, tensor, stream)

    def write(self, tensors: Tensors, whole: Any, stream: int | None) -> None:
        for part, tensor in self._parts(whole, tensors):
            self._copy(tensor, part, stream)

    def scale(self, whole: Any, like: Any, factor: Any, stream: int | None) -> None:
        """Multiplies a contiguous tensor, whose values are of the type of `like`."""
        if not whole.nbytes:
            return
        flat, dtype = self._flat, type_of(like.dtype) or BYTES
        array = flat.at(whole.data_ptr(), whole.nbytes // dtype.itemsize, dtype, whole)
        if stream is None:
            # Through another tensor on the memory, which autograd and inference mode know nothing of.
            torch.frombuffer(array.view("u1"), dtype=like.dtype).mul_(factor)
            return
        with flat.on(stream):
            wide = flat.xp.float64 if like.dtype is torch.float64 else flat.xp.float32
            if isinstance(factor, torch.Tensor):
                factor = flat.at(factor.data_ptr(), 1, type_of(factor.dtype) or BYTES, factor).astype(wide)
            flat.xp.multiply(
                array, factor if hasattr(factor, "shape") else wide(factor), out=array, dtype=wide, casting="unsafe"
            )

    def _parts(self, whole: Any, tensors: Tensors) -> Iterator[tuple[Any, Any]]:
        """Each tensor that is not empty, after its bytes of `whole`."""
        start = 0
        for each in tensors:
            if each.nbytes:
                yield whole[start : start + each.nbytes], each
                start += each.nbytes

    def _copy(self, target: Any, source: Any, stream: int | None) -> None:
        """One of the two is bytes of scratch."""
        if is_plain(target) and is_plain(source):
            size = max(target.element_size(), source.element_size())
            with self._flat.on(stream or 0):
                self._flat.copy(self._array(target, size), self._array(source, size))
            return
        tensor = source if is_plain(target) else target
        target, source = (
            each if each is tensor else each.view(tensor.dtype).view(tensor.shape) for each in (target, source)
        )
        on_stream = (
            nullcontext() if stream is None else torch.cuda.stream(torch.cuda.ExternalStream(stream, self._device))
        )
        with torch.inference_mode(), on_stream:
            target.copy_(source)

    def _array(self, tensor: Any, itemsize: int) -> Any:
        if tensor.is_contiguous():
            return self._flat.at(tensor.data_ptr(), tensor.nbytes // itemsize, opaque(itemsize), tensor)
        strides = tuple(itemsize * step for step in tensor.stride())
        return self._flat.at(tensor.data_ptr(), tuple(tensor.shape), opaque(itemsize), tensor, strides)
