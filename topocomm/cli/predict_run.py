"""Models a job on the best sets of a machine's GPUs, and gives the figures of `topocomm predict`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

from topocomm.cli import verdict
from topocomm.errors import ArgumentError
from topocomm.prediction.picking import Picker
from topocomm.prediction.workloads import Inference, Workload
from topocomm.text import counted, listing
from topocomm.topology.layout import MAX_GPUS
from topocomm.topology.machine import Topology, graph_of
from topocomm.tuning.forecast import LARGE_ALL_REDUCE
from topocomm.tuning.job_forecast import JobForecast, Split, Timing, splits_of

Figures = dict[str, Any]

_VLLM_OWN_BYTES = 8 << 20
_BYPASSED = "On such GPUs, vLLM and SGLang make these all-reduces with their own kernels, and so gain nothing."


@dataclass(frozen=True)
class Baseline:
    """What the user has timed: a step on one GPU, or with a `split` a step of today's job on NCCL."""

    seconds: float
    split: Split | None = None

    def alone(self, today: JobForecast, at_worst: bool = False) -> float | None:
        return today.alone_for(self.split, self.seconds, at_worst) if self.split else self.seconds


def todays_split(workload: Workload, machine: Topology, stages: int | None) -> Split:
    """By default, the widest tensor parallelism that uses all the GPUs."""
    splits = splits_of(workload, machine.gpus)
    if found := [each for each in splits if stages in (None, each.stages)]:
        return found[0]
    gpus = counted(len(machine.gpus), "GPU")
    if not splits:
        raise ArgumentError(f"The model's heads and layers allow no split over {gpus}. Choose fewer with --gpus.")
    choices = listing((each.stages for each in splits), "or")
    raise ArgumentError(f"--pipeline-stages is {stages}, but on {gpus} this job can have only {choices}.")


class Prediction:
    """`tokens` are those of a step on each GPU in training, and on all of them in inference."""

    def __init__(
        self, workload: Workload, today: Topology, baseline: Baseline, is_live: bool, tokens: int | None
    ) -> None:
        self._workload, self._baseline, self._tokens = workload, baseline, tokens
        self._forecast_for = partial(verdict.forecast_for, is_live=is_live)
        self._today = self._on(today)
        if baseline.split and (why := self._today.no_nccl(baseline.split)):
            raise ArgumentError(f"--tokens-per-second is for a job on NCCL, which would not be used: {why}.")
        if not (alone := baseline.alone(self._today)):
            assert baseline.split is not None
            least = self._today.steps(baseline.split, 0).nccl
            raise ArgumentError(
                f"At that rate a step takes {baseline.seconds * 1e3:.3g} ms, but by the model its communication alone "
                f"takes {least * 1e3:.3g} ms. Check --tokens (the batch), --pipeline-stages and --peer-access."
            )
        self.alone = alone

    def of(self, machine: Topology, algorithms: Sequence[str]) -> tuple[Figures, list[str]]:
        """The document's figures for today's machine or a larger one, and the verdict in words."""
        job, todays = self._today if machine == self._today.machine else self._on(machine), self._baseline.split
        sets, workload = self._best_sets(machine), self._workload
        main = todays if todays and job is self._today else sets[-1] if sets else todays_split(workload, machine, None)
        row, has_nccl_calls = self._expected(job, main), main.per_stage > 1 and not job.no_nccl(main)
        gains, assumption = (
            (self._gains(job, main), self._main_assumption(job, main)) if has_nccl_calls else (None, None)
        )
        is_bypassed = gains is not None and self._may_bypass_nccl(job, main)
        gains = gains.from_none() if gains and is_bypassed else gains
        sentences = ["topocomm will not help here: a pipeline makes no collectives, and its sends stay with NCCL."]
        if main.per_stage > 1:
            calls, why = job.explained(main), job.no_nccl(main)
            sentences = [verdict.headline(job.explain(main.groups[0], LARGE_ALL_REDUCE))]
            sentences += (
                gains.sentences(calls, "topocomm makes this job") if gains else [f"NCCL will not be used: {why}."]
            )
            sentences += [_BYPASSED] * is_bypassed
        before = (
            [self._expected(self._today, each) for each in self._best_sets(self._today.machine)]
            if job is not self._today
            else None
        )
        splits = splits_of(workload, machine.gpus) if workload.is_inference else []
        return {
            "tensor_parallel_counts": list(filter(workload.fits, range(1, MAX_GPUS + 1))) if splits else None,
            "today": todays and self._expected(self._today, todays),
            "verdict": {"job": row, **(gains.to_dict() if gains else {})},
            "main_assumption": assumption and assumption.to_dict(),
            "expected_gb_per_s": row["expected_gb_per_s"],
            "expected": [self._expected(job, each) for each in sets],
            "splits": [self._expected(job, each) for each in splits],
            "before": before,
            "rows": [row for each in sets for row in self._by_algorithm(job, each, algorithms)],
        }, sentences + [str(assumption)] * bool(assumption)

    def _on(self, machine: Topology) -> JobForecast:
        return JobForecast(self._workload, machine, self._forecast_for)

    def _best_sets(self, machine: Topology) -> list[Split]:
        """For each number of GPUs that the job can use in one stage."""
        picker, most = Picker(machine), len(machine.gpus)
        counts = {*range(2, min(most, 9)), *range(10, min(most, 17), 2), *range(24, most, 8), most} - {1}
        return [Split(picker.pick(count).gpus) for count in sorted(counts) if self._workload.fits(count)]

    def _expected(self, job: JobForecast, split: Split) -> Figures:
        own, has_nccl = self._figures(job, split, job.library("topocomm")), not job.no_nccl(split)
        large = job.explain(split.groups[0], LARGE_ALL_REDUCE) if split.per_stage > 1 else None
        return {
            "count": len(split.gpus),
            "gpus": list(split.gpus),
            "tensor_parallel": split.per_stage if self._workload.is_inference else 1,
            "pipeline_stages": split.stages,
            **own,
            "expected_gb_per_s": large and large.gb_per_s,
            "uses_measured_times": any(each.time.origin != "modelled" for each in job.explained(split)),
            "nccl": self._figures(job, split, job.library("nccl")) if has_nccl else None,
            "nccl_tuned": self._figures(job, split, job.library("tuned")) if has_nccl else None,
        }

    def _by_algorithm(self, job: JobForecast, split: Split, algorithms: Sequence[str]) -> list[Figures]:
        gpus = {"count": len(split.gpus), "gpus": list(split.gpus)}
        return [gpus | {"algorithm": each} | self._figures(job, split, job.algorithm(each)) for each in algorithms]

    def _may_bypass_nccl(self, job: JobForecast, split: Split) -> bool:
        """vLLM's own all-reduce serves two peers, or up to eight GPUs that NVLink joins all to all."""
        graph, pairs = graph_of(job.machine), list(combinations(split.groups[0], 2))
        is_small = isinstance(self._workload, Inference) and self._workload.activation_bytes < _VLLM_OWN_BYTES
        is_joined = all(graph.is_direct(*two) and (len(pairs) == 1 or graph.lanes(*two)) for two in pairs)
        return is_small and is_joined and split.per_stage in (2, 4, 6, 8)

    def _gains(self, job: JobForecast, split: Split) -> verdict.Gains:
        at_worst = job.steps(split, self._baseline.alone(self._today, at_worst=True) or self.alone, at_worst=True)
        return verdict.Gains.of([job.steps(split, self.alone)], [at_worst])

    def _main_assumption(self, job: JobForecast, split: Split) -> verdict.MainAssumption | None:
        def gain_of(other: JobForecast) -> float | None:
            # What the user has timed stays as it is, whatever the machine turns out to be.
            if not (alone := self._baseline.alone(other) if is_todays else self.alone):
                return None
            return (steps := other.steps(split, alone)).nccl / steps.topocomm

        is_todays, used = job is self._today and split == self._baseline.split, job.machine.select(split.gpus)
        return verdict.main_assumption(used, lambda other: gain_of(self._on(other)), gain_of(job) or 1, "for this job")

    def _figures(self, job: JobForecast, split: Split, timing: Timing) -> Figures:
        step, count, workload = job.step(split, self.alone, timing), split.per_stage, self._workload
        tokens = self._tokens and self._tokens * (1 if workload.is_inference else count)
        return {
            "step_ms": round(step.seconds * 1e3, 3),
            "communication_ms": round(step.communication_seconds * 1e3, 3),
            "idle": round(1 - workload.computing(len(split.gpus), self.alone) / step.seconds, 4),
            "speedup": round(workload.speedup(count, self.alone, step.seconds), 3),
            "tokens_per_second": tokens and float(f"{tokens / step.seconds:.6g}"),
        }
