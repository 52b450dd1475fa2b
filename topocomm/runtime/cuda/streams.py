"""Finds the caller's stream for each rank."""

import sys
from collections.abc import Sequence
from typing import Any

from topocomm.errors import ArgumentError, ArgumentTypeError
from topocomm.runtime.cuda import api
from topocomm.text import counted


def resolve(arrays: Sequence[Any], chosen: object, devices: Sequence[int]) -> list[int]:
    """`chosen` is None for the current streams, one stream for each rank, or one for ranks that share a device."""
    if chosen is None:
        return [_current(array, device) for array, device in zip(arrays, devices, strict=True)]
    if not isinstance(chosen, list | tuple):
        if len(set(devices)) > 1:
            raise ArgumentError("A stream belongs to one GPU. Pass stream= a list, with one for each rank.")
        chosen = [chosen] * len(devices)
    if len(chosen) != len(devices):
        raise ArgumentError(f"stream= has {counted(len(chosen), 'stream')} for {counted(len(devices), 'rank')}.")
    return [
        _current(array, device) if stream is None else _handle(stream, rank, device)
        for rank, (array, stream, device) in enumerate(zip(arrays, chosen, devices, strict=True))
    ]


def _current(array: object, device: int) -> int:
    """PyTorch and CuPy each have their own idea of the current stream."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor) and array.is_cuda:
        return int(torch.cuda.current_stream(device).cuda_stream)
    return int(api.cupy().cuda.get_current_stream(device).ptr)


def _handle(stream: Any, rank: int, device: int) -> int:
    owner = getattr(stream, "device_id", getattr(stream, "device_index", -1))
    if owner not in (-1, device):
        raise ArgumentError(f"Rank {rank} is on cuda:{device}, but its stream belongs to cuda:{owner}.")
    if isinstance(stream, int) and not isinstance(stream, bool):
        return stream
    for attribute in ("ptr", "cuda_stream"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise ArgumentTypeError(f"Rank {rank}'s stream is {stream!r}. Pass a CuPy or PyTorch stream, or its handle.")
