"""What `dist_async` does alike in shared memory and on servers: waiting for other workers, and skipping repeats."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from topocomm import config
from topocomm.bootstrap import launch_env
from topocomm.bootstrap.shared_segment import wait_until
from topocomm.errors import ArgumentError, MismatchError, TopocommError
from topocomm.kv import values
from topocomm.kv.backend import Checked, NewManifest
from topocomm.kv.catalogue import Catalogue, Change
from topocomm.kv.checkpoint import Fetch, Manifest, Reader, Saved
from topocomm.kv.history import NamedCall
from topocomm.kv.holders import HostSums
from topocomm.kv.keys import VALUES, Array, Edit, Key, Pull, Push, Spec
from topocomm.kv.loading import Contents
from topocomm.kv.progress import LastBarrier, Wait
from topocomm.kv.set_up import SetUp
from topocomm.text import plural

_SETTERS = {
    "optimizer": "set_optimizer",
    "learning_rate": "set_learning_rate",
    "compression": "set_gradient_compression",
}
_JOB_HAS_GONE_ON = "its job has saved that, and has gone on"


class Membership(NamedTuple):
    """What a worker learns as it joins. Only a restarted worker has a `last_barrier`."""

    rank: int
    size: int
    set_up: SetUp
    last_barrier: LastBarrier | None


@contextmanager
def after_the_push() -> Iterator[None]:
    """Around the rest of a call whose push has been applied, so that nobody makes that again."""
    try:
        yield
    except TopocommError as error:
        text = str(error).removesuffix(" Nothing was changed.")
        raise type(error)(f"The push counts, but its call could not be finished. {text}") from None


class AsyncBackend(ABC):
    """The base of both back ends of `dist_async`."""

    def __init__(self, member: Membership, staleness: int | None, timeout: float, deterministic: bool) -> None:
        self.rank, self.size, self._set_up, last = member
        self.signature: str | None = self._set_up.signature
        self._staleness, self._timeout, self._sums = staleness, timeout, HostSums(deterministic)
        # A restarted worker passes the barriers of its set-up again, and then counts on from where it left off.
        self._barriers, self._barriers_before_restart = 0, last.number if last else 0
        # Until the first barrier after a restarted worker's set-up.
        self._pushes_at_restart = None if last is None else self.pushes
        self._pushes_at_start, self._warned_of = self.pushes, set[str]()

    def agree(self, call: str, check: Callable[[], tuple[Checked, str]]) -> Checked:
        return check()[0]

    def add(self, made: Sequence[tuple[Spec, Any]]) -> None:
        """Makes the keys that are not there yet. Worker 0's values are used, unless that worker is gone."""
        given = {spec.key: value for spec, value in made}

        def missing() -> list[Spec]:
            specs = self.catalogue.specs
            return [spec for spec, _ in made if spec.key not in specs]

        @lru_cache(1)
        def on_host(key: Key) -> Array:
            value: Array = values.placed(given[key], None)
            return value

        def fetch(saved: Saved, plane: int, first: int, count: int) -> Array:
            return on_host(saved.spec.key)[first : first + count]

        if self.rank and (specs := missing()):
            self._wait("init", 0, f"init {specs[0].key!r}", lambda: not missing())
        while specs := missing():
            keys = [Saved(spec, {VALUES: "value"}) for spec in specs]
            try:
                self._publish(Contents("add", keys, fetch, {}), None)
            except ArgumentError:
                # Another worker may have made some of them meanwhile.
                if missing() == specs:
                    raise
        found = self.catalogue.specs
        if different := [spec for spec, _ in made if found.get(spec.key) != spec]:
            raise MismatchError(
                f"init: this worker has {different[0]}, but the store has {found.get(different[0].key)}."
            )

    def configure(self, change: Change) -> None:
        if change["kind"] not in _SETTERS:
            self._publish(change, None)
        else:
            self._publish_once(change, self._set_up.of_setting(change), _SETTERS[change["kind"]])

    def edit(self, edit: Edit) -> int | None:
        name = f"{'load_state_dict' if edit.part_of else f'{edit.kind}_rows'} of {edit.spec.key!r}"
        if edit.part_of and self._set_up.is_behind_the_job(edit.part_of.saved_by):
            self._log_skipped(name, _JOB_HAS_GONE_ON)
            return None
        if (removed := self._edit(edit, self._set_up.of_edit(edit))) is None:
            self._log_skipped(name)
        return removed

    def push(self, pushes: Sequence[Push], pulls: Sequence[Pull]) -> None:
        summed = [each._replace(values=[self._sums.total(each.values, None)]) for each in pushes]
        if self._staleness is not None:
            self._wait("staleness", self._staleness, "catch up")
        self._set_up.end()
        self._barriers = max(self._barriers, self._barriers_before_restart)
        self._push(summed, pulls)

    def save(self, path: str, new_manifest: NewManifest) -> None:
        self._save(path, lambda rules: new_manifest(rules)._replace(saved_by=self.signature))

    @contextmanager
    def reading(self, path: str) -> Iterator[tuple[Manifest, Fetch]]:
        with closing(Reader(path)) as reader:
            yield reader.manifest, reader.fetch

    def load(self, contents: Contents, path: str, manifest: Manifest) -> None:
        name = f"the load of {path!r}"
        if self._set_up.is_behind_the_job(manifest.saved_by):
            self._log_skipped(name, _JOB_HAS_GONE_ON)
            return
        call = self._set_up.of_load(contents, manifest, self.catalogue.history, self._count_all_pushes())
        has_effect = self._publish_once(contents, call, name)
        if contents.kind == "replace":
            self._set_up.has_loaded_values()
        if has_effect and contents.kind == "replace" and self._pushes_at_start == self.pushes > 0:
            text = "Worker %d has loaded %r. Its num_pushes is still %d, though the checkpoint may lack some of those."
            config.logger().warning(text, self.rank, path, self.pushes)

    def barrier(self) -> None:
        self._pass_barrier()
        if (pushes := self._pushes_at_restart) is not None and pushes < self.pushes:
            self._pushes_at_restart = None
            # It died just before a barrier, and its script has gone on after that one.
            if self._awaited("was_there", self._barriers, pushes, []):
                self._pass_barrier()

    def close(self, wait: bool) -> None:
        # A worker that closes during an exception may be restarted, which only its launcher can tell the others.
        self._close(is_leaving=sys.exception() is None)
        self._sums.close()

    def _pass_barrier(self) -> None:
        self._barriers += 1
        self._wait("barrier", self._barriers, "reach the barrier")

    def _publish_once(self, change: Change | Contents, call: NamedCall, name: str) -> bool:
        self._set_up.version, has_effect = self._publish(change, call)
        if not has_effect:
            self._log_skipped(name)
        return has_effect

    def _log_skipped(self, name: str, reason: str = "the store has had that call already") -> None:
        """Before any push, another worker has just made the call, which is worth no warning."""
        level = logging.WARNING if name not in self._warned_of and self._count_all_pushes() else logging.INFO
        config.logger().log(level, "Worker %d skips %s in its set-up, as %s.", self.rank, name, reason)
        self._warned_of |= {name} if level == logging.WARNING else set()

    def _wait(self, wait: Wait, number: int, purpose: str, is_needless: Callable[[], bool] = bool) -> None:
        awaited: list[int] = []

        def is_over() -> bool:
            awaited[:] = self._awaited(wait, number, self.pushes, launch_env.ended_ranks())
            return not awaited or is_needless()

        wait_until(is_over, self._timeout, lambda: f"{plural('Worker', awaited)} did not {purpose}")

    def _check_still_there(self, specs: Iterable[Spec]) -> None:
        found = self.catalogue.specs
        if gone := [each for each in specs if found.get(each.key) != each]:
            raise ArgumentError(f"Another worker has just loaded a checkpoint without {gone[0]}.")

    @property
    @abstractmethod
    def catalogue(self) -> Catalogue: ...
    @property
    @abstractmethod
    def pushes(self) -> int: ...

    @abstractmethod
    def _publish(self, change: Change | Contents, call: NamedCall | None) -> tuple[int, bool]:
        """Makes the change unless the call is a repeat. Returns the version that has it, and whether that is new."""

    @abstractmethod
    def _edit(self, edit: Edit, call: NamedCall | None) -> int | None:
        """As `edit`. Whether the call is a repeat is decided together with its write."""

    @abstractmethod
    def _awaited(self, wait: Wait, number: int, pushes: int, ended: Sequence[int]) -> list[int]:
        """See `WorkerProgress.awaited`. For a barrier, it first tells the others that this worker is there."""

    @abstractmethod
    def _push(self, pushes: Sequence[Push], pulls: Sequence[Pull]) -> None:
        """Each push has one array, which is flat and in host memory."""

    @abstractmethod
    def pull(self, pulls: Sequence[Pull]) -> None: ...
    @abstractmethod
    def _count_all_pushes(self) -> int: ...
    @abstractmethod
    def _save(self, path: str, new_manifest: NewManifest) -> None: ...
    @abstractmethod
    def _close(self, is_leaving: bool) -> None: ...
