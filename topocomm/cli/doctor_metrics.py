"""The doctor's document in Prometheus' text format."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

_Samples = Iterable[tuple[dict[str, object], float | None]]
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def text(document: dict[str, Any]) -> str:
    lines = []
    for name, meaning, samples in _metrics(document):
        if known := [(labels, value) for labels, value in samples if value is not None]:
            lines += [f"# HELP topocomm_{name} {meaning}", f"# TYPE topocomm_{name} gauge"]
        for labels, value in known:
            listed = ",".join(f'{key}="{str(each).translate(_ESCAPES)}"' for key, each in labels.items())
            lines.append(f"topocomm_{name}{f'{{{listed}}}' * bool(labels)} {value:.12g}")
    return "\n".join(lines) + "\n"


def _metrics(document: dict[str, Any]) -> Iterator[tuple[str, str, _Samples]]:
    ids, machine = document["gpus"], document["topology"] or {"gpus": [], "links": []}

    def pairs(key: str) -> Iterator[tuple[dict[str, object], Any]]:
        for source, row in zip(ids, document[key], strict=True):
            yield from (({"source": source, "target": gpu}, each) for gpu, each in zip(ids, row, strict=True) if each)

    def links(gpu: int, medium: str) -> list[dict[str, Any]]:
        return [each for each in machine["links"] if each["medium"] == medium and f"gpu{gpu}" in each["ends"]]

    ended = datetime.fromisoformat(document["time"]).timestamp()
    yield "doctor_ok", "1 if the doctor has exited with 0.", [({}, document["ok"])]
    yield "doctor_passive", "1 if it has only read NVML.", [({}, document["passive"])]
    yield "doctor_timestamp_seconds", "When it has run.", [({}, ended)]
    counts = Counter[tuple[str, str, str]]()
    for severity in ("problem", "warning"):
        yield f"doctor_{severity}s", f"The number of {severity}s.", [({}, len(found := document[f"{severity}s"]))]
        counts.update((severity, each["kind"], ",".join(map(str, each["gpus"]))) for each in found)
    named = ((dict[str, object](severity=a, kind=b, gpus=c), count) for (a, b, c), count in counts.items())
    yield "doctor_findings", "The problems and warnings of each kind.", named
    keys = ("name", "bus_id", "uuid")
    infos = (({"gpu": each["id"]} | {key: each.get(key) or "" for key in keys}, 1) for each in machine["gpus"])
    yield "gpu_info", "Each GPU that answers.", infos
    slots = {gpu: each for gpu in ids for each in links(gpu, "pcie") if each.get("origin") != "assumed"}
    for key in ("lanes", "generation"):
        yield f"pcie_{key}", f"The {key} of its PCIe link.", (({"gpu": gpu}, each[key]) for gpu, each in slots.items())
    lanes = {
        gpu: sum(each["lanes"] for each in links(gpu, "nvlink"))
        for gpu in ids
        if "nvlink" not in machine["assumptions"]
    }
    yield "nvlink_lanes", "Its NVLink lanes that are up.", (({"gpu": gpu}, count) for gpu, count in lanes.items())
    yield "link_ok", "1 if the link has passed its test.", ((ends, each == "ok") for ends, each in pairs("links"))
    paths = document["paths"].items()
    yield (
        "path_ok",
        "1 if collectives have passed on that path.",
        (({"path": name}, each == "ok") for name, each in paths),
    )
    rates = ((ends, each * 1e9) for ends, each in pairs("bandwidth_gb_per_s"))
    yield "copy_bytes_per_second", "The measured rate of one copy alone.", rates
    times = ((ends, each / 1e6) for ends, each in pairs("latency_us"))
    yield "copy_latency_seconds", "The measured time of a tiny copy.", times
    for way in ("to", "from"):
        rates = (
            ({"gpu": gpu}, each and each * 1e9) for gpu, each in zip(ids, document[f"{way}_host_gb_per_s"], strict=True)
        )
        yield f"{way}_host_bytes_per_second", f"The measured rate of a copy {way} pinned memory.", rates
