"""`Group`: the ranks that make a collective together, and the executors that can run it.

Every kind of communicator makes its calls through one. The kinds differ only in which ranks are local, how the
processes compare their calls, and which executors there are.
"""

import array
import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from topocomm.bootstrap.base import gather_json
from topocomm.bootstrap.shared_state import SharedState
from topocomm.collectives import Collective
from topocomm.config import logger
from topocomm.core import _native
from topocomm.core.structs import c
from topocomm.errors import DeviceError, PeerLostError, TopocommError
from topocomm.group import description, replays
from topocomm.group.arguments import Arguments, Call, Reader
from topocomm.group.number_calls import NumberCall, has_numbers
from topocomm.group.preparer import Preparer
from topocomm.group.progress import Progress
from topocomm.group.work import CompositeWork, Work
from topocomm.runtime import records, scalars
from topocomm.runtime.arithmetic import COPYING, named_type
from topocomm.runtime.arrays import from_numpy, is_tensor, type_number
from topocomm.runtime.buffers import Buffers
from topocomm.runtime.executor import CODES, CallFields, CallKey, Enqueue, Prepared
from topocomm.runtime.regions import Region
from topocomm.text import format_size
from topocomm.tuning.measure import Case, Run
from topocomm.tuning.selector import Selector

Checked = TypeVar("Checked")

_COLLECTIVES = {code: collective for collective, code in CODES.items()}
_LENGTH_BYTES = 8


def _unavailable(*_: object) -> Any:
    raise NotImplementedError


@dataclass(frozen=True)
class Members:
    """A group's ranks, and how their processes reach each other."""

    # A `GroupConfig` of core/dispatch.h.
    native: Any
    state: SharedState
    # Each rank's number in the job.
    global_ranks: Sequence[int]
    buffers: Buffers
    deterministic: bool
    # Fails the communicator, wherever its ranks are, and returns the failure that stands.
    fail: Callable[[TopocommError], TopocommError]
    # For ranks on several machines: every rank's bytes.
    all_gather: Callable[[bytes], bytes] = _unavailable
    # For processes on GPUs: the address here of a block of a rank's heap.
    open_block: Callable[[int, int], int] = _unavailable


class Group:
    """`dispatcher.call` makes the calls that the C core has cached, and hands all others to `call`."""

    def __init__(self, members: Members, selector: Selector) -> None:
        native, self.members, self.selector = members.native, members, selector
        self.size: int = native.size
        local = range(native.first_local, native.first_local + native.local_count)
        self.devices: Mapping[int, int | None] = dict(zip(local, members.buffers.devices, strict=True))
        self.reader = Reader(
            members.buffers,
            local[0],
            [members.global_ranks[rank] for rank in local],
            self.size,
            native.takes_lists,
            members.deterministic,
            is_pair=bool(native.name),
        )
        # What errors call a send, and what the ranks compare for it.
        self._name = native.name and ctypes.string_at(native.name).decode()
        self._chosen: dict[CallKey, Prepared] = {}
        self.preparer = Preparer(selector, members.global_ranks, native.first_local, self._name)
        # The calls that move no data.
        self._agreements: dict[CallKey, Prepared] = {}
        self._has_captured = False
        self.prepared_barrier = self.preparer.followed(
            description.agreement({"collective": "barrier"}), "barrier", "the hosts"
        )
        self.progress = progress = Progress(members.state, members.global_ranks, members.buffers, members.fail)
        try:
            self.dispatcher = progress.dispatcher = _native.Dispatcher(ctypes.addressof(native), self, Work, progress)
        except OSError as error:
            raise members.state.failure or DeviceError(f"Setting up: {error}. Raise `ulimit -u` and `-v`.") from None
        self.reader.dispatcher = self.dispatcher
        selector.on_change = self._forget
        # For the C core, and for measuring.
        self.raise_error, self.check_failure = progress.raise_error, progress.check_failure
        self.synchronize = progress.synchronize

    def call(
        self,
        code: int,
        op: Any,
        root: Any,
        arrays: Any,
        out: Any,
        counts: Any,
        stream: Any,
        async_op: Any,
        exchanged_rows: bytes | None,
    ) -> Any:
        """Checks a call, selects and prepares it, launches it, and caches it."""
        collective = _COLLECTIVES[code]
        if not self._name and has_numbers(collective, arrays, out, counts, self.reader.takes_lists):
            return self._call_on_numbers(collective, op, root, arrays, out, stream, bool(async_op))
        with self._telling_peers_of_errors(collective):
            arguments = Arguments(self.reader, collective, op, root, arrays, out, counts, stream)
        call = arguments.call
        if collective is Collective.ALL_TO_ALL and len(call.rows) < _LENGTH_BYTES * self.size**2:
            call.rows = exchanged_rows or self._exchange_rows(call)
        with self._telling_peers_of_errors(collective):
            arguments.read_outputs()
        key = call.key
        prepared = self.prepared_for(key, call.nbytes)
        regions, staged = call.regions, None
        if prepared.stage and any(each.axes for each in regions):
            with self._telling_peers_of_errors(collective):
                regions, staged = prepared.stage(regions, call.streams)
        ticket = self._launch(prepared, call, regions, (call.views, staged), bool(async_op))
        for is_async in () if key.own_fields else (False, True):
            self.dispatcher.remember(key.numbers(), is_async, prepared)
        if key.is_captured and not self._has_captured:
            self._has_captured = True
            replays.report_failures(self.members.state, lambda: self.dispatcher.is_open)
        if not collective.splits and not collective.concatenates:
            result = arrays if out is None else out
        else:
            result = arguments.results[0] if not self.reader.takes_lists else arguments.results if out is None else out
        return Work(self.progress, 0 if key.is_captured else ticket, result, arguments.arrays) if async_op else result

    def prepared_for(self, key: CallKey, nbytes: int) -> Prepared:
        """It lives as long as the group. The log names the bytes of the first such call."""
        return self._chosen.get(key) or self._choose(key, nbytes)

    def barrier(self, async_op: bool = False) -> Work[None] | None:
        ticket = self._agree(self.prepared_barrier, async_op)
        return Work(self.progress, ticket, None, ()) if async_op else None

    def all_gather(self, value: Any, name: str) -> list[Any]:
        """Each process's value, by way of JSON. It is a call like any other, which errors know by `name`."""
        prepared, size = _agreement(name), c.PAYLOAD_BYTES

        def gather(own: bytes) -> list[bytes]:
            starts = range(0, len(own), size)
            parts = [self.dispatcher.exchange(prepared, (), own[at : at + size].ljust(size)) for at in starts]
            return [b"".join(each[at : at + size] for each in parts) for at in range(0, len(parts[0]), size)]

        return gather_json(value, gather, size)

    def checked(self, name: str, check: Callable[[], Checked]) -> Checked:
        """Runs a check of the arguments of a call. If it raises, the other ranks hear of that in their next call."""
        with self.dispatcher, self._telling_peers_of_errors(name):
            return check()

    def agree(self, name: str, arguments: str) -> None:
        """A call that moves nothing, and raises `MismatchError` unless every rank has the same `arguments`."""
        self._agree(_agreement(name, arguments))

    def bind(self, case: Case, arrays: list[Any], out: list[Any], streams: Any = None, force: Any = None) -> Run:
        """What makes a call as a public method does. With `force`, that candidate serves."""
        type_number(case.dtype)
        own = slice(None) if self.members.native.takes_lists else 0
        is_in_place = all(one is other for one, other in zip(arrays, out, strict=True))
        given = (CODES[case.collective], case.op, case.root, arrays[own], None if is_in_place else out[own], None)
        forced = () if force is None else (self.preparer.prepare(case.key(self.members.deterministic), force),)
        return partial(self.dispatcher.call, *given, streams, False, *forced)

    def allocate(self, like: Any, shape: tuple[int, ...], position: int, stream: int) -> object:
        """For the C core: a result for a local rank."""
        dtype = named_type(str(like.dtype).removeprefix("torch.")) if is_tensor(like) else like.dtype
        return self.members.buffers.allocate(like, shape, dtype, position, stream)

    def warn_of_wait(self, call: str, awaited: int, seconds: float) -> None:
        """For the C core. `awaited` has a bit for each process."""
        state = self.members.state
        logger().warning(
            "%s: rank %d has waited %.3g s for %s.",
            call,
            state.global_ranks[state.process],
            seconds,
            state.who(awaited),
        )

    def run_callback(self, call: str, enqueue: Enqueue, regions: Sequence[Any], counts: Any, streams: Any) -> None:
        """For the C core: the work of an executor that is written in Python."""
        with self._failing_group_on_error(call):
            enqueue([Region(*each) for each in regions], counts, streams)

    def gather_across_machines(self, call: str, own: bytes) -> bytes:
        """For the C core."""
        with self._failing_group_on_error(call):
            return self.members.all_gather(own)

    def open_block(self, rank: int, block: int) -> int:
        """For the C core."""
        with self._failing_group_on_error():
            return self.members.open_block(rank, block)

    def _call_on_numbers(
        self, collective: Collective, op: Any, root: Any, given: Any, out: Any, stream: Any, is_async: bool
    ) -> Any:
        with self._telling_peers_of_errors(collective):
            call = NumberCall.checked(self.reader, collective, op, root, given, out, stream)
            packed = call.packed() if len(self.devices) < self.size else None
        works, every = ([], None) if packed is None else self._gather_on_hosts(packed, call.own_fields, is_async)

        def finish() -> Any:
            return call.result(call.own if every is None else scalars.unpack(every.tobytes()))

        return CompositeWork(works, finish) if is_async else finish()

    def _gather_on_hosts(self, own: bytes, own_fields: CallFields, is_async: bool) -> tuple[list[Work[None]], Any]:
        """The work to wait for, if any, and the array that then holds every process's bytes."""
        if None not in self.devices.values():
            # Every collective on GPUs waits for the other hosts, so this one may too.
            prepared, step = _described_agreement(own_fields), c.PAYLOAD_BYTES
            parts = (self.dispatcher.exchange(prepared, (), own[at : at + step]) for at in range(0, len(own), step))
            return [], np.hstack([np.frombuffer(each, np.uint8).reshape(self.size, -1) for each in parts])
        source, target = from_numpy(np.frombuffer(own, np.uint8)), from_numpy(np.empty(self.size * len(own), np.uint8))
        size_class = _native.size_class(target.size, source.size)
        key = CallKey(Collective.ALL_GATHER, "sum", None, records.BYTE, COPYING, size_class, own_fields=own_fields)
        regions = [Region(each.address, each.size) for each in (source, target)]
        rows = bytes(array.array("q", [len(own)] * self.size))
        call = Call(key, source.shape, rows, False, [0], target.size, regions, [source, target])
        ticket = self._launch(self.prepared_for(key, call.nbytes), call, regions, call.views, is_async)
        return [Work(self.progress, ticket, None, ())], target.array

    def _choose(self, key: CallKey, nbytes: int) -> Prepared:
        if not key.size_class:
            if key not in self._agreements:
                empty = description.agreement(self.preparer.fields(key))
                self._agreements[key] = self.preparer.followed(empty, key.collective, "no path, being empty", key)
            return self._agreements[key]
        with self._telling_peers_of_errors(key.collective):
            candidate, reason, _ = self.selector.choose(key)
            self._chosen[key] = prepared = self.preparer.prepare(key, candidate, reason)
        name = self.preparer.fields(key)["collective"] if key.own_fields else key.collective
        logger().info("%s of %s: %s, as %s", name, format_size(nbytes), candidate, reason)
        return prepared

    def _forget(self) -> None:
        self._chosen.clear()
        self.dispatcher.forget()

    def _exchange_rows(self, call: Call) -> bytes:
        """In an all_to_all with counts, each rank knows only what it sends."""
        key = call.key._replace(size_class=_native.COUNTS_EXCHANGE, is_captured=False)
        if key not in self._agreements:
            self._agreements[key] = description.agreement(self.preparer.fields(key) | {"counts": "a list"})
        if not key.own_fields:
            self.dispatcher.remember(key.numbers(), False, self._agreements[key])
        return self.dispatcher.exchange(self._agreements[key], call.shape, call.rows)

    def _launch(self, prepared: Prepared, call: Call, regions: list[Region], kept: object, is_async: bool) -> int:
        flags = call.has_counts, is_async, call.key.is_captured
        return self.dispatcher.launch(prepared, call.shape, call.rows, regions, call.streams, kept, *flags)

    def _agree(self, prepared: Prepared, is_async: bool = False) -> int:
        nothing, streams = [Region()] * (2 * len(self.devices)), [0] * len(self.devices)
        return self.dispatcher.launch(prepared, (), b"", nothing, streams, None, False, is_async, False)

    @contextmanager
    def _telling_peers_of_errors(self, name: str) -> Iterator[None]:
        """A rank that cannot make a call still takes part, to tell the others, who would otherwise wait for it."""
        try:
            yield
        except Exception as error:
            text = error if isinstance(error, TopocommError) else repr(error)
            with suppress(TopocommError):
                self._agree(description.agreement({"collective": self._name or name, description.REFUSED: text}))
            if not isinstance(error, TopocommError):
                raise
            raise type(error)(f"{self._name or name}: {error}").with_traceback(error.__traceback__) from None
        except BaseException:
            # Ctrl-C must not wait for the others, so they are told by a failure.
            with nullcontext() if len(self.devices) == self.size else self._failing_group_on_error(self._name or name):
                raise

    @contextmanager
    def _failing_group_on_error(self, call: str | None = None) -> Iterator[None]:
        """For work that the other ranks go on with, and would wait for ever for this one to finish."""
        try:
            yield
        except BaseException as error:
            state, prefix = self.members.state, f"{call}: " if call else ""
            if isinstance(error, TopocommError):
                failure = self.members.fail(state.failure or type(error)(f"{prefix}{error}"))
                state.has_raised = True
                raise failure from None
            text = f"{prefix}rank {state.global_ranks[state.process]} was interrupted ({type(error).__name__})."
            self.members.fail(PeerLostError(f"{text} The outputs are undefined."))
            raise


def _agreement(name: str, arguments: str | None = None) -> Prepared:
    return _described_agreement((("collective", name), ("arguments", arguments)))


@lru_cache(256)
def _described_agreement(fields: CallFields) -> Prepared:
    return description.agreement(dict(fields))
