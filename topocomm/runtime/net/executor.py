"""The executors for ranks on several machines: one for collectives, and one for a sender with its receiver."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from topocomm.bootstrap.network import NetworkBootstrap, Transfers
from topocomm.bootstrap.shared_state import gpus_stalled
from topocomm.collectives import Collective
from topocomm.config import EXACT
from topocomm.polling import poll
from topocomm.runtime.arithmetic import Arithmetic, DType, type_of
from topocomm.runtime.executor import CODES, CallKey, Executor, Prepared, Schedule
from topocomm.runtime.flat import flat_on, opaque
from topocomm.runtime.net.routes import Machines, Move, Route, route_for
from topocomm.runtime.regions import Region

# Of a message that is not split among the ranks, this much goes at a time, which bounds the scratch.
WINDOW_BYTES = 64 << 20
_POINT_TO_POINT = (Collective.ALL_TO_ALL, Collective.GATHER, Collective.SCATTER)

# Makes a call among the ranks of this machine, as `Dispatcher.call` does.
LocalCall = Callable[..., Any]


class _OverNetwork(Executor):
    """Gives its subclass flat, dense arrays."""

    def __init__(self, network: NetworkBootstrap, device: int | None, rank: int) -> None:
        self._network, self._flat, self._rank = network, flat_on(device), rank

    def prepare(self, key: CallKey, schedule: Schedule | None) -> Prepared:
        return Prepared.in_python(key, partial(self._enqueue, key))

    @abstractmethod
    def all_gather(self, own: bytes) -> bytes:
        """Those of every rank, all of one length, among the hosts."""

    @abstractmethod
    def _run(self, key: CallKey, counts: tuple[int, ...], source: Any, target: Any) -> None:
        """An array that this rank does not have is None."""

    def _enqueue(self, key: CallKey, regions: Sequence[Region], counts: Sequence[int], streams: Sequence[int]) -> None:
        flat, dtype, item = self._flat, _type_for(key), opaque(key.dtype.itemsize)
        with flat.on(streams[0] if streams else 0):
            given = [flat.at(r.address, r.axes[::2] or r.length, item, None, r.axes[1::2] or None) for r in regions]
            dense = [flat.empty(r.length, item) if r.axes else each for r, each in zip(regions, given, strict=True)]
            flat.copy(dense[0], given[0])
            source = dense[0].view(dtype) if key.collective.sends(self._rank, key.root) else None
            # The root of a broadcast in place has no output.
            has_output = regions[1].length or key.collective is not Collective.BROADCAST
            target = dense[1].view(dtype) if has_output and key.collective.receives(self._rank, key.root) else None
            self._run(key, tuple(count * item.itemsize // dtype.itemsize for count in counts), source, target)
            flat.copy(given[1], dense[1])

    def _through_host(self, sends: Transfers, receives: Transfers, tag: int = 0) -> None:
        if self._flat.device is None:
            self._network.exchange(sends, receives, tag)
            return
        # The network takes only host memory, so here the host has to wait for the GPU.
        self._await_gpu()
        arrived = [(peer, np.empty(len(each), np.uint8)) for peer, each in receives]
        self._network.exchange([(peer, each.get()) for peer, each in sends], arrived, tag)
        for (_, each), (_, values) in zip(receives, arrived, strict=True):
            each.set(values)
        self._await_gpu()

    def _await_gpu(self) -> None:
        event = self._flat.xp.cuda.get_current_stream().record()
        if not poll(lambda: event.done, self._network.timeout):
            raise gpus_stalled(self._network.timeout)


def _type_for(key: CallKey) -> DType:
    return type_of(key.arithmetic.scalar) if key.collective.reduces else opaque(min(8, key.dtype.itemsize))


class RemotePairExecutor(_OverNetwork):
    """Sends to a rank on another machine, or receives from one."""

    def __init__(self, network: NetworkBootstrap, device: int | None, sender: int, receiver: int) -> None:
        super().__init__(network, device, int(network.rank == receiver))
        self._peer, self._tag = sender if self._rank else receiver, 1 + (sender < receiver)

    def all_gather(self, own: bytes) -> bytes:
        theirs = np.empty(len(own), np.uint8)
        self._network.exchange([(self._peer, np.frombuffer(own, np.uint8).copy())], [(self._peer, theirs)], self._tag)
        return theirs.tobytes() + own if self._rank else own + theirs.tobytes()

    def _run(self, key: CallKey, counts: tuple[int, ...], source: Any, target: Any) -> None:
        transfer = [(self._peer, (target if self._rank else source).view(np.uint8))]
        self._through_host(transfer * (1 - self._rank), transfer * self._rank, self._tag)


class ClusterExecutor(_OverNetwork):
    """Carries out routes. `inside` makes calls on the ranks' devices, and `on_hosts` on host memory."""

    def __init__(
        self,
        network: NetworkBootstrap,
        device: int | None,
        machines: Machines,
        inside: LocalCall,
        on_hosts: LocalCall,
        deterministic: bool,
    ) -> None:
        super().__init__(network, device, network.rank)
        self._machines, self._beside, self._deterministic = machines, machines.beside(network.rank), deterministic
        self._local_call, self._host_call, self._kept = inside, on_hosts, dict[str, Any]()
        self._exchange = (None if device is None else network.between_gpus(device)) or self._through_host

    def all_gather(self, own: bytes) -> bytes:
        """Each machine's first rank speaks for it."""
        machines, beside = self._machines, self._beside
        ours, every = (np.empty((len(ranks), len(own)), np.uint8) for ranks in (beside, machines.of))
        row = np.frombuffer(own, np.uint8)[None]
        self._host_call(CODES[Collective.ALL_GATHER], "sum", None, row, ours, None, None, False)
        if self._rank == beside[0]:
            theirs = {
                each[0]: np.empty(len(each) * len(own), np.uint8) for each in machines.ranks if each is not beside
            }
            self._network.exchange([(peer, ours.reshape(-1)) for peer in theirs], list(theirs.items()))
            for first, rows in {**theirs, self._rank: ours}.items():
                every[machines.beside(first)] = rows.reshape(-1, len(own))
        self._host_call(CODES[Collective.BROADCAST], "sum", 0, every, None, None, None, False)
        return every.tobytes()

    def _scratch(self, purpose: str, count: int, dtype: DType) -> Any:
        """Kept from call to call, as fresh pages cost more than the copy into them."""
        nbytes = count * dtype.itemsize
        if purpose not in self._kept or len(self._kept[purpose]) < nbytes:
            self._kept[purpose] = self._flat.empty(max(nbytes, 16), opaque(1))
        return self._kept[purpose][:nbytes].view(dtype)

    def _run(self, key: CallKey, counts: tuple[int, ...], source: Any, target: Any) -> None:
        if key.collective.splits or key.collective.concatenates:
            self._run_window(key, counts, source, target)
            return
        for first in range(0, counts[0], window := WINDOW_BYTES // _type_for(key).itemsize):
            parts = (None if each is None else each[first : first + window] for each in (source, target))
            self._run_window(key, (min(window, counts[0] - first),), *parts)

    def _run_window(self, key: CallKey, counts: tuple[int, ...], source: Any, target: Any) -> None:
        collective, dtype = key.collective, _type_for(key)
        unreduced = self._deterministic and collective.reduces
        route = route_for(self._machines, self._rank, collective, key.root, counts, dtype.itemsize, unreduced)
        if collective in _POINT_TO_POINT:
            self._move(route.segments, source, target, dtype)
            return
        held = self._reduce(key, route, source, target, dtype) if collective.reduces else source
        if collective is Collective.REDUCE_SCATTER:
            return
        if target is None and collective is Collective.BROADCAST:
            target = self._scratch("unwanted", counts[0], dtype)
        if key.arithmetic.wire == EXACT:
            self._move(route.results, held, target, dtype)
        else:
            self._move_narrow_results(key.arithmetic, route, held, target)
        if collective is not Collective.REDUCE:
            self._inside(Collective.ALL_GATHER, target[route.share], "sum", route.shares, target)

    def _reduce(self, key: CallKey, route: Route, source: Any, target: Any, dtype: DType) -> Any:
        """Returns the shard that this rank owns, if any."""
        collective, arithmetic, shard, ranks = key.collective, key.arithmetic, route.owned, len(self._machines.of)
        weights = [1 / ranks] * ranks if self._deterministic else [len(each) / ranks for each in self._machines.ranks]
        if not self._deterministic and len(self._beside) > 1:
            is_whole = collective is Collective.ALL_REDUCE
            share = (
                target[route.share] if is_whole else self._scratch("share", route.share.stop - route.share.start, dtype)
            )
            op = "avg" if arithmetic.combine == "mean" else arithmetic.combine
            self._inside(Collective.REDUCE_SCATTER, source, op, route.shares, share)
            source = share
        if arithmetic.wire != EXACT:
            return self._reduce_narrow(key, route, source, target, weights)
        rows = self._scratch("rows", len(weights) * shard.length, dtype) if shard else None
        self._move(route.terms, source, rows, dtype)
        if shard is None:
            return None
        if collective is Collective.REDUCE:
            held = self._scratch("shard", shard.length, dtype)
        else:
            held = (
                target if collective is Collective.REDUCE_SCATTER else target[shard.start : shard.start + shard.length]
            )
        self._flat.combine(held, rows, arithmetic, weights, ranks if arithmetic.divides else 1)
        return held

    def _reduce_narrow(self, key: CallKey, route: Route, share: Any, target: Any, weights: Sequence[float]) -> Any:
        """Reduces this rank's shard into `target`. Returns a narrowed copy if other ranks need the result."""
        arithmetic, shard, rank, combine = key.arithmetic, route.owned, self._rank, self._flat.combine_narrow
        bytes_of = partial(arithmetic.slice_bytes, itemsize=key.dtype.itemsize)
        # A term that stays with its shard's only owner stays exact. Several owners must all add the same values.
        exact_term = next((each for each in route.terms if each.sender == each.receiver == rank), None)
        exact_term = exact_term if shard and len(shard.owners) == 1 else None
        parts = sorted({(each.read, each.length) for each in route.terms if each.sender == rank and each != exact_term})
        starts = dict(zip(parts, accumulate((bytes_of(length) for _, length in parts), initial=0), strict=False))
        sent = self._scratch("narrow", sum(bytes_of(length) for _, length in parts), opaque(1))
        for (read, length), start in starts.items():
            combine(arithmetic, length, exact=(0, share[read:]), narrow_target=sent[start:])
        rows = self._scratch("rows", len(weights) * bytes_of(shard.length if shard else 0), opaque(1))
        moves = [
            Move(
                sender, receiver, bytes_of(length), starts.get((read, length), 0), written // length * bytes_of(length)
            )
            for sender, receiver, length, read, written in route.terms
            if (sender, receiver, length, read, written) != exact_term
        ]
        self._move(moves, sent, rows, opaque(1))
        if shard is None:
            return None
        is_sent = (
            any(each.sender == rank != each.receiver for each in route.results)
            and key.collective is not Collective.REDUCE_SCATTER
        )
        narrow = self._scratch("shard", bytes_of(shard.length), opaque(1)) if is_sent else None
        output = None if target is None else target[shard.start * (key.collective is not Collective.REDUCE_SCATTER) :]
        exact_row = exact_term and (exact_term.written // exact_term.length, share[exact_term.read :])
        divisor = len(self._machines.of) if arithmetic.divides else 1
        combine(arithmetic, shard.length, rows, exact_row, weights, divisor, narrow, output)
        return narrow

    def _move_narrow_results(self, arithmetic: Arithmetic, route: Route, narrow: Any, target: Any) -> None:
        """An owner has written its own output already."""
        bytes_of = partial(arithmetic.slice_bytes, itemsize=type_of(arithmetic.scalar).itemsize)
        moves = [each for each in route.results if each.sender != each.receiver]
        arriving = [each for each in moves if each.receiver == self._rank]
        starts = dict(zip(arriving, accumulate((bytes_of(each.length) for each in arriving), initial=0), strict=False))
        arrived = self._scratch("narrow", sum(bytes_of(each.length) for each in arriving), opaque(1))
        in_bytes = [each._replace(length=bytes_of(each.length), read=0, written=starts.get(each, 0)) for each in moves]
        self._move(in_bytes, narrow, arrived, opaque(1))
        for move, start in starts.items():
            self._flat.combine_narrow(arithmetic, move.length, arrived[start:], target=target[move.written :])

    def _move(self, moves: Sequence[Move], source: Any, target: Any, dtype: DType) -> None:
        rank, beside, copy = self._rank, self._beside, self._flat.copy
        sent = {each.receiver: source[each.read :][: each.length] for each in moves if each.sender == rank}
        received = {each.sender: target[each.written :][: each.length] for each in moves if each.receiver == rank}
        sends, receives = (
            [(peer, each.view(np.uint8)) for peer, each in parts.items() if peer not in beside]
            for parts in (sent, received)
        )
        if sends or receives:
            self._exchange(sends, receives)
        if rank in sent:
            copy(received.pop(rank), sent.pop(rank))
        if not any(
            each.sender != each.receiver and each.sender in beside and each.receiver in beside for each in moves
        ):
            return
        outgoing, incoming = ([parts[peer] for peer in beside if peer in parts] for parts in (sent, received))
        packed, arrived = (
            self._scratch(name, sum(map(len, parts)), dtype)
            for name, parts in (("sent", outgoing), ("arrived", incoming))
        )
        for place, part in zip(_cut(packed, outgoing), outgoing, strict=True):
            copy(place, part)
        counts = [len(sent[peer]) if peer in sent else 0 for peer in beside]
        self._local_call(CODES[Collective.ALL_TO_ALL], "sum", None, packed, arrived, counts, None, False)
        for place, part in zip(_cut(arrived, incoming), incoming, strict=True):
            copy(part, place)

    def _inside(self, collective: Collective, source: Any, op: str, counts: Sequence[int], target: Any) -> None:
        if len(counts) > 1:
            self._local_call(CODES[collective], op, None, source, target, counts, None, False)


def _cut(whole: Any, like: Sequence[Any]) -> list[Any]:
    ends = np.cumsum([len(each) for each in like]).tolist()
    return [whole[end - len(each) : end] for end, each in zip(ends, like, strict=True)]
