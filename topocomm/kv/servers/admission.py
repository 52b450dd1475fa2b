"""How server 0 takes in a new process: as a worker of a run, as the first of a new one, or not at all.

It goes by what it can know: who has joined before, who is alive now, and what the launcher says.
"""

from collections.abc import Callable
from typing import NamedTuple

from topocomm.documents import Field
from topocomm.errors import ArgumentError
from topocomm.kv.cluster import MOST_WORKERS
from topocomm.kv.servers.roster import Roster, WorkerId

_CHOICE = "resume=True to go on with them, or resume=False to start empty. TOPOCOMM_KV_RESUME=1 or 0 does the same"
_APART = "give this job another namespace, or TOPOCOMM_KV_NAMESPACE"


class Arrival(NamedTuple):
    """`job` is a name, a slash and the size. `launcher` names a torchrun, which may restart all the workers."""

    job: str
    rank: int
    size: int
    resume: bool | None
    is_observer: bool
    is_restart: bool
    will_restart: bool
    restarts_all: bool
    has_other_launchers: bool
    launcher: str

    @classmethod
    def parse(cls, field: Field) -> "Arrival":
        size = field["size"].integer(1, MOST_WORKERS)
        flags = (field[name].flag() for name in cls._fields[4:-1])
        found = (
            field["job"].text()[:256],
            field["rank"].integer(0, size - 1),
            size,
            field["resume"].optional(Field.flag),
        )
        return cls(*found, *flags, field["launcher"].text()[:256])  # type: ignore[call-arg,arg-type]


class Decision(NamedTuple):
    """The run that it joins, if not a new one, and whether none of that run's other workers is alive."""

    run: str | None
    is_deserted: bool = False
    empties: bool = False


class Admission:
    def __init__(self, roster: Roster, has_values: bool, namespace: str, arrival: Arrival) -> None:
        self._roster, self._has_values, self._store, self._arrival = (
            roster,
            has_values,
            f"The store {namespace!r}",
            arrival,
        )
        self._name = roster.run_of(arrival.job)
        self._run = run = roster.runs.get(self._name or "")
        if run and len(run.progress.clocks) != arrival.size:
            raise ArgumentError(f"The job has {len(run.progress.clocks)} workers, and not {arrival.size}.")
        self._is_late = bool(run and not run.progress.has_joined[arrival.rank])
        is_relaunched = run and arrival.restarts_all and arrival.launcher in run.launchers
        self._is_restarted = bool(run and (arrival.is_restart or is_relaunched))
        # torchrun starts all the workers again when a machine joins or leaves.
        self._of_other_sizes = {
            name: each
            for name, each in roster.runs.items()
            if each is not run and each.launchers and each.job.partition("/")[0] == arrival.job.partition("/")[0]
        }
        of_run = [who for who in roster.workers if who[0] == self._name]
        self._earlier_life = [who for who in of_run if who[1] == arrival.rank]
        self._peers = [who for who in of_run if who[1] != arrival.rank]

    def doubts(self) -> list[list[WorkerId]]:
        """The groups for which it matters whether any is alive. A worker's open connection does not prove that."""
        if self._is_late or self._is_restarted:
            return [self._earlier_life]
        may_empty = self._arrival.resume is False or (self._arrival.resume is None and not self._has_values)
        return [self._earlier_life, self._peers, self._owners() * may_empty]

    def verdict(self, is_alive: Callable[[WorkerId], bool]) -> Decision:
        arrival, is_deserted = self._arrival, not any(map(is_alive, self._peers))
        if any(map(is_alive, self._earlier_life)):
            raise ArgumentError(
                f"{self._store} has a worker {arrival.rank} of this job already. End that, or {_APART}."
            )
        if self._is_late or self._is_restarted:
            return Decision(self._name, is_deserted)
        if self._run and not is_deserted:
            if arrival.rank in self._run.ended and not arrival.resume:
                raise ArgumentError(
                    f"{self._store} holds an earlier run of this job, and another worker has gone on with that. Pass "
                    "resume=True to do the same. Or end all the workers, and start again with resume=False."
                )
            return Decision(self._name)
        is_resized = any(arrival.launcher in each.launchers for each in self._of_other_sizes.values())
        if arrival.is_observer or arrival.resume or is_resized or not self._roster.is_claimed:
            return Decision(None)
        was_cut_short = any(
            each.process for who, each in self._roster.workers.items() if who[0] in self._of_other_sizes
        )
        if arrival.resume is False and arrival.has_other_launchers and was_cut_short:
            raise ArgumentError(
                f"{self._store} holds this job's values from when it had another size, so this machine may be joining "
                "it. Pass resume=True to go on, or empty the store with `topocomm stores --drop`."
            )
        is_in_use = any(map(is_alive, self._owners()))
        if arrival.resume is False and is_in_use:
            raise ArgumentError(f"{self._store} is in use, so resume=False cannot empty it. End that job, or {_APART}.")
        if arrival.resume is None and (self._has_values or is_in_use):
            whose = "an ended run of this job" if self._run else "another job"
            raise ArgumentError(f"{self._store} holds the values of {whose}. Pass {_CHOICE}. To keep both, {_APART}.")
        return Decision(None, empties=arrival.resume is False)

    def _owners(self) -> list[WorkerId]:
        runs = self._roster.runs
        return [who for who in self._roster.workers if who[0] in runs and not runs[who[0]].is_observer]
