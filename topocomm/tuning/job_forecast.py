"""What a whole job can expect on a machine: the time of its step with topocomm, and with NCCL by default and tuned."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from topocomm.collectives import Collective
from topocomm.prediction.chooser import demand_of, plan
from topocomm.prediction.training import StepTime
from topocomm.prediction.workloads import Inference, Workload
from topocomm.topology.machine import Topology
from topocomm.tuning.candidates import Subject
from topocomm.tuning.explanation import Explanation, Seconds
from topocomm.tuning.selector import Selector

_BISECTIONS = 40


class Split(NamedTuple):
    """These GPUs as a pipeline. Each stage has as many neighbours, which make their collectives together."""

    gpus: tuple[int, ...]
    stages: int = 1

    @property
    def per_stage(self) -> int:
        return len(self.gpus) // self.stages

    @property
    def groups(self) -> list[tuple[int, ...]]:
        return [self.gpus[at : at + self.per_stage] for at in range(0, len(self.gpus), self.per_stage)]


# The seconds of a call among some GPUs.
Timing = Callable[[tuple[int, ...], Subject], float]


class JobForecast:
    """`alone` is always the seconds of a step on one GPU."""

    def __init__(self, workload: Workload, machine: Topology, forecast_for: Callable[[Topology], Selector]) -> None:
        self.workload, self.machine = workload, machine
        self._selector = cache(lambda gpus: forecast_for(machine.select(gpus)))
        self._explained: dict[tuple[tuple[int, ...], Subject], Explanation] = {}
        self._send_seconds = cache(self._modelled_send)

    def explain(self, gpus: tuple[int, ...], subject: Subject) -> Explanation:
        if (gpus, subject) not in self._explained:
            self._explained[gpus, subject] = Explanation(self._selector(gpus), subject)
        return self._explained[gpus, subject]

    def explained(self, split: Split) -> list[Explanation]:
        """The calls that its steps so far have made."""
        return [each for (gpus, _), each in self._explained.items() if gpus in split.groups]

    def no_nccl(self, split: Split) -> str | None:
        return next(filter(None, (self._selector(each).paths.no_nccl for each in split.groups if each[1:])), None)

    def library(self, name: str, at_worst: bool = False) -> Timing:
        """`name` is a field of `Seconds`."""
        return lambda gpus, subject: float(getattr(self.explain(gpus, subject).seconds(at_worst), name))

    def algorithm(self, name: str) -> Timing:
        @cache
        def seconds(gpus: tuple[int, ...], subject: Subject) -> float:
            demand = demand_of(self.machine.select(gpus), subject.collective)
            return self._selector(gpus).programs.chooser.plan(name, demand, subject.nbytes).seconds or 0

        return seconds

    def step(self, split: Split, alone: float, timing: Timing) -> StepTime:
        """Of one batch, which passes through the stages in turn. Each has an equal part of the layers."""

        def of_group(gpus: tuple[int, ...]) -> StepTime:
            def seconds(collective: Collective, nbytes: int) -> float:
                return timing(gpus, Subject(collective, nbytes)) if len(gpus) > 1 else 0

            return self.workload.step(len(gpus), alone, seconds)

        sends = sum(self._send_seconds(one[0], other[0]) for one, other in pairwise(split.groups))
        return StepTime(*(fmean(each) + sends for each in zip(*map(of_group, split.groups), strict=True)))

    def steps(self, split: Split, alone: float, at_worst: bool = False) -> Seconds:
        return Seconds(*(self.step(split, alone, self.library(each, at_worst)).seconds for each in Seconds._fields))

    def alone_for(self, split: Split, seconds: float, at_worst: bool = False) -> float | None:
        """What makes a step take that long with NCCL. None if its communication takes longer by itself."""
        timing, low, high = self.library("nccl", at_worst), 0.0, seconds * len(split.gpus)
        if self.step(split, low, timing).seconds >= seconds:
            return None
        for _ in range(_BISECTIONS):
            is_short = self.step(split, middle := (low + high) / 2, timing).seconds < seconds
            low, high = (middle, high) if is_short else (low, middle)
        return high

    def _modelled_send(self, source: int, target: int) -> float:
        """Sends always go to NCCL."""
        assert isinstance(self.workload, Inference)
        two, nbytes = self.machine.select([source, target]), self.workload.activation_bytes
        return plan(two, "nccl", nbytes=nbytes, collective=Collective.BROADCAST).seconds or 0


def splits_of(workload: Workload, gpus: Sequence[int]) -> list[Split]:
    """Each way in which the job can use all these GPUs, from the fewest stages to the most."""
    most = min(len(gpus), len(workload.model.layers)) if isinstance(workload, Inference) else 1
    found = (Split(tuple(gpus), stages) for stages in range(1, most + 1) if len(gpus) % stages == 0)
    return [each for each in found if workload.fits(each.per_stage)]
