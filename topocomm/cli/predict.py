"""`topocomm predict`: its flags. predict_run.py does the work."""

import os
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from topocomm.cli import options, output
from topocomm.cli.options import flag
from topocomm.errors import ArgumentError
from topocomm.text import check_choice, listing, parse_size

if TYPE_CHECKING:
    from topocomm.prediction.language_models import LanguageModel
    from topocomm.prediction.training import Tensor

_COMPARED = ("tree", "ring", "direct", "ps", "nccl")
_ITEMSIZES = {"float32": 4, "float16": 2, "bfloat16": 2}
_WORKLOADS, _TOKENS = ("ddp", "fsdp", "decode", "prefill"), {"decode": 1, "prefill": 2048}
_MODELS = "A config.json or its folder, or llama-7b, resnet50, vgg16, inception-v3, alexnet or transformer."
_LLAMA = re.compile(r"(llama[-_]?2?[-_]?)?7b", re.IGNORECASE)


@options.with_machine_flags
def predict(
    flags: options.MachineFlags,
    source: options.SourceArgument = None,
    model: Annotated[str | None, flag("PATH|NAME", _MODELS)] = None,
    tokens_per_second: Annotated[
        float | None, flag("N", "What the job reaches today, with NCCL on these GPUs.")
    ] = None,
    step_ms: Annotated[float | None, flag("MS", "Or: one step on one GPU, without communication.")] = None,
    pipeline_stages: Annotated[int | None, flag("N", "Of today's job. Default: as few as the heads allow.")] = None,
    workload: Annotated[str | None, flag("|".join(_WORKLOADS), "Default: decode for a config.json.")] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, max=1 << 24, help="In a step. Default: 1 for decode, 2048 for prefill.")
    ] = None,
    gradients: Annotated[str | None, flag("SIZES|FILE", "Bytes of each tensor, from the first layer: 4M,16K.")] = None,
    dtype: Annotated[
        str | None, flag("TYPE", "Of what is sent. Default: a language model's own, else float32.")
    ] = None,
    bucket: Annotated[str, typer.Option(metavar="SIZE", help="Gradients are fused up to this size.")] = "25M",
    overlap: Annotated[bool, typer.Option(help="Communicate while computing, in training.")] = True,
    algorithm: Annotated[str, typer.Option(metavar="A,B", help="Those to compare.")] = ",".join(_COMPARED),
    add_gpus: Annotated[int, typer.Option(metavar="N", min=0, help="As if there were N more cards.")] = 0,
    bridge: Annotated[str | None, typer.Option(metavar="0-1,2-3", help="As if NVLink bridges joined these.")] = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Model how fast your training or inference runs, from 2 GPUs to all, with topocomm and with NCCL."""
    from topocomm.cli import predict_report, predict_run
    from topocomm.config import ALGORITHMS
    from topocomm.prediction import training, workloads
    from topocomm.topology import upgrades
    from topocomm.topology.machine import layout_of

    _check_timing(tokens_per_second, step_ms, pipeline_stages)
    algorithms = list(dict.fromkeys(name.strip() for name in algorithm.split(",")))
    for name in algorithms:
        check_choice("algorithm", name, ALGORITHMS)
    shape = _language_model(model, gradients)
    usual = "ddp" if not shape else "fsdp" if step_ms and _LLAMA.fullmatch(model or "") else "decode"
    check_choice("workload", workload := workload or usual, _WORKLOADS)
    own_type = "float32" if not shape else shape.dtype if shape.dtype in _ITEMSIZES else "bfloat16"
    check_choice("type", dtype := dtype or own_type, tuple(_ITEMSIZES))
    if workload != "ddp" and not shape:
        raise ArgumentError(f"--workload {workload} needs a model's layers. Pass its config.json as --model.")
    if workload not in _TOKENS and shape and shape.why_no_tensors:
        raise ArgumentError(f"{model} does not give the sizes of its gradients. {shape.why_no_tensors}")
    if tokens_per_second and not (tokens or workload in _TOKENS):
        raise ArgumentError("In training, --tokens-per-second needs --tokens: those of one step on each GPU.")
    is_batch_given = tokens is not None
    itemsize, tokens = _ITEMSIZES[dtype], tokens or _TOKENS.get(workload)
    tensors = shape.tensors(itemsize) if shape else _tensors(model, gradients, itemsize)
    buckets = training.buckets(tensors, parse_size(bucket), overlap)
    job: workloads.Workload = workloads.DataParallel(buckets)
    if shape and workload == "fsdp":
        job = workloads.FullySharded(shape, itemsize, overlap)
    elif shape and tokens and workload in _TOKENS:
        job = workloads.Inference(shape, itemsize, tokens, tokens if workload == "decode" else 1)

    today = (flags := flags.with_source(source)).load_with_known_faults()
    machine = upgrades.with_more_gpus(today, add_gpus)
    if bridge is not None:
        machine = upgrades.with_bridges(machine, _pairs(bridge))
    if len(machine.gpus) < 2:
        raise ArgumentError("One GPU has nothing to communicate. To see what more would bring, pass --add-gpus.")
    baseline = predict_run.Baseline((step_ms or 0) / 1e3)
    if tokens and tokens_per_second:
        seconds = tokens * (1 if job.is_inference else len(today.gpus)) / tokens_per_second
        baseline = predict_run.Baseline(seconds, predict_run.todays_split(job, today, pipeline_stages))
    prediction = predict_run.Prediction(job, today, baseline, flags.is_live, tokens)
    figures, sentences = prediction.of(machine, algorithms)
    document: dict[str, Any] = {
        "format": "topocomm.predict",
        "version": 1,
        "origin": "modelled",
        "topology": machine.name,
        "model": model,
        "workload": workload,
        "tokens": tokens,
        "dtype": dtype,
        "gradient_bytes": None if shape and shape.why_no_tensors else sum(tensor.nbytes for tensor in tensors),
        "buckets": len(buckets),
        "overlap": overlap and not job.is_inference,
        "step_ms": step_ms or round(prediction.alone * 1e3, 3),
        **figures,
        "assumptions": list(layout_of(machine).assumptions.values()),
        "warnings": list(layout_of(machine).warnings),
    }
    if as_json:
        output.write(output.as_json(document), None)
    else:
        output.show(predict_report.report(document, shape, layout_of(machine), sentences, is_batch_given))


def _check_timing(tokens_per_second: float | None, step_ms: float | None, stages: int | None) -> None:
    if (tokens_per_second is None) == (step_ms is None):
        raise ArgumentError("Pass either --tokens-per-second, as the job runs today, or --step-ms, on one GPU.")
    for name, value in (("--tokens-per-second", tokens_per_second), ("--step-ms", step_ms)):
        if value is not None and not 1e-6 <= value <= 1e12:
            raise ArgumentError(f"{name} is {value}. It must be a number from 1e-6 to 1e12.")
    if stages is not None and tokens_per_second is None:
        raise ArgumentError("--pipeline-stages says how the job of --tokens-per-second is split, and needs that flag.")


def _language_model(model: str | None, gradients: str | None) -> "LanguageModel | None":
    from topocomm.prediction import language_models
    from topocomm.prediction.networks import NETWORKS
    from topocomm.prediction.training import network_named

    if (model is None) == (gradients is None):
        raise ArgumentError("Pass either --model or --gradients.")
    if model is None or network_named(model):
        return None
    if _LLAMA.fullmatch(model):
        return language_models.llama_7b()
    if not model or not os.path.exists(os.path.expanduser(model)):
        raise ArgumentError(
            f"The model {model[:200]!r} is not known, and is no file or folder. Pass its config.json, or "
            f"choose {listing(['llama-7b', *NETWORKS], 'or')}."
        )
    return language_models.read(model)


def _tensors(model: str | None, gradients: str | None, itemsize: int) -> "list[Tensor]":
    from topocomm.cli import gradient_sizes
    from topocomm.prediction.training import Tensor, tensors_of

    if gradients is None:
        return tensors_of(model or "", itemsize)
    # Nothing is known of the layers, so each is taken to compute in proportion to its size.
    return [Tensor(size, size) for size in gradient_sizes.read(gradients)]


def _pairs(text: str) -> list[tuple[int, int]]:
    matches = [re.fullmatch(r"\s*(\d{1,4})-(\d{1,4})\s*", part) for part in text.split(",")]
    if not all(matches):
        raise ArgumentError(f"--bridge is {text!r}. Name pairs of GPUs, as in 0-1,2-3.")
    return [(int(match[1]), int(match[2])) for match in matches if match]
