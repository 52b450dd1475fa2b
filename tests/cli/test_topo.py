import json
from xml.etree import ElementTree

import pytest

from tests.support.commands import command, run, succeeded
from tests.support.topologies import SMI, SMI_MATRIX
from topocomm import Topology
from topocomm.topology.presets import PRESETS

HOSTILE = '<script>"x"</script> & [bold]\\N \x1b[2J\n\ud800'


def test_the_table_shows_bandwidths_the_tree_findings_and_assumptions():
    text = succeeded(command("topo", "--topology", "dgx1-v100", "--gpus", "0,3,5,6"))
    assert next(line for line in text.splitlines() if line.startswith("GPU0")).split()[:4] == ["GPU0", "X", "NV2", "50"]
    assert "GPU6  V100  PCIe 3.0 x16, 15.8 GB/s" in text
    assert "islands [0,3] and [5-6]" in text
    assert "not measured" in " ".join(text.split())
    assert "\x1b" not in text


def test_a_terminal_gets_colours_and_an_ascii_one_no_box_drawing():
    assert "\x1b[1;32mNV2" in succeeded(command("topo", "dgx1-v100", env={"FORCE_COLOR": "1", "TERM": "xterm"}))
    assert "`-- GPU1" in succeeded(command("topo", "dgx1-v100", env={"PYTHONIOENCODING": "ascii"}))


def test_standard_input_is_read():
    assert json.loads(succeeded(command("topo", "--topology", "-", "--json", stdin=SMI)))["matrix"] == SMI_MATRIX


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_is_drawn_with_all_its_gpus_and_links(preset, tmp_path):
    succeeded(command("topo", preset, "-o", tmp_path / "machine.svg"))
    picture, document = ElementTree.parse(tmp_path / "machine.svg"), Topology.load(preset).to_dict()
    words = [each.text for each in picture.iter() if each.tag.endswith("text")]
    assert {f"GPU {gpu['id']}" for gpu in document["gpus"]} <= set(words)
    wires = [each for each in picture.iter() if each.tag.endswith("path")]
    assert len(wires) == sum(link["medium"] != "memory" for link in document["links"])
    assert succeeded(command("topo", preset, "--format", "dot")).count(" -- ") == len(document["links"])


def test_a_users_text_stays_text(tmp_path):
    document = Topology.load("desktop-pair").to_dict()
    document["name"] = document["gpus"][0]["name"] = document["gpus"][0]["cpus"] = HOSTILE
    document["warnings"] = [HOSTILE]
    (path := tmp_path / "machine.json").write_text(json.dumps(document))

    table, picture, graph = (succeeded(command("topo", path, "--format", form)) for form in ("table", "svg", "dot"))
    assert '<script>"x"</script> & [bold]\\N \\x1b[2J\\n\\ud800: 2 GPUs' in table
    assert "\x1b" not in table + picture + graph
    assert not [each for each in ElementTree.fromstring(picture).iter() if "script" in each.tag]
    assert r"<script>\"x\"</script> &amp; [bold]\\N" in graph
    assert json.loads(succeeded(command("topo", path, "--json")))["name"] == HOSTILE


def test_a_failure_leaves_the_output_file_as_it_was(tmp_path):
    (path := tmp_path / "machine.json").write_text("before")
    process = command("topo", "dgx1-v100", "--gpus", "0,8", "-o", path)
    assert (process.returncode, path.read_text()) == (2, "before")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dgx3"], "no file and no preset"),
        (["."], "Is a directory"),
        (["dgx1-v100", "--format", "png"], "table, json, svg or dot"),
        (["dgx1-v100", "--fabric", "switch"], "cannot be a switch's"),
        (["dgx1-v100", "--nvlink-speed", "0"], "NVLink speed"),
        (["dgx1-v100", "--gpus", "1,1"], "selected twice"),
    ],
)
def test_bad_input_exits_2_with_the_cause(arguments, message):
    process = command("topo", *arguments)
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["topo", "dgx1-v100"]], ids=str)
def test_help_and_saved_machines_load_no_driver_and_nothing_heavy(arguments):
    process = run("-X", "importtime", "-m", "topocomm", *arguments)
    succeeded(process)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"cupy", "pynvml", "numpy", "networkx", "highspy"}
