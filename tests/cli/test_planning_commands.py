import json
from xml.etree import ElementTree

import pytest

from tests.support.commands import command, succeeded
from tests.support.values import COLLECTIVES

FRAGMENT = ("--topology", "dgx1-v100", "--gpus", "0,1,2,4,5")


def test_plan_compares_every_algorithm_and_names_the_bottleneck():
    text = succeeded(command("plan", *FRAGMENT, "--size", "64M"))
    for word in ("Modelled", "kl", "backtrack", "packing", "ring", "direct", "ps", "nccl", "bottleneck", "No trees"):
        assert word in text
    plan = json.loads(succeeded(command("plan", *FRAGMENT, "--size", "64M", "--json")))
    times = {each["algorithm"]: each["predicted_us"] for each in plan["algorithms"]}
    assert plan["predicted_us"] == min(times[name] for name in ("kl", "backtrack", "packing")) < times["nccl"]


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("gpus", ["3", "0,5,6"])
def test_every_collective_is_shown_in_every_format(collective, gpus):
    flags = ("plan", "--topology", "dgx1-v100", "--gpus", gpus, "--collective", collective)
    assert collective in succeeded(command(*flags))
    assert sum(tree["share"] for tree in json.loads(succeeded(command(*flags, "--json")))["trees"]) == pytest.approx(1)
    for algorithm in ("tree", "nccl"):
        assert ElementTree.fromstring(
            succeeded(command(*flags, "--format", "svg", "--algorithm", algorithm))
        ).tag.endswith("svg")


def test_the_trace_ends_at_the_predicted_time(tmp_path):
    plan = json.loads(succeeded(command("plan", *FRAGMENT, "--size", "64M", "--json", "--trace", tmp_path / "t.json")))
    trace = json.loads((tmp_path / "t.json").read_text())
    assert trace["origin"] == "modelled"
    ends = [event["ts"] + event["dur"] for event in trace["traceEvents"] if event["ph"] == "X"]
    assert max(ends) == pytest.approx(plan["predicted_us"], abs=0.02)


def test_pick_prints_only_the_value_on_standard_output():
    assert succeeded(command("pick", "-n", "2", "--topology", "bridged-pairs", "--among", "1-3")) == "2,3\n"


def test_pick_prints_uuids_on_a_live_machine():
    live = {"machine": "bridged-pairs", "flags": ["--shuffle"]}
    uuids = [gpu["uuid"] for gpu in json.loads(succeeded(command("topo", "--json", **live)))["gpus"]]
    assert succeeded(command("pick", "-n", "2", "--among", "1-3", **live)).split() == [",".join(uuids[2:])]


def speedups(*flags):
    document = json.loads(succeeded(command("predict", "--step-ms", "30", "--algorithm", "tree", "--json", *flags)))
    assert document["origin"] == "modelled"
    return {row["count"]: row["speedup"] for row in document["rows"]}


def test_predict_answers_whether_a_bridge_or_more_cards_would_pay_off():
    box = ("--topology", "pcie-no-p2p", "--gpu-model", "rtx3090", "--model", "vgg16")
    today = speedups(*box)
    assert list(today) == [2, 3, 4]
    assert 1 < today[2] < speedups(*box, "--bridge", "0-1")[2] < 2
    assert today[4] < speedups(*box, "--add-gpus", "2")[6] < 1.5 * today[4]
    assert speedups(*box, "--no-overlap")[4] < today[4] < speedups(*box, "--dtype", "float16")[4]


def test_predict_reads_gradient_sizes_from_a_list_or_a_file(tmp_path):
    (tmp_path / "sizes.txt").write_bytes("# bytes\r\n100 MiB\r\n4096\r\n".encode("utf-16"))
    machine = ("--topology", "desktop-pair", "--gradients")
    assert speedups(*machine, "100M,4K") == speedups(*machine, tmp_path / "sizes.txt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("pick", "-n", "9", "--topology", "dgx1-v100"), "Cannot pick 9 GPUs from 8"),
        (("pick", "-n", "3", "--topology", "bridged-pairs", "--links", "nvlink"), "NVLink connects no 3"),
        (("predict", "--step-ms", "1", *FRAGMENT), "either --model or --gradients"),
        (("predict", "--step-ms", "0", "--model", "vgg16", *FRAGMENT), "--step-ms is 0"),
        (("predict", "--step-ms", "1", "--model", "bert", *FRAGMENT), "choose llama-7b, resnet50"),
        (("predict", "--step-ms", "1", "--model", "vgg16", "--bridge", "0-1", *FRAGMENT), "has NVLink already"),
        (("plan", *FRAGMENT, "--algorithm", "nccl", "--trace", "t.json"), "no trace"),
    ],
)
def test_bad_flags_are_named(arguments, message):
    process = command(*arguments)
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr
