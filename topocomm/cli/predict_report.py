"""The document of `topocomm predict`, as text."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from rich.console import RenderableType

from topocomm.cli import output
from topocomm.cli.drawing import terminal
from topocomm.cli.predict_run import Figures
from topocomm.prediction.language_models import LanguageModel
from topocomm.text import counted, format_size, listing, printable, ranges
from topocomm.topology.layout import Layout

_WORKLOADS = {
    "ddp": "data-parallel training",
    "fsdp": "training under FSDP",
    "decode": "decoding",
    "prefill": "prefill",
}


def report(
    document: dict[str, Any], model: LanguageModel | None, layout: Layout, verdict: Iterable[str], is_batch_given: bool
) -> Iterator[RenderableType]:
    splits, before = document["splits"], document["before"]
    size = (
        f"{counted(document['tokens'], 'token')} a step"
        if splits
        else f"{format_size(document['gradient_bytes'])} of gradients"
    )
    name = model.name if model else document["model"] or "Your model"
    yield printable(f"{name} on {layout.name}, {_WORKLOADS[document['workload']]}: {size}, in {document['dtype']}")
    if model and splits:
        yield _heads(model, document["tensor_parallel_counts"])
    yield _baseline(document, bool(splits))
    if document["today"] and document["workload"] == "decode" and not is_batch_given:
        yield "That is for one request at a time. If it is a server's total, pass the number of requests as --tokens."
    main = document["verdict"]["job"]
    yield f"\nOn {_described(main, bool(splits))}{', after the change' * (before is not None)}:"
    yield from verdict
    yield _step(main)
    rows = [each for each in document["expected"] if each["count"] < len(layout.gpus) or not splits] + splits
    basis = " from measured calls" * any(each["uses_measured_times"] for each in rows)
    if splits:
        yield f"\nModelled{basis}: tokens each second, if the model fits in those GPUs.\n"
    else:
        yield f"\nModelled{basis}: the speed-up over one GPU, and the share of each step that the GPUs are idle.\n"
    has_pipelines = any(each["pipeline_stages"] > 1 for each in rows)
    # A decoding step reads all the weights whatever its batch, so a batch that is cut up for the stages gains nothing.
    can_fill = has_pipelines and document["workload"] == "prefill"
    yield _table(rows, before, bool(splits), can_fill)
    if has_pipelines:
        yield ""
        yield from _comparison(rows, can_fill)
    if before is not None:
        was, now = (max([1, *(each["speedup"] for each in outcome)]) for outcome in (before, document["expected"]))
        yield f"\nThe change takes the best speed-up over one GPU from {was:.2f}x to {now:.2f}x."
    if lines := [list(each) for _, each in groupby(document["rows"], lambda row: row["count"])]:
        yield "\nThe same by the model alone, with one algorithm for every call:\n"
        cells = ([str(line[0]["count"]), *(_cell(each, bool(splits)) for each in line)] for line in lines)
        yield output.table(["GPUs", *(each["algorithm"] for each in lines[0])], cells)
    yield from terminal.section("Warnings", list(layout.warnings))
    yield from terminal.assumptions(layout)


def _heads(model: LanguageModel, counts: Sequence[int]) -> str:
    grouped = f", in {counted(model.kv_heads, 'group')}," * (model.kv_heads < model.heads)
    allowed = f"tensor parallelism on {listing(counts[1:], 'or')} GPUs" if counts[1:] else "no tensor parallelism"
    return f"It has {counted(len(model.layers), 'layer')}. Its {model.heads} heads{grouped} allow {allowed}."


def _baseline(document: dict[str, Any], is_inference: bool) -> str:
    if not (today := document["today"]):
        return f"A step takes {document['step_ms']:g} ms on one GPU."
    rate = today["nccl"]["tokens_per_second"]
    text = f"Today's {rate:g} tokens/s are taken to be NCCL's, on {_described(today, is_inference)}."
    return text + " Change that with --pipeline-stages." * bool(today["tensor_parallel"] > 1)


def _described(row: Figures, is_inference: bool) -> str:
    gpus, stages = counted(row["count"], "GPU"), row["pipeline_stages"]
    if not is_inference or row["count"] == 1:
        return gpus
    if stages == 1:
        return f"{gpus} with tensor parallelism"
    return f"{gpus} as a pipeline" + f" of {stages} tensor-parallel stages" * bool(stages < row["count"])


def _step(row: Figures) -> str:
    with_nccl = f" With NCCL's defaults, it takes {row['nccl']['step_ms']:.1f} ms." if row["nccl"] else ""
    return (
        f"A modelled step takes {row['step_ms']:.1f} ms, and communicates for {row['communication_ms']:.1f}.{with_nccl}"
    )


def _comparison(rows: Sequence[Figures], can_fill: bool) -> Iterator[str]:
    fastest = _described(max(rows, key=lambda row: row["tokens_per_second"]), True)
    if can_fill:
        yield f"For one prompt at a time, the fastest is {fastest}."
        busiest = _described(max(rows, key=_with_full_pipeline), True)
        yield f"With a prompt in every stage, as in the last column, it is {busiest}."
    else:
        yield f"The fastest is {fastest}. More stages make room for a larger model, but do not decode it faster."


def _with_full_pipeline(row: Figures) -> float:
    return float(row["tokens_per_second"] * row["pipeline_stages"])


def _table(
    rows: Sequence[Figures], before: Sequence[Figures] | None, is_inference: bool, can_fill: bool
) -> RenderableType:
    earlier = {each["count"]: each for each in before or ()}

    def cells(row: Figures) -> dict[str, str]:
        found = {"GPUs": str(row["count"]), "Best set": ranges(row["gpus"])}
        if is_inference:
            found |= {"Tensor-parallel": str(row["tensor_parallel"]), "Stages": str(row["pipeline_stages"])}
        if before is not None:
            found["Before"] = _cell(earlier.get(row["count"]) if row["pipeline_stages"] == 1 else None, is_inference)
        libraries = {"topocomm": row, "NCCL": row["nccl"], "NCCL tuned": row["nccl_tuned"]}
        found |= {name: _cell(each, is_inference) for name, each in libraries.items()}
        if can_fill:
            found["Full pipeline"] = _rate(_with_full_pipeline(row))
        return found

    return output.table(list(cells(rows[0])), (list(cells(each).values()) for each in rows))


def _cell(row: Figures | None, is_inference: bool) -> str:
    if not row:
        return "-"
    return _rate(row["tokens_per_second"]) if is_inference else f"{row['speedup']:.2f}x {row['idle']:4.0%}"


def _rate(tokens: float) -> str:
    return f"{tokens:,.{0 if tokens >= 1000 else 1 if tokens >= 1 else 3}f}"
