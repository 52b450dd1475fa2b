"""Requests and replies: a JSON header with flat arrays of bytes, as messages of an Arrow Flight stream."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from topocomm.documents import Field
from topocomm.errors import (
    ArgumentError,
    CheckpointError,
    CollectiveTimeoutError,
    PeerLostError,
    TopocommError,
    UnknownKeyError,
)
from topocomm.kv.keys import Array
from topocomm.text import format_size

PROTOCOL = b"topocomm.kv/2"
SCHEMA = pa.schema([pa.field("bytes", pa.uint8(), nullable=False)])
# What stands before the reason, when a server refuses a connection.
REFUSAL = "topocomm: "
# A worker that a server has not heard for so long counts as dead, even if its connection is open.
HEARTBEAT_SECONDS, SILENCE_SECONDS = 1.0, 30.0
MOST_HEADER_BYTES = 256 << 20
# Every envelope starts so.
ENVELOPE_START = b'{"sizes":['
# The number of a write has its worker's life above this bit.
LIFE_SHIFT = 32

# Each piece costs tens of microseconds, so small arrays share one. gRPC is slower with very large ones.
_SMALL_BYTES, _SHARED_PIECE_BYTES, _LARGEST_PIECE_BYTES = 128 << 10, 1 << 20, 8 << 20
_PADDING, _EMPTY = np.zeros(8, np.uint8), np.empty(0, np.uint8)

Header = dict[str, Any]
_Admits = Callable[[int], object]


class Message(NamedTuple):
    header: Header
    arrays: Sequence[Array] = ()


class StaleError(TopocommError):
    """A request names keys that another worker has since replaced."""


class BehindError(TopocommError):
    """A server lacks changes of the catalogue that the request did not bring."""


class ServerMemoryError(TopocommError, MemoryError):
    """A server has no room for a request."""


class SkippedError(ServerMemoryError):
    """The same, for a request that has been read to its end, so that the stream can go on."""


# The errors that a reply can name. A subclass comes before its base.
ERRORS: dict[str, type[TopocommError]] = {
    "stale": StaleError,
    "behind": BehindError,
    "key": UnknownKeyError,
    "argument": ArgumentError,
    "lost": PeerLostError,
    "disk": CheckpointError,
    "memory": ServerMemoryError,
    "timeout": CollectiveTimeoutError,
}


def refusal(error: TopocommError) -> Header:
    name = next((name for name, kind in ERRORS.items() if isinstance(error, kind)), "argument")
    return {"error": name, "text": str(error)}


def bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def blocks_of(array: Array) -> list[Array]:
    """A flat array in parts that each fit one piece, so that the receiver need not join them."""
    step = _LARGEST_PIECE_BYTES // array.itemsize
    return [array[first : first + step] for first in range(0, len(array), step)]


def pack(message: Message) -> tuple[bytes, Iterator[Array]]:
    """The envelope, which has the header and each array's size, and the pieces that carry the arrays."""
    arrays = list(map(bytes_of, message.arrays))
    envelope = {"sizes": [len(each) for each in arrays], "header": message.header}
    return json.dumps(envelope, separators=(",", ":")).encode(), _pieces(arrays)


def unpack(envelope: bytes, pieces: Iterator[Array], admits: _Admits = int) -> tuple[Header, Iterator[Array]]:
    """The header, and the arrays as they arrive. `admits` gets the size of the header, and then that of the whole."""
    admits(len(envelope))
    if len(envelope) > MOST_HEADER_BYTES:
        raise ArgumentError(f"The request's header is over {format_size(MOST_HEADER_BYTES)}.")
    try:
        root = Field(json.loads(envelope), "", ArgumentError)
    except (ValueError, RecursionError):
        raise ArgumentError("The request's header is not JSON.") from None
    sizes = [each.integer(0, 2**62) for each in root["sizes"].elements(2**31)]
    try:
        admits(len(envelope) + sum(sizes))
    except ServerMemoryError as error:
        # Read and dropped piece by piece, so that the worker gets to hear of it.
        deque(_parts(sizes, pieces), 0)
        raise SkippedError(str(error)) from None
    return {name: root["header"].value[name] for name in root["header"].names()}, _arrays(sizes, pieces)


def check_size(nbytes: int, most_bytes: int, what: str) -> None:
    if nbytes > most_bytes:
        raise ArgumentError(
            f"The {what} has {format_size(nbytes)} for one server, which takes at most {format_size(most_bytes)}. "
            "Add servers, raise --max-request, or pass fewer keys or rows. Nothing was changed."
        )


def send(writer: Any, message: Message, most_bytes: int = 2**62) -> None:
    """The envelope travels with the first piece."""
    envelope, pieces = pack(message)
    check_size(len(envelope) + sum(each.nbytes for each in message.arrays), most_bytes, "call")
    if (first := next(pieces, None)) is None:
        writer.write_metadata(envelope)
        return
    writer.write_with_metadata(_batch(first), envelope)
    for piece in pieces:
        writer.write_batch(_batch(piece))


def receive(reader: Any, admits: _Admits = int) -> tuple[Header, Iterator[Array]]:
    """It raises `EOFError` at the stream's end."""
    if (first := _chunk(reader)).app_metadata is None:
        raise ArgumentError("The request has data without a header.")

    def pieces() -> Iterator[Array]:
        batch = first.data
        while True:
            if batch is None or batch.schema != SCHEMA or (column := batch.column(0)).null_count or not len(column):
                raise ArgumentError("The request's data is not the bytes that its header lists.")
            yield np.frombuffer(column.buffers()[1], np.uint8)[: len(column)]
            batch = _chunk(reader).data

    return unpack(first.app_metadata.to_pybytes(), pieces(), admits)


def _chunk(reader: Any) -> Any:
    try:
        return reader.read_chunk()
    except StopIteration:
        raise EOFError("the stream has ended") from None


def _batch(piece: Array) -> Any:
    column = pa.Array.from_buffers(pa.uint8(), len(piece), [None, pa.py_buffer(piece)], 0)
    return pa.RecordBatch.from_arrays([column], schema=SCHEMA)


def _pieces(arrays: Iterable[Array]) -> Iterator[Array]:
    """A piece is a part of one large array, or several small ones, each padded to 8 bytes."""
    shared, nbytes = list[Array](), 0
    for array in filter(len, arrays):
        if shared and (len(array) >= _SMALL_BYTES or nbytes >= _SHARED_PIECE_BYTES):
            yield np.concatenate(shared)
            shared, nbytes = [], 0
        if len(array) < _SMALL_BYTES:
            shared += [array, _PADDING[: -len(array) % 8]]
            nbytes += len(array)
        else:
            yield from (array[first:][:_LARGEST_PIECE_BYTES] for first in range(0, len(array), _LARGEST_PIECE_BYTES))
    if shared:
        yield np.concatenate(shared)


def _parts(sizes: Iterable[int], pieces: Iterator[Array]) -> Iterator[Array | None]:
    """The parts of each array, and None after its last."""
    rest = _EMPTY
    for missing in sizes:
        while missing:
            rest = rest if len(rest) else next(pieces)
            yield (part := rest[:missing])
            rest, missing = rest[missing + -missing % 8 :], missing - len(part)
        yield None


def _arrays(sizes: Iterable[int], pieces: Iterator[Array]) -> Iterator[Array]:
    parts = list[Array]()
    for part in _parts(sizes, pieces):
        if part is not None:
            parts.append(part)
        else:
            yield parts[0] if len(parts) == 1 else np.concatenate([_EMPTY, *parts])
            parts = []
