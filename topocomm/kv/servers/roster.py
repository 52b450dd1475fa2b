"""What a server knows of a store's workers: their latest writes, and on server 0 the progress of each run."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from topocomm.errors import PeerLostError
from topocomm.kv.progress import COUNTERS, WorkerProgress

# Past these, those that joined first are forgotten.
_MOST_WORKERS, _MOST_RUNS = 65_536, 1024
LOST = "It has lost its values. Another job may have emptied the store, and a server that restarts needs --state."

# The name of the run, and the rank.
WorkerId = tuple[str, int]


@dataclass
class Worker:
    """A rank of a run. Its `life` rises whenever it joins, and requests of an earlier life are refused.

    `committed` is the number of its last write here. That left it with `pushes`, and removed `removed` rows, or was
    skipped. `last_change` has the number of its last change of the catalogue, and the version which that got. It has no
    `process` once that has left.
    """

    process: str
    life: int = 0
    committed: int = 0
    pushes: int = 0
    removed: int | None = 0
    last_change: list[int] = dataclasses.field(default_factory=lambda: [0, 0])
    last_barrier: list[int] | None = None


@dataclass
class Run:
    """One start of a `job`, with the restarts of its workers. It `replaces` the job's run before.

    `attempt` rises whenever a worker comes back and finds all the others gone. `ended` are the ranks that were all
    gone when a late one came. An observer's run neither claims the store nor keeps others from it.
    """

    job: str
    progress: WorkerProgress
    is_observer: bool
    replaces: str | None
    attempt: int = 0
    launchers: list[str] = dataclasses.field(default_factory=list)
    ended: list[int] = dataclasses.field(default_factory=list)


class Roster:
    """`pushes` has the most that each rank has reached in any run, from which a resumed one goes on."""

    def __init__(self, is_alive: Callable[[WorkerId], bool]) -> None:
        self.workers, self.runs, self._is_alive = dict[WorkerId, Worker](), dict[str, Run](), is_alive
        self.pushes, self.is_claimed = dict[int, int](), False

    def worker(self, who: WorkerId, life: int) -> Worker:
        if (found := self.workers.get(who)) is None:
            raise PeerLostError(LOST)
        if life != found.life:
            raise PeerLostError(f"Another process has joined as worker {who[1]}, or this one has joined again.")
        return found

    def run_of(self, job: str) -> str | None:
        return next((name for name, run in self.runs.items() if run.job == job), None)

    def admit(self, who: WorkerId, process: str, life: int, replaces: str | None) -> Worker:
        """A worker of the run before that was only silent must not come back beside its successor."""
        for old in (each for (run, _), each in self.workers.items() if run == replaces) if replaces else ():
            old.process, old.life = "", -1
        worker = self.workers[who] = self.workers.pop(who, Worker(process))
        worker.process, worker.life = process, life
        if len(self.workers) > _MOST_WORKERS:
            del self.workers[next(iter(self.workers))]
        return worker

    def enter_run(self, who: WorkerId, entry: dict[str, Any]) -> None:
        """For a new process, with what `admission` has found out."""
        (name, rank), job = who, entry["job"]
        if name not in self.runs:
            self.runs.pop((before := self.run_of(job)) or "", None)
            self._add_run(name, entry["size"], job=job, is_observer=entry["is_observer"], replaces=before)
        run, self.is_claimed = self.runs[name], self.is_claimed or not entry["is_observer"]
        if entry["is_deserted"] and not run.progress.has_joined[rank]:
            run.ended = np.flatnonzero(run.progress.has_joined).tolist()
        elif entry["is_deserted"]:
            run.attempt += 1
            if entry["restarts_all"]:
                run.progress.counters[...], run.ended = 0, []
        run.ended = [each for each in run.ended if each != rank]
        run.launchers += [entry["launcher"]] * (entry["launcher"] not in ("", *run.launchers))
        last = run.progress.join(rank, entry["will_restart"])
        self.workers[who].last_barrier = last and list(last)

    def to_dict(self) -> dict[str, Any]:
        return {
            "workers": [[*who, dataclasses.asdict(each)] for who, each in self.workers.items()],
            "runs": [
                vars(run) | {"name": name, "progress": run.progress.counters.tolist()}
                for name, run in self.runs.items()
            ],
            "pushes": list(self.pushes.items()),
            "is_claimed": self.is_claimed,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.workers = {(run, rank): Worker(**each) for run, rank, each in saved["workers"]}
        self.pushes, self.is_claimed = dict(saved["pushes"]), saved["is_claimed"]
        for each in map(dict, saved["runs"]):
            counters = each.pop("progress")
            self._add_run(size=len(counters[0]), **each).progress.counters[...] = counters

    def _add_run(self, name: str, size: int, **fields: Any) -> Run:
        progress = WorkerProgress(np.zeros((COUNTERS, size), np.int64), lambda rank: self._is_alive((name, rank)))
        run = self.runs[name] = Run(progress=progress, **fields)
        if len(self.runs) > _MOST_RUNS:
            del self.runs[next(iter(self.runs))]
        return run
