import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.topologies import HWLOC, NCCL, SMI, load, machines
from topocomm import Topology, TopologyError
from topocomm.cli.drawing import terminal
from topocomm.topology.drawing import dot, picture
from topocomm.topology.machine import graph_of, layout_of
from topocomm.topology.presets import PRESETS


def edited(preset, edit):
    document = Topology.load(preset).to_dict()
    edit(document)
    return load(json.dumps(document))


def set_label(first, second, label):
    def edit(document):
        document["matrix"][first][second] = document["matrix"][second][first] = label

    return edit


def link(document, *ends):
    return next(each for each in document["links"] if each["ends"] == list(ends))


@given(machines())
def test_any_topology_survives_a_json_round_trip(machine):
    assert load(json.dumps(machine.to_dict())) == machine


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_survives_a_json_round_trip(preset):
    assert load(json.dumps(Topology.load(preset).to_dict())) == Topology.load(preset)


@given(machines())
def test_any_matrix_reads_back_as_printed(machine):
    machine = machine.select(sorted(machine.gpus))
    names, matrix = [f"GPU{gpu}" for gpu in machine.gpus], machine.to_dict()["matrix"]
    rows = [["", *names], *([name, *row] for name, row in zip(names, matrix, strict=True))]
    again = load("\n".join("\t".join(row) for row in rows))
    assert (again.gpus, again.to_dict()["matrix"]) == (machine.gpus, matrix)


def test_the_least_document_is_gpus_and_a_matrix():
    matrix = [["X", "NV2"], ["NV2", "X"]]
    text = json.dumps({"format": "topocomm.topology", "version": 1, "gpus": [{"id": 4}, {"id": 1}], "matrix": matrix})
    assert (load(text).gpus, load(text).to_dict()["matrix"]) == ((4, 1), matrix)


def test_a_lane_can_be_corrected_in_the_links_or_in_the_matrix():
    by_link = edited("dgx1-v100", lambda document: link(document, "gpu0", "gpu3").update(lanes=1)).to_dict()
    by_label = edited("dgx1-v100", set_label(0, 3, "NV1")).to_dict()
    for document in (by_link, by_label):
        assert (document["matrix"][3][0], document["bandwidth_gb_per_s"][3][0]) == ("NV1", 25)
        assert document["findings"][0]["gpus"] == [0, 3]


def test_a_dead_link_and_a_moved_gpu_can_be_written_in_the_matrix():
    assert edited("dgx1-v100", set_label(0, 1, "PIX")).to_dict()["bandwidth_gb_per_s"][0][1] == 15.75
    moved = edited("desktop-pair", set_label(0, 1, "PIX")).to_dict()
    assert link(moved, "gpu1", "switch0")["lanes"] == 8


def test_a_misspelt_correction_is_reported():
    document = edited("dgx1-v100", lambda document: link(document, "gpu0", "gpu3").update(lane=1)).to_dict()
    assert "has the key 'lane', which is ignored" in document["warnings"][0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(version=2), "version 2.*Upgrade"),
        (lambda d: d.update(format="topocomm.plan"), "format is 'topocomm.plan'"),
        (lambda d: d["gpus"][1].update(id=0), "Two GPUs have the id 0"),
        (lambda d: d["gpus"].pop(), "gpu7"),
        (lambda d: d["gpus"][0].update(model="voodoo"), "Unknown GPU model"),
        (lambda d: d["matrix"][0].__setitem__(1, "NV2"), r"matrix\[1\]\[0\] is \"NV1\".*same as matrix\[0\]\[1\]"),
        (lambda d: link(d, "gpu0", "gpu1").update(lanes=-1), r"links\[\d+\].lanes is -1"),
        (lambda d: link(d, "gpu0", "gpu1").update(lane_gb_per_s=float("nan")), "lane_gb_per_s is NaN"),
        (lambda d: d["links"].remove(link(d, "switch0", "bridge0")), "do not reach a socket"),
        (lambda d: d["links"].remove(link(d, "socket0", "socket1")), "No link joins socket0 and socket1"),
        (lambda d: link(d, "gpu0", "gpu1").update(medium="pcie"), "pcie cannot join gpu0 and gpu1"),
    ],
)
def test_a_bad_edit_names_its_field(edit, message):
    with pytest.raises(TopologyError, match=message):
        edited("dgx1-v100", edit)


SAVED = json.dumps(load(NCCL).to_dict(), indent=1)


def read_and_show(content):
    """Whatever is accepted must also be usable."""
    try:
        machine = load(content)
    except TopologyError:
        return
    layout, graph = layout_of(machine), graph_of(machine)
    assert list(terminal.machine(layout, graph))
    assert picture.machine(layout, graph)
    assert dot.machine(layout)
    assert load(json.dumps(machine.to_dict())).to_dict()["matrix"] == machine.to_dict()["matrix"]


@pytest.mark.parametrize("text", [SMI, NCCL, HWLOC, SAVED], ids=["smi", "nccl", "hwloc", "json"])
@given(data=st.data())
def test_mutated_text_raises_only_topology_errors(text, data):
    for _ in range(8):
        content = bytearray(text.encode())
        for _ in range(data.draw(st.integers(1, 3))):
            at, length = data.draw(st.integers(0, len(content))), data.draw(st.sampled_from([0, 1, 1, 3, 40]))
            pieces = st.sampled_from([b"", b"0", b"-1", b"9" * 30, b"X", b"\n", b'"', content[at - 60 : at]])
            content[at : at + length] = data.draw(pieces | st.binary(max_size=2))
        read_and_show(bytes(content))


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.full
@pytest.mark.parametrize("wrong", [None, -1, 0, 1.5, 1e400, True, "", "gpu0", "socket0", "nvlink", [], {}], ids=repr)
def test_any_value_in_any_field_raises_only_topology_errors(wrong):
    document = json.loads(SAVED)
    for parent, key in places(document):
        right, parent[key] = parent[key], wrong
        read_and_show(json.dumps(document))
        parent[key] = right


GPU = '<pci class="0x030200"/>'


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b" " * (16 << 20) + b"x", "larger than 16 MiB"),
        (lambda: "\n".join(f"GPU{gpu} " + "SYS " * gpu + "X SYS" for gpu in range(65)), "more than 64 GPUs"),
        (lambda: f"<system><cpu>{GPU * 65}</cpu></system>", "more than 64 GPUs"),
        (lambda: json.dumps({"format": "topocomm.topology", "version": 1, "gpus": [{}] * 65}), "more than 64 GPUs"),
        (lambda: "<system>" + "<pci>" * 64, "more than 64 deep"),
        (lambda: "<system>" + "<a/>" * 200_000, "more than 100000 elements"),
        (lambda: '<!DOCTYPE x [<!ENTITY a "b">]><system>&a;</system>', "entity"),
        (lambda: '{"gpus": ' + "[" * 100_000, "nested too deeply"),
    ],
)
def test_input_past_a_limit_is_refused(make, message):
    with pytest.raises(TopologyError, match=message):
        load(make())
