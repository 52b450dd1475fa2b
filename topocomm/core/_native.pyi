"""The C core's Python face, built from binding/ and src/."""

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

# An address, the number of elements, (extent, stride, ...) unless they are adjacent and in order, and staging memory.
_Region = tuple[int, int, tuple[int, ...], int]

# The size class of the call in which the ranks of an all_to_all tell each other their counts.
COUNTS_EXCHANGE: int
# The address of the table of interface.h.
INTERFACE: int
# What cached calls may be given. Python fills these in.
# An array's type gives "numpy", "cupy" or a function that reads it, and what gives its current stream. After a function
# comes the type's DLPack exchange table, or None.
ARRAY_TYPES: dict[type, tuple[object, ...]]
# A stream's type gives the names of its handle and its device.
STREAM_TYPES: dict[type, tuple[str, str]]
# A dtype gives its number and its size.
ELEMENT_TYPES: dict[object, tuple[int, int]]
OPS: dict[str, int]

def address_of(array: object, /) -> int:
    """The address of the first element of anything with the buffer protocol."""

def read_dlpack(
    capsule: object, /
) -> tuple[int, tuple[int, int, int], tuple[int, ...], tuple[int, ...] | None, bool | None]:
    """Address, (type code, bits, lanes), shape, strides in elements, and whether it may be written, if it says."""

def instruction_sets() -> tuple[str, ...]:
    """Those that this processor has, fastest first."""

def find_loop(instruction_set: str, name: str, /) -> int: ...
def combine(
    loop: int, target: int, rows: int, row_bytes: int, weights: bytes, divisor: int, streams: bool = False, /
) -> None:
    """Combines a row for each float32 weight, from first to last. With `streams`, its stores may bypass the caches."""

def find_rows(
    slots: int, slot_count: int, ids: int, row_count: int, wanted: int, count: int, rows: int, threads: int, /
) -> int:
    """Writes each wanted id's row, or -1, and returns how many are missing. Arrays are given by their addresses."""

def index_rows(slots: int, slot_count: int, ids: int, indexed: int, end: int, /) -> None:
    """Enters the rows up to `end`, from the number at `indexed` on, which it raises with each."""

def unindex_rows(slots: int, slot_count: int, ids: int, row_count: int, rows: int, count: int, /) -> None:
    """Removes rows from the index, which has each of them."""

def renumber_rows(slots: int, slot_count: int, ids: int, old: int, new: int, count: int, /) -> None:
    """Gives rows new numbers in the index. `ids` still has them under the old ones."""

def take_rows(values: int, row_bytes: int, rows: int, count: int, target: int, threads: int, /) -> None:
    """It skips a row of -1."""

def put_rows(values: int, row_bytes: int, rows: int, count: int, target: int, threads: int, /) -> None:
    """Writes consecutive values to these rows of the target."""

def draw_rows(ids: int, count: int, width: int, seed: int, is_normal: bool, scale: float, target: int, /) -> None:
    """Random float32 values that depend only on the seed, the id and the column."""

def size_class(message_bytes: int, longest_segment_bytes: int, /) -> int:
    """0 for an empty message, TINY_BYTES for a tiny one, and otherwise the nearest power of two."""

def slice_bytes(wire: int, items: int, itemsize: int, /) -> int:
    """What so many items take in scratch, as table.h gives it."""

def combine_narrow(loop: int, arguments: int, row_bytes: int, /) -> None:
    """`arguments` is the address of a `NarrowArguments`."""

def fail(state: int, kind: str, text: str, /) -> None:
    """Reports a failure in words. `state` is the address of a `State`, and `kind` the name of an error's class."""

def first_reporter(state: int, /) -> int:
    """The process whose report stands, or -1."""

def is_alive(state: int, process: int, /) -> bool: ...
def exchange_capture_mode(mode: int, /) -> int:
    """Sets which stream captures this thread's CUDA calls can end, and returns the mode before."""

def remap(mapping: int, nbytes: int, file: int, offset: int, /) -> None:
    """Resizes the mapping whose address and size are at `mapping` and updates them, in a step Ctrl-C cannot split."""

def mailbox_bytes(ranks: int, /) -> int: ...
def anonymous_file() -> int:
    """The descriptor of an empty file in memory, which has no name and is closed on exec."""

def carry_out(order: int, data: bytes, /) -> None:
    """Takes the address of an `Order` of resources.h."""

# An array as Python has converted it: its address, shape, type, item size, alignment, device, whether it is writable,
# and its layout. binding.h has the fields.
ConvertedArray = tuple[int, tuple[int, ...], int, int, int, int, bool, int]

class Converter(Protocol):
    """A position counts the local ranks' inputs, and then their outputs."""

    def output(self, rank: int, shape: tuple[int, ...], /) -> ConvertedArray:
        """That of a local rank, whose result has this shape."""

    def share_memory(self, first: int, second: int, /) -> bool:
        """For two positions, of which one has a strided array."""

    def refuse(self, rule: str, first: int, second: int, /) -> NoReturn:
        """binding/rules.h has the rules' names, and the positions that break them."""

def refusal_of_memory(array: ConvertedArray, device: int, is_output: bool, /) -> str | None:
    """The rule that keeps a rank on that device from using the array, if any."""

class Dispatcher:
    """Makes the calls of one group. `config` is the address of a `GroupConfig`.

    The core calls back these methods of `group`: call, allocate, raise_error, warn_of_wait, run_callback, open_block
    and gather_across_machines. `with dispatcher` holds the thread's turn, and raises if the communicator is unusable.
    """

    def __new__(cls, config: int, group: object, work_type: type, progress: object, /) -> Dispatcher: ...
    def call(
        self,
        collective: int,
        op: object,
        root: object,
        arrays: object,
        out: object,
        counts: object,
        stream: object,
        async_op: object,
        forced: object = ...,
        /,
    ) -> Any:
        """A public collective, by the cache or else by `group.call`. `forced` is a `Prepared` to use instead."""

    def parse_inputs(
        self,
        converter: Converter,
        collective: int,
        root: int,
        inputs: list[ConvertedArray],
        has_only_output: bool,
        counts: object,
        /,
    ) -> tuple[bytes, bytes]:
        """As 64-bit integers: the rows of each segment that it knows, and any length on which the ranks must agree."""

    def parse_outputs(
        self,
        converter: Converter,
        collective: int,
        root: int,
        inputs: list[ConvertedArray],
        has_only_output: bool,
        rows: bytes,
        /,
    ) -> tuple[bytes, int, int]:
        """Whether the call uses the array at each position, the message's bytes, and its size class."""

    def launch(
        self,
        prepared: object,
        shape: tuple[int, ...],
        rows: bytes,
        regions: list[Any],
        streams: list[int],
        kept: object,
        has_counts: bool,
        is_async: bool,
        is_captured: bool,
        /,
    ) -> int:
        """A call that Python has checked. Returns its ticket."""

    def exchange(self, prepared: object, shape: tuple[int, ...], own: bytes, /) -> bytes:
        """A call that gives the bytes of every process, one after another."""

    def remember(self, key: Sequence[int], is_async: bool, prepared: object, /) -> None:
        """Caches a `Prepared`, which must stay alive until the dispatcher is closed."""

    def forget(self) -> None: ...
    def add_block(self, address: int, nbytes: int, /) -> None:
        """Adds memory to the heap, which peers can address."""

    def are_in_heap(self, regions: list[Any], /) -> bool: ...
    def wait_for_launch(self, ticket: int, seconds: float, /) -> bool:
        """Until a queued call has run on the host, or is on its stream."""

    def order_after(self, ticket: int, streams: list[int], /) -> None: ...
    def is_done(self, ticket: int, /) -> bool: ...
    def is_idle(self) -> bool:
        """Whether every call has finished, and every replay of a graph."""

    def take_mismatches(self) -> list[tuple[int, str, bytes]]:
        """For each call on which the ranks disagreed: its ticket, its name and every rank's `Description`."""

    def watch_nccl(self) -> bool: ...
    def close(self, seconds: float, /) -> bool:
        """False if a thread is still at work after so long."""

    def take_turn(self) -> None:
        """Even if the communicator has failed."""

    def end_turn(self) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> None: ...
    @property
    def address(self) -> int:
        """For interface.h. It holds until the dispatcher is closed."""

    @property
    def is_open(self) -> bool: ...
    @property
    def is_in_call(self) -> bool: ...
    @property
    def first_failed(self) -> int:
        """The ticket of the first call that failed, or 0."""
