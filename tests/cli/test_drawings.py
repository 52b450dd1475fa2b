"""What the drawings mark, and that everything in them stays in its place."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest

import topocomm
from tests.support.commands import command, matrix_text, succeeded
from tests.support.topologies import load, with_lanes
from topocomm import Topology
from topocomm.cli.drawing import tuning_svg
from topocomm.collectives import Collective
from topocomm.svg import ALARM
from topocomm.topology.machine import without_peer_access
from topocomm.topology.presets import PRESETS
from topocomm.tuning.candidates import Candidate
from topocomm.tuning.results import Row, Timing


def metrics(name):
    """Helvetica's own widths, which matplotlib carries."""
    text = (Path(find_spec("matplotlib").origin).parent / "mpl-data/fonts/afm" / name).read_text("latin-1")
    return {chr(int(code)): int(width) / 1000 for code, width in re.findall(r"^C (\d+) ; WX (\d+)", text, re.MULTILINE)}


WIDTHS = {"normal": metrics("phvr8a.afm"), "bold": metrics("phvb8a.afm")}


def extent(text):
    """The left, top, right and bottom of a text element."""
    size, x, y = (float(text.get(name, 0)) for name in ("font-size", "x", "y"))
    width = size * sum(WIDTHS[text.get("font-weight", "normal")].get(char, 1) for char in text.text)
    left = x - width * {"start": 0, "middle": 0.5, "end": 1}[text.get("text-anchor", "start")]
    return left, y - 0.72 * size, left + width, y


def bounds(rectangle):
    x, y, width, height = (float(rectangle.get(name, 0)) for name in ("x", "y", "width", "height"))
    return x, y, x + width, y + height


def is_inside(inner, outer):
    return outer[0] <= inner[0] and outer[1] <= inner[1] and inner[2] <= outer[2] and inner[3] <= outer[3]


def assert_fits(svg):
    """The page fits a screen unscaled, and each text fits the page and its box, and covers no other."""
    root = ElementTree.fromstring(svg)
    page = tuple(map(float, root.get("viewBox").split()))
    assert is_inside(page, (0, 0, 1280, 1000))
    placed = []
    for group in [root, *root.findall("{*}g")]:
        x, y = map(float, re.findall(r"[\d.]+", group.get("transform", "0 0")))
        box = None
        for each in group:
            if each.tag.endswith("rect"):
                box = each
            elif each.tag.endswith("text") and each.text:
                left, top, right, bottom = extent(each)
                if box is not None and box.get("rx") and each.get("text-anchor") == "middle":
                    assert is_inside(extent(each), bounds(box)), each.text
                own = (left + x, top + y, right + x, bottom + y)
                assert is_inside(own, page), each.text
                assert not any(own[0] < o[2] and o[0] < own[2] and own[1] < o[3] and o[1] < own[3] for o in placed)
                placed.append(own)


def red(svg, tag="path"):
    """Each red part by its tooltip's first words, and whether it is dashed."""
    parts = (each for each in ElementTree.fromstring(svg).findall(f".//{{*}}{tag}[{{*}}title]"))
    found = [each for each in parts if each.get("stroke") == ALARM]
    return {each.find("{*}title").text.partition(",")[0]: "stroke-dasharray" in each.attrib for each in found}


def edited(preset, part, **values):
    document = Topology.load(preset).to_dict()
    for each in document[part]:
        if each.get("ends", ["gpu0", "gpu1"]) == ["gpu0", "gpu1"]:
            each.update(values)
    return load(json.dumps(document))


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_fits_and_has_no_dead_link(preset):
    assert_fits(svg := Topology.load(preset)._repr_svg_())
    assert red(svg) == ({"gpu0 - bridge0": False, "gpu1 - bridge0": False} if preset == "desktop-pair" else {})


QUICK = ("power9", "gh200x4", "pcie-no-p2p", "hgx-a100")


@pytest.mark.parametrize("preset", [pytest.param(p, marks=[pytest.mark.full] * (p not in QUICK)) for p in PRESETS])
def test_every_presets_plan_fits(preset):
    assert_fits(topocomm.plan(Topology.load(preset))._repr_svg_())


@pytest.mark.parametrize("collective", ["broadcast", "all_gather", "all_to_all"])
@pytest.mark.parametrize("gpus", [[0], [0, 1, 5]], ids=str)
def test_other_collectives_fit(collective, gpus):
    assert_fits(topocomm.plan(Topology.load("dgx1-v100").select(gpus), collective=collective)._repr_svg_())


@pytest.mark.parametrize("gpus", [20, 32, 64])
def test_many_gpus_fit(gpus):
    assert_fits(svg := load(matrix_text([[18] * gpus] * gpus))._repr_svg_())
    assert f"{gpus - 1}</text>" in svg


@pytest.mark.parametrize("name", ["W" * 300, "NVIDIA RTX PRO 6000 Blackwell Server Edition", "漢" * 40])
def test_long_names_fit(name):
    assert_fits(edited("pcie-10", "gpus", name=name)._repr_svg_())


FAULTY = {
    "down": (lambda: with_lanes("dgx1-v100", {("gpu0", "gpu3"): 0}), "gpu0 - gpu3", True, "NV2 down"),
    "short": (lambda: with_lanes("sxm-a100x4", {("gpu0", "gpu2"): 3}), "gpu0 - gpu2", False, "NV3 of 4"),
    "port": (lambda: with_lanes("dgx2", {("gpu9", "nvswitch"): 0}), "gpu9 - nvswitch", True, "NV6 down"),
    "to the CPU": (lambda: with_lanes("power9", {("gpu0", "numa0"): 2}), "gpu0 - numa0", False, "NV2 of 3"),
    "failed": (lambda: without_peer_access(Topology.load("bridged-pairs"), [(0, 1)]), "gpu0 - gpu1", True, "access"),
    "on a switch": (lambda: without_peer_access(Topology.load("hgx-h100"), [(0, 4)]), "gpu0 - gpu4", True, "access"),
    "cut off": (
        lambda: without_peer_access(Topology.load("hgx-h100"), [(0, gpu) for gpu in range(1, 8)]),
        "gpu0 - nvswitch",
        True,
        "access",
    ),
    "slow": (lambda: edited("bridged-pairs", "links", gb_per_s=5, origin="measured"), "gpu0 - gpu1", False, "slow"),
}


@pytest.mark.parametrize(("make", "ends", "is_dead", "words"), FAULTY.values(), ids=FAULTY)
def test_only_the_faulty_link_is_marked(make, ends, is_dead, words, tmp_path):
    assert_fits(svg := (machine := make())._repr_svg_())
    assert red(svg) == {ends: is_dead}
    assert f"{words}</text>" in svg
    (path := tmp_path / "machine.json").write_text(json.dumps(machine.to_dict()))
    (edge,) = (line for line in succeeded(command("topo", path, "--format", "dot")).splitlines() if ALARM in line)
    assert all(f'"{end}"' in edge for end in ends.split(" - "))


def test_the_matrix_and_a_plan_mark_a_dead_link(tmp_path):
    machine = without_peer_access(Topology.load("bridged-pairs"), [(0, 1)])
    (path := tmp_path / "machine.json").write_text(json.dumps(machine.to_dict()))
    assert re.findall(r"\S+ \S+!", succeeded(command("topo", path))) == ["NV4 31.5*h!"] * 2
    assert_fits(svg := topocomm.plan(machine)._repr_svg_())
    assert (svg.count("stroke-dasharray"), "no peer access</text>" in svg) == (1, True)


def test_the_bottleneck_is_what_limits_the_plan_and_not_all_that_is_busy():
    plan = topocomm.plan(Topology.load("k80x8"))
    assert "host0" in {end for ends in plan.to_dict()["bottleneck"] for end in ends}
    assert (len(red(plan._repr_svg_())), red(plan._repr_svg_(), "rect")) == (12, {})
    through_memory = topocomm.plan(Topology.load("pcie-no-p2p"))._repr_svg_()
    assert (red(through_memory), red(through_memory, "rect")) == ({}, {"NUMA 0": False})
    assert red(topocomm.plan(Topology.load("power9"))._repr_svg_()) == {"socket0 - socket1": False}


def test_a_notebook_shows_what_the_commands_draw():
    machine = Topology.load("power9")
    assert machine._repr_svg_() == succeeded(command("topo", "power9", "--format", "svg"))
    assert (svg := topocomm.plan(machine)._repr_svg_()) == succeeded(
        command("plan", "--topology", "power9", "--format", "svg")
    )
    assert "36.0 GB/s at nominal link rates" in svg


@pytest.mark.parametrize("collectives", [1, len(Collective)])
@pytest.mark.parametrize("ratios", [(1, 1), (0.4, 1.1), (1.01, 1e5)], ids=str)
def test_a_tuning_plot_stays_inside_its_axes(collectives, ratios):
    def timings(power):
        times = zip(("packing", "nccl", "ps"), (1, ratios[power % 2], ratios[1]), strict=True)
        return tuple(Timing(Candidate(name, "", "fused"), 1e-5 * ratio, 3) for name, ratio in times)

    rows = [
        Row(c, 1 << power, "tune", timings(power)) for c in list(Collective)[:collectives] for power in range(10, 31)
    ]
    assert_fits(svg := tuning_svg.chart("Measured", rows))
    panels = ElementTree.fromstring(svg).findall("{*}g")
    assert len(panels) == collectives
    for panel in panels:
        for dot in panel.findall("{*}circle"):
            x, y, radius = (float(dot.get(name)) for name in ("cx", "cy", "r"))
            assert is_inside((x - radius, y - radius, x + radius, y + radius), bounds(panel.find("{*}rect")))
