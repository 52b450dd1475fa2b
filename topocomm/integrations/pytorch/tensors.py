"""Tensors as flat memory for a communicator, through scratch if they are strided or several.

Not by `numpy()`, which forbids resizing the storage, as FSDP does, and not by DLPack, which is slow.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch

from topocomm.runtime.arithmetic import TYPE_NAMES, DType, named_type
from topocomm.runtime.arrays import Memory, type_number
from topocomm.runtime.flat import flat_on, opaque

Tensors = Sequence[Any]

BYTES = opaque(1)
_HOST = flat_on(None)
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


def memory(tensor: Any, dtype: DType) -> Memory:
    """Of a contiguous tensor."""
    return tuple.__new__(Memory, (tensor.data_ptr(), (tensor.nbytes // dtype.itemsize,), dtype, -1))


def scratch(tensors: Tensors) -> Any:
    """A contiguous tensor for all of these, one after another."""
    return torch.empty(sum(each.nbytes for each in tensors), dtype=torch.uint8, device="cpu")


def read(whole: Any, tensors: Tensors) -> None:
    for part, tensor in _parts(whole, tensors):
        _copy(part, tensor)


def write(tensors: Tensors, whole: Any) -> None:
    for part, tensor in _parts(whole, tensors):
        _copy(tensor, part)


def scale(whole: Any, like: Any, factor: Any) -> None:
    """Multiplies a contiguous tensor, whose values are of the type of `like`."""
    if whole.nbytes:
        # Through another tensor on the memory, which autograd and inference mode know nothing of.
        torch.frombuffer(_array(whole, 1).view("u1"), dtype=like.dtype).mul_(factor)


def _parts(whole: Any, tensors: Tensors) -> Iterator[tuple[Any, Any]]:
    """Each tensor that is not empty, after its bytes of `whole`."""
    start = 0
    for each in tensors:
        if each.nbytes:
            yield whole[start : start + each.nbytes], each
            start += each.nbytes


def _copy(target: Any, source: Any) -> None:
    """One of the two is bytes of scratch."""
    if is_plain(target) and is_plain(source):
        size = max(target.element_size(), source.element_size())
        _HOST.copy(_array(target, size), _array(source, size))
        return
    tensor = source if is_plain(target) else target
    target, source = (
        each if each is tensor else each.view(tensor.dtype).view(tensor.shape) for each in (target, source)
    )
    with torch.inference_mode():
        target.copy_(source)


def _array(tensor: Any, itemsize: int) -> Any:
    if tensor.is_contiguous():
        return _HOST.at(tensor.data_ptr(), tensor.nbytes // itemsize, opaque(itemsize), tensor)
    strides = tuple(itemsize * step for step in tensor.stride())
    return _HOST.at(tensor.data_ptr(), tuple(tensor.shape), opaque(itemsize), tensor, strides)
