"""Lets a call on CuPy arrays that is just like an earlier one go straight to the launches.

A small collective takes a GPU less time than Python needs to check it the long way, so this is written for speed. It
only ever declines: the long way explains what is wrong.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from topocomm.runtime.arrays import View
from topocomm.runtime.cuda import api
from topocomm.runtime.cuda.fused import FusedEngine, Prepared
from topocomm.runtime.cuda.launcher import Launch, Launcher

_KEPT = 512


class _Part(NamedTuple):
    """One rank's arrays. A size of 0 means that the call does not touch the array."""

    launcher: Launcher
    launch: Launch
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    input_bytes: int
    output_bytes: int


class _Call(NamedTuple):
    parts: list[_Part]
    prepared: Prepared
    may_be_one: bool
    agree: Callable[[], None] | None


class Repeats:
    def __init__(self, engine: FusedEngine, leave: Callable[[], None]) -> None:
        """`leave` tells the other ranks that this one has failed to launch."""
        cupy = api.cupy()
        self._engine, self._leave, self._calls = engine, leave, dict[object, _Call]()
        self._array, self._current_stream, self._runtime = cupy.ndarray, cupy.cuda.get_current_stream, cupy.cuda.runtime
        self._abort_word = engine.abort_word

    def clear(self) -> None:
        self._calls.clear()

    def remember(
        self,
        name: tuple[object, ...],
        arrays: Sequence[Any],
        outputs: Sequence[Any],
        views: Sequence[View | None],
        prepared: Prepared,
        may_be_one: bool,
        agree: Callable[[], None] | None = None,
    ) -> None:
        """`name` holds the call's other arguments. In place, `outputs` is `arrays`."""
        launchers, every = self._engine.launchers, (*arrays, *outputs)
        if len(launchers) < len(arrays) or any(type(e) is not self._array or e.dtype != every[0].dtype for e in every):
            return
        sizes = [0 if view is None else view.size * view.dtype.itemsize for view in views]
        parts = [
            _Part(launcher, launch, arrays[rank].shape, outputs[rank].shape, sizes[rank], sizes[len(arrays) + rank])
            for rank, (launcher, launch) in enumerate(zip(launchers, prepared.launches, strict=True))
        ]
        if len(self._calls) == _KEPT:
            del self._calls[next(iter(self._calls))]
        self._calls[name, arrays[0].dtype, arrays[0].shape, arrays is outputs] = _Call(
            parts, prepared, may_be_one, agree
        )

    def repeat(self, name: tuple[object, ...], arrays: Sequence[Any], outputs: Sequence[Any]) -> bool:
        """Makes the call, on the current streams, if one just like it is remembered."""
        array_type, runtime, in_place = self._array, self._runtime, arrays is outputs
        if type(first := arrays[0]) is not array_type or self._abort_word.value:
            return False
        dtype = first.dtype
        if (call := self._calls.get((name, dtype, first.shape, in_place))) is None:
            return False
        parts, prepared, may_be_one, agree = call
        starts = []
        for array, output, (launcher, launch, shape, output_shape, reads, writes) in zip(arrays, outputs, parts):  # noqa: B905
            device = launcher.device
            if type(array) is not array_type or array.shape != shape or array.dtype is not dtype:
                return False
            data = array.data
            source = target = data.ptr
            if data.device_id != device or not array._c_contiguous or launch.epoch != launcher.epoch:
                return False
            if not in_place:
                if type(output) is not array_type or output.shape != output_shape or output.dtype is not dtype:
                    return False
                data = output.data
                target = data.ptr
                overlaps = (
                    source < target + writes and target < source + reads and not (may_be_one and source == target)
                )
                if data.device_id != device or not output._c_contiguous or overlaps:
                    return False
            stream = self._current_stream(device).ptr
            if (source | target) % dtype.itemsize or (stream > 1 and runtime.streamIsCapturing(stream)):
                return False
            starts.append((launcher, launch, stream, source, writes and target))

        if agree:
            agree()
        kept, current = (*arrays, *outputs), runtime.getDevice()
        try:
            if prepared.lanes:
                self._engine.serve(prepared)
            for launcher, launch, stream, source, target in starts:
                runtime.setDevice(launcher.device)
                launcher.relaunch(launch, stream, source, target, kept)
            runtime.setDevice(current)
        except BaseException:
            with api.guarded("starting a collective"):
                self._leave()
                runtime.setDevice(current)
                raise
        return True
