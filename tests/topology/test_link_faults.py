from itertools import combinations

import pytest

from tests.support.commands import matrix_text
from tests.support.topologies import load, matrix, with_lanes
from topocomm import Topology
from topocomm.topology.link_faults import lost_lanes
from topocomm.topology.machine import graph_of, layout_of
from topocomm.topology.presets import PRESETS


def faults(machine):
    return {each.ends: (each.lanes, each.expected) for each in lost_lanes(layout_of(machine), graph_of(machine))}


@pytest.mark.parametrize("preset", PRESETS)
def test_no_part_of_a_healthy_machine_has_a_fault(preset):
    machine = Topology.load(preset)
    sizes = range(1, len(machine.gpus) + 1) if "dgx1" in preset or len(machine.gpus) <= 4 else [len(machine.gpus)]
    for gpus in (gpus for size in sizes for gpus in combinations(machine.gpus, size)):
        assert not faults(machine.select(gpus)), gpus


@pytest.mark.parametrize("preset", ["dgx1-v100", "dgx1-p100", "hgx-h100", "sxm-a100x4", "gh200x4", "power9"])
def test_every_lost_lane_is_located(preset):
    for link in (each for each in Topology.load(preset).to_dict()["links"] if each["medium"] == "nvlink"):
        ends, lanes = tuple(link["ends"]), link["lanes"]
        for left in {lanes - 1, 0}:
            assert faults(with_lanes(preset, {ends: left})) == {ends: (left, lanes)}


def test_two_faults_are_located_only_if_they_can_be_told_apart():
    first, second = ("gpu0", "gpu3"), ("gpu5", "gpu6")
    assert faults(with_lanes("dgx1-v100", {first: 0, second: 1})) == {first: (0, 2), second: (1, 2)}
    alike = with_lanes("dgx1-v100", {first: 1, second: 1})
    assert not faults(alike)
    assert alike.to_dict()["findings"][0]["gpus"] == [0, 3, 5, 6]


@pytest.mark.parametrize(
    ("lanes", "model", "expected"),
    [(3, None, 4), (3, "rtx3090", 4), (2, "a40", 4), (11, "a100", 12), (4, None, 0), (12, "h100", 0), (2, None, 0)],
)
def test_a_badly_seated_bridge_is_a_finding(lanes, model, expected):
    document = load(matrix([f"X NV{lanes}", f"NV{lanes} X"]), gpu_model=model).to_dict()
    text = f"The NVLink between GPU 0 and GPU 1 has {lanes} of its {expected} lanes."
    assert [each["text"] for each in document["findings"]] == [text] * bool(expected)


def test_every_gpu_of_a_switch_may_have_lost_a_lane():
    machine = load(matrix_text([[own] * 3 for own in (17, 17, 16)]), gpu_model="gb200")
    assert list(faults(machine).values()) == [(17, 18), (17, 18), (16, 18)]
