"""The modelled time of one step of a job, from the time of its collectives and that of the step on one GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from topocomm.collectives import Collective
from topocomm.prediction import training
from topocomm.prediction.language_models import LanguageModel
from topocomm.prediction.training import BACKWARD_SHARE, Bucket, StepTime

# The seconds of a collective of this many bytes.
CallTime = Callable[[Collective, int], float]


class Workload(Protocol):
    is_inference: ClassVar[bool]

    def fits(self, gpus: int) -> bool: ...

    def step(self, gpus: int, alone: float, seconds: CallTime) -> StepTime: ...

    def computing(self, gpus: int, alone: float) -> float:
        """The seconds of a step in which a GPU computes."""

    def speedup(self, gpus: int, alone: float, step: float) -> float: ...


class _Training:
    """Each GPU has a batch of its own, so more GPUs do more in a step."""

    is_inference: ClassVar[bool] = False

    def fits(self, gpus: int) -> bool:
        return True

    def computing(self, gpus: int, alone: float) -> float:
        return alone

    def speedup(self, gpus: int, alone: float, step: float) -> float:
        return gpus * alone / step


@dataclass(frozen=True)
class DataParallel(_Training):
    buckets: Sequence[Bucket]

    def step(self, gpus: int, alone: float, seconds: CallTime) -> StepTime:
        return training.step_time(self.buckets, alone, lambda nbytes: seconds(Collective.ALL_REDUCE, nbytes))


@dataclass(frozen=True)
class FullySharded(_Training):
    """FSDP: each layer is gathered for either pass while the one before it computes, and its gradients are scattered.

    The tensors outside the layers are gathered once, and scattered last. Collectives run one at a time.
    """

    model: LanguageModel
    itemsize: int
    overlaps: bool

    def step(self, gpus: int, alone: float, seconds: CallTime) -> StepTime:
        (gather, outer_gather), (scatter, outer_scatter) = (
            [seconds(each, part * self.itemsize) for part in (self.model.layer_parameters, self.model.outer_parameters)]
            for each in (Collective.ALL_GATHER, Collective.REDUCE_SCATTER)
        )
        layers = len(self.model.layers)
        busy = outer_gather + outer_scatter + layers * (2 * gather + scatter)
        if not self.overlaps:
            return StepTime(alone + busy, busy)
        forward, backward = (share * alone / layers for share in (1 - BACKWARD_SHARE, BACKWARD_SHARE))
        # Each layer's computing, and the scatter that follows it.
        passes = [*[(forward, 0.0)] * layers, *[(backward, scatter)] * layers]
        links_free = gathered = outer_gather + gather
        computed = 0.0
        for number, (computing, scattering) in enumerate(passes, 1):
            start = max(computed, gathered)
            if number < len(passes):
                links_free = gathered = max(links_free, start) + gather
            computed = start + computing
            if scattering:
                links_free = max(links_free, computed) + scattering
        return StepTime(links_free + outer_scatter, busy)


@dataclass(frozen=True)
class Inference:
    """Tensor parallelism: the GPUs split each layer, and wait for two all-reduces in it and one at the start.

    The step has `tokens`, and ends by gathering the logits of `sampled` of them.
    """

    is_inference: ClassVar[bool] = True
    model: LanguageModel
    itemsize: int
    tokens: int
    sampled: int

    @property
    def activation_bytes(self) -> int:
        return self.tokens * self.model.width * self.itemsize

    def fits(self, gpus: int) -> bool:
        return self.model.allows(gpus)

    def step(self, gpus: int, alone: float, seconds: CallTime) -> StepTime:
        model = self.model
        busy = (2 * len(model.layers) + 1) * seconds(Collective.ALL_REDUCE, self.activation_bytes)
        busy += seconds(Collective.ALL_GATHER, self.sampled * model.vocabulary * self.itemsize)
        return StepTime(self.computing(gpus, alone) + busy, busy)

    def computing(self, gpus: int, alone: float) -> float:
        return alone / gpus

    def speedup(self, gpus: int, alone: float, step: float) -> float:
        return alone / step
