import json

import pytest

from tests.support.commands import command, succeeded


def write_trace(folder, rank, starts, head=None, machine="a", **details):
    events = [
        {"name": "all_reduce", "ph": "X", "pid": rank, "ts": start, "dur": length, "args": {"bytes": 8, **details}}
        for start, length in starts
    ]
    if head is None:
        head = {"machine": machine, "group": {"id": "x", "name": "\x1b[2J", "ranks": [0, 1]}}
        for number, each in enumerate(events):
            each["args"]["number"] = number
    document = {"format": "topocomm.trace", "version": 1, **head, "traceEvents": events}
    (folder / f"rank{rank}-1-0.json").write_text(json.dumps(document))


def report(folder):
    return json.loads(succeeded(command("report", folder, "--json")))


def test_across_machines_the_clocks_are_not_compared(tmp_path):
    write_trace(tmp_path, 0, [(9e6, 500), (9e6 + 600, 500)])
    write_trace(tmp_path, 1, [(490, 10), (1090, 10)], machine="b")
    assert report(tmp_path)["late_ranks"] == [1]


def test_ranks_that_take_turns_are_not_blamed(tmp_path):
    write_trace(tmp_path, 0, [(0, 500), (990, 10)])
    write_trace(tmp_path, 1, [(490, 10), (500, 500)])
    assert "No rank is clearly later" in succeeded(command("report", tmp_path))


def test_a_failed_call_names_who_never_came_and_names_stay_text(tmp_path):
    write_trace(tmp_path, 0, [(0, 500)], error="CollectiveTimeoutError")
    text = " ".join(succeeded(command("report", tmp_path)).split())
    assert "#0 of \\x1b[2J failed with CollectiveTimeoutError. There is no trace of that call from rank 1." in text


def test_a_trace_without_groups_or_paths_is_read(tmp_path):
    write_trace(tmp_path, 0, [(0, 500), (600, 100)], head={})
    assert [(row["calls"], row["seconds"], row["path"]) for row in report(tmp_path)["calls"]] == [(2, 6e-4, None)]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda text: text[:-5], "rank0-1-0.json is cut off"),
        (lambda text: text.replace("500", '"x"'), "traceEvents[0].dur"),
        (lambda _: "[]", "has no traced calls"),
    ],
)
def test_a_damaged_trace_is_named(tmp_path, change, why):
    write_trace(tmp_path, 0, [(0, 500)])
    (file := tmp_path / "rank0-1-0.json").write_text(change(file.read_text()))
    process = command("report", tmp_path)
    assert (process.returncode, why in process.stderr) == (2, True)
