"""`dist_async` on parameter servers: dense values are sharded by range, and tables by the hash of each id."""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from topocomm.bootstrap.shared_segment import wait_until
from topocomm.errors import CollectiveTimeoutError
from topocomm.kv import checkpoint, values
from topocomm.kv.asynchronous import AsyncBackend, after_the_push
from topocomm.kv.backend import NewManifest
from topocomm.kv.catalogue import Catalogue, Change
from topocomm.kv.cluster import Cluster
from topocomm.kv.compression import Compression
from topocomm.kv.history import NamedCall
from topocomm.kv.keys import ID, Array, Edit, Pull, Push, Spec
from topocomm.kv.loading import Contents
from topocomm.kv.progress import Wait
from topocomm.kv.rows import gather, scatter
from topocomm.kv.servers import transfer
from topocomm.kv.servers.messages import Header, Message, StaleError, blocks_of
from topocomm.kv.servers.session import Destination, Part, Session
from topocomm.kv.servers.sharding import ranges_of, rows_of

Result = TypeVar("Result")


class RemoteBackend(AsyncBackend):
    """The back end of `dist_async` with servers. The residuals of compression stay here, by their key's place."""

    runs_updaters = False

    def __init__(
        self, store: Destination, cluster: Cluster, staleness: int | None, timeout: float, deterministic: bool
    ) -> None:
        self._session, self._count, self._residuals = (
            Session(store, cluster, timeout),
            len(store.servers),
            dict[int, Array](),
        )
        self._last_split: tuple[Array, list[tuple[Array, Array | None]]] = np.empty((), ID), []
        self._is_evaluator = cluster.is_evaluator
        super().__init__(self._session.member, staleness, timeout, deterministic)

    @property
    def catalogue(self) -> Catalogue:
        self._session.recover()
        return self._session.catalogue

    @property
    def pushes(self) -> int:
        return self._session.pushes

    def refresh(self) -> None:
        self._session.recover()
        self._session.ask_one(0, {"op": "nothing"})

    def add(self, made: Sequence[tuple[Spec, Any]]) -> None:
        def missing() -> list[Spec]:
            self.refresh()
            return [spec for spec, _ in made if spec.key not in self.catalogue.specs]

        if self._is_evaluator:
            # Or the workers would start from its values.
            wait_until(lambda: not missing(), self._timeout, lambda: "The workers did not init the evaluator's keys")
        super().add(made)

    def _edit(self, edit: Edit, call: NamedCall | None) -> int | None:
        def attempt() -> int | None:
            writes, entry = defaultdict[int, Part](Part), {"kind": edit.kind, "number": edit.number}
            self._add_write(writes, edit.spec, entry | {"call": call and call._asdict()}, edit.ids, edit.planes)
            return self._session.write(writes, {}, is_push=False).removed

        return self._until_current([edit.spec], attempt)

    def row_ids(self, spec: Spec) -> Array:
        def attempt() -> Array:
            found, servers = dict[int, Array](), self._session.servers
            requests = dict.fromkeys(servers, Message({"op": "row_ids", "place": self._place(spec)}))
            self._session.ask(requests, sinks={each: [partial(found.__setitem__, each)] for each in servers})
            return np.concatenate(list(found.values())).view(ID)

        return self._until_current([spec], attempt)

    def count_rows(self, spec: Spec) -> int:
        replies = self._until_current(
            [spec], lambda: self._session.ask_all({"op": "describe", "places": [self._place(spec)]})
        )
        return sum(int(each["keys"][0][1]) for each in replies)

    def barrier(self) -> None:
        super().barrier()
        self._session.settle()

    def _close(self, is_leaving: bool) -> None:
        self._session.close(is_leaving)

    def _count_all_pushes(self) -> int:
        return sum(int(each["all_pushes"]) for each in self._session.settle())

    def _publish(self, change: Change | Contents, call: NamedCall | None) -> tuple[int, bool]:
        session, stamp = self._session, {"call": call and call._asdict()}
        if not isinstance(change, Contents):
            session.recover()
            return session.change(change | stamp)
        if call:
            self.refresh()
        if repeated := self.catalogue.history.repeated_by(call):
            return repeated, False
        # Consecutive, so that small keys take turns among the servers. Each call starts where the last has left off.
        first = secrets.randbits(52) * self._count + len(self.catalogue.specs)
        places = [each["place"] for each in change.fields.get("keys", ())] or range(first, first + len(change.keys))
        try:
            residuals = transfer.upload(session, change, places)
            version, is_new = session.change(change.change(places) | stamp)
        except BaseException:
            session.rejoin_later()
            raise
        if not is_new:
            session.ask_all({"op": "discard"})
        elif change.kind == "replace":
            self._residuals = residuals
        return version, is_new

    def _awaited(self, wait: Wait, number: int, pushes: int, ended: Sequence[int]) -> list[int]:
        self._session.recover()
        request = {"op": "wait", "for": wait, "number": number, "pushes": pushes, "ended": ended}
        return list(self._session.ask_one(0, request)["awaited"])

    def _push(self, pushes: Sequence[Push], pulls: Sequence[Pull]) -> None:
        def attempt() -> bool:
            writes, residuals = defaultdict[int, Part](Part), dict[int, Array]()
            for spec, (gradient,), ids, optimizer in pushes:
                if compression := self.catalogue.rules.compression_of(spec):
                    # On a copy, which counts only if the push does.
                    place = self._place(spec)
                    residual = residuals[place] = self._residuals.get(place, np.zeros(spec.size, spec.wide)).copy()
                    codes = compression.encode(spec.key, gradient, residual)
                    entry = {"kind": "push", "compression": compression._asdict()}
                    self._add_write(writes, spec, entry, None, [codes], partial(_packed, compression))
                else:
                    settings = {"optimizer": optimizer.to_dict()} if optimizer else {}
                    self._add_write(writes, spec, {"kind": "push", **settings}, ids, [gradient], blocks_of)
            parts, finish = self._pull_parts(pulls)
            # A push to no key is counted too.
            _, has_pulled = self._session.write(writes or {0: Part()}, parts, is_push=True)
            self._residuals |= residuals
            if has_pulled:
                finish()
            return has_pulled

        has_pulled = self._until_current([each.spec for each in pushes], attempt)
        with after_the_push():
            if self._staleness is not None:
                # Its clock, for which others may be waiting.
                self._session.ask_one(0, {"op": "nothing"})
            if not has_pulled:
                self.pull(pulls)

    def pull(self, pulls: Sequence[Pull]) -> None:
        def attempt() -> None:
            parts, finish = self._pull_parts(pulls)
            self._session.check_sizes({}, parts)
            if any(each.get("has_not_pulled") for each in self._session.ask({}, parts).values()):
                raise StaleError
            finish()

        self._until_current([each.spec for each in pulls], attempt)

    def _save(self, path: str, new_manifest: NewManifest) -> None:
        def attempt() -> None:
            with self._session.holding():
                manifest = new_manifest(self.catalogue.rules)
                checkpoint.write(path, transfer.download(self._session, manifest, self._residuals))

        self._until_current([], attempt)

    def _place(self, spec: Spec) -> int:
        return self._session.catalogue.places[spec.key]

    def _until_current(self, specs: Sequence[Spec], attempt: Callable[[], Result]) -> Result:
        """Tries again if another worker has loaded a checkpoint meanwhile, or a server has restarted during a save."""
        deadline = time.monotonic() + self._timeout
        while True:
            self._check_still_there(specs)
            try:
                return attempt()
            except StaleError as error:
                if time.monotonic() > deadline:
                    raise CollectiveTimeoutError(
                        f"The servers kept changing for {self._timeout:g} s. {error}"
                    ) from None

    def _add_write(
        self,
        writes: dict[int, Part],
        spec: Spec,
        entry: Header,
        ids: Array | None,
        planes: Iterable[Array],
        to_arrays: Callable[[Array], list[Array]] = lambda each: [each],
    ) -> None:
        """Every server gets a table's writes, with rows or without, since each counts the table's pushes."""
        entry = entry | {"place": (place := self._place(spec))}
        if not spec.is_table:
            for server, part in ranges_of(spec, place, self._count):
                writes[server].add(entry, *(array for each in planes for array in to_arrays(each[part])))
        elif ids is None:
            for server in range(self._count):
                writes[server].add(entry)
        else:
            dense = [np.ascontiguousarray(each).reshape(len(ids), spec.size) for each in planes]
            for server, (own, positions) in enumerate(self._split(ids)):
                writes[server].add(
                    entry, own, *(e if positions is None else gather(e, positions, None, 1) for e in dense)
                )

    def _pull_parts(self, pulls: Sequence[Pull]) -> tuple[dict[int, Part], Callable[[], None]]:
        """Each server's part, and what then fills the outputs that the replies could not be written to."""
        parts, copies = defaultdict[int, Part](Part), list[tuple[Any, Array]]()

        def ask(server: int, targets: Sequence[Array], positions: Array | None, *ids: Array) -> None:
            parts[server].add({"place": self._place(spec), "create": create}, *ids)
            parts[server].sinks += [partial(_store, each, positions) for each in targets]
            parts[server].reply_bytes += sum(each[: len(ids[0]) if ids else None].nbytes for each in targets)

        for spec, outputs, ids, create in (each for each in pulls if each.outputs):  # noqa: B007
            is_direct = isinstance(first := outputs[0], np.ndarray) and first.flags.c_contiguous
            target = first if is_direct else np.empty(spec.size, spec.dtype)
            copies += [(each, target) for each in outputs[is_direct:]]
            if ids is None:
                for server, part in ranges_of(spec, self._place(spec), self._count):
                    ask(server, blocks_of(target.reshape(-1)[part]), None)
            else:
                for server, (own, positions) in enumerate(self._split(ids)):
                    if len(own):
                        ask(server, [target], positions, own)

        def finish() -> None:
            for out, source in copies:
                values.copy(out, source)

        return parts, finish

    def _split(self, ids: Array) -> list[tuple[Array, Array | None]]:
        """Each server's ids, with their positions if there are several. A pushpull asks twice for the same."""
        if self._count == 1:
            return [(ids, None)]
        if not np.array_equal(self._last_split[0], ids):
            self._last_split = ids.copy(), [(ids[own], own) for own in rows_of(ids, self._count)]
        return self._last_split[1]


def _packed(compression: Compression, codes: Array) -> list[Array]:
    return [compression.pack(codes)]


def _store(target: Array, positions: Array | None, received: Array) -> None:
    if positions is None:
        target[...] = received.view(target.dtype).reshape(target.shape)
    else:
        scatter(target, positions, received.view(target.dtype), 1)
