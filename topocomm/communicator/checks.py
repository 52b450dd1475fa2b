"""Takes in the arrays of a call, and refuses bad ones before anything is written."""

from collections.abc import Sequence

from topocomm.collectives import Collective
from topocomm.errors import ArgumentError, ArgumentTypeError, MismatchError, TopocommError
from topocomm.runtime import regions
from topocomm.runtime.arithmetic import SCALARS
from topocomm.runtime.arrays import View
from topocomm.runtime.engine import Engine
from topocomm.text import counted, plural

_UNCHANGED = "No array was changed."


def one_for_each_rank(collective: Collective, name: str, arrays: object, ranks: int) -> Sequence[object]:
    if not isinstance(arrays, list | tuple):
        raise ArgumentTypeError(
            f"{collective}: {name} must be a list with one array for each rank, not a {type(arrays).__name__}."
        )
    if len(arrays) != ranks:
        raise MismatchError(
            f"{collective}: {name} has {counted(len(arrays), 'array')}, but the communicator has "
            f"{counted(ranks, 'rank')}. Pass one for each."
        )
    return arrays


def take_in(
    engine: Engine,
    collective: Collective,
    root: int | None,
    arrays: Sequence[object],
    out: object,
    streams: Sequence[int | None],
    devices: Sequence[int | None],
) -> list[View | None]:
    """Each rank's input, then each rank's output, which is None where nothing is to be written."""
    ranks = len(devices)
    receivers = range(ranks) if collective.broadcasts else (root,)

    def view(array: object, rank: int, role: str) -> View:
        try:
            return engine.view(array, rank, streams[rank])
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            if isinstance(error, TopocommError) and not isinstance(error, ArgumentTypeError):
                raise
            kind = type(array).__name__
            raise ArgumentTypeError(f"{collective}: rank {rank}'s {role}, a {kind}, cannot be used: {error}.") from None

    inputs = [view(array, rank, "array") for rank, array in enumerate(arrays)]
    outputs: list[View | None]
    if out is None:
        outputs = [each if rank in receivers else None for rank, each in enumerate(inputs)]
    else:
        if collective is Collective.REDUCE and not isinstance(out, list | tuple):
            out = [out] * ranks
        targets = one_for_each_rank(collective, "out", out, ranks)
        outputs = [view(each, rank, "output") if rank in receivers else None for rank, each in enumerate(targets)]
    views = [*inputs, *outputs]

    _check_agreement(collective, inputs, outputs)
    if root is not None and not collective.reduces:
        source, target = inputs[root], outputs[root]
        if target is not None and regions.same_elements(source, target):
            views[ranks + root] = None
    if size := inputs[0].size:
        _check_memory(collective, views, devices)
        _check_overlap(collective, views, size)
    return views


def _name(position: int, ranks: int) -> str:
    return f"rank {position % ranks}'s {'array' if position < ranks else 'output'}"


def _check_agreement(collective: Collective, inputs: Sequence[View], outputs: Sequence[View | None]) -> None:
    dtype, shape = inputs[0].dtype, inputs[0].shape
    if any(view.shape != shape or view.dtype != dtype for view in inputs):
        groups: dict[str, list[int]] = {}
        for rank, view in enumerate(inputs):
            groups.setdefault(view.describe(), []).append(rank)
        *few, most = (
            f"{plural('rank', group)} passed {kind}" for kind, group in sorted(groups.items(), key=lambda g: len(g[1]))
        )
        raise MismatchError(
            f"{collective}: {'; '.join(few)}, but {most}. Every rank needs the same shape and type. {_UNCHANGED}"
        )
    if dtype not in SCALARS:
        raise ArgumentTypeError(
            f"{collective}: arrays of {dtype} are not supported. Use bool, an integer, float or complex type of up to "
            "64 bits for each part, or bfloat16, in this machine's byte order."
        )
    for rank, output in enumerate(outputs):
        if output is not None and (output.shape != shape or output.dtype != dtype):
            raise MismatchError(
                f"{collective}: rank {rank}'s output is {output.describe()}, but its array is {inputs[0].describe()}. "
                f"They need the same shape and type. {_UNCHANGED}"
            )


def _check_memory(collective: Collective, views: Sequence[View | None], devices: Sequence[int | None]) -> None:
    ranks = len(devices)
    for position, view in enumerate(views):
        if view is None:
            continue
        expected = devices[position % ranks]
        if view.device != expected:
            found, wanted = ("the host" if device is None else f"cuda:{device}" for device in (view.device, expected))
            problem = f"is on {found}, but the rank is on {wanted}. Pass the arrays in the order of devices="
        elif position >= ranks and not view.writable:
            problem = "is read-only. Pass a writable array, in place or as out="
        elif position >= ranks and not view.dense and regions.overlaps_itself(view):
            problem = "has elements that share memory, as a broadcast view does. Pass a copy, or use out="
        elif expected is not None and not regions.is_aligned(view):
            problem = "is not aligned to the size of its elements, which a GPU needs. Pass a copy"
        else:
            continue
        raise ArgumentError(f"{collective}: {_name(position, ranks)} {problem}. {_UNCHANGED}")


def _check_overlap(collective: Collective, views: Sequence[View | None], size: int) -> None:
    """An output may be its own rank's input. It may share no other memory with any array of the call."""
    ranks = len(views) // 2
    extents = []
    for position, view in enumerate(views):
        output = views[ranks + position] if position < ranks else None
        if view is not None and not (output is view or (output is not None and regions.same_elements(view, output))):
            extents.append((*regions.extent(view, size), position, view))
    extents.sort()
    for index, (_, end, position, view) in enumerate(extents, 1):
        for start, _, other_position, other in extents[index:]:
            if start >= end:
                break
            if max(position, other_position) >= ranks and regions.share_memory(view, other):
                raise ArgumentError(
                    f"{collective}: {_name(position, ranks)} and {_name(other_position, ranks)} share memory. "
                    f"An output may only be its own rank's array, whole. {_UNCHANGED}"
                )
