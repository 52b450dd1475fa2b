import json
import re

import pytest

from tests.support.commands import matrix_text
from tests.support.topologies import SMI, SMI_MATRIX, load, matrix
from topocomm import TopologyError

HEADER, *ROWS = SMI.split("\n\n")[0].splitlines()


def each_line(form):
    return "".join(form(line) + "\n" for line in SMI.splitlines())


def table(cells):
    return "".join(cells([cell.strip() for cell in line.replace("\t\t", "\t").split("\t")]) for line in [HEADER, *ROWS])


PASTES = {
    "spaces": SMI.expandtabs(),
    "single spaces": re.sub(r"[ \t]+", " ", SMI),
    "no-break spaces": SMI.expandtabs().replace(" ", "\xa0"),
    "header lost": SMI.partition("\n")[2],
    "header glued": SMI.replace(HEADER, HEADER.replace("\t", "")),
    "header glued to the first row": SMI.replace("\n", "", 1),
    "one line": SMI.replace("\n", " "),
    "wrapped": SMI.replace("\tSYS\tPIX", "\n\tSYS\tPIX"),
    "double-spaced": SMI.replace("\n", "\n\n"),
    "colours": SMI.replace("GPU0", "\x1b[4mGPU0", 1).replace("NV12", "\x1b[1;32mNV12\x1b[0m"),
    "colours spelled out": SMI.replace("GPU0", "^[[4mGPU0", 1).replace("NV12", "\ufffd[32mNV12\\033[0m"),
    "quoted": each_line(lambda line: "> > " + line),
    "log prefix": each_line(lambda line: "2026-01-02 10:11:12 [rank0] node-7: " + line),
    "logged by two ranks": each_line(lambda line: f"0: {line}\n1: {line}"),
    "syslog": each_line(lambda line: "Jan  2 host smi[41]: " + line.replace("\t", "#011")),
    "logged as a string": json.dumps({"level": "info", "message": SMI}),
    "prose and a fence": f"My GPU0 X NV12 row is odd:\n```console\n$ nvidia-smi topo -m\n{SMI}```\nWhy?",
    "markdown": table(lambda cells: f"| **{cells[0]}** | " + " | ".join(cells[1:]) + " |\n"),
    "csv": table(lambda cells: ",".join(f'"{cell}"' for cell in cells) + "\n"),
    "html": table(lambda cells: "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>\n"),
    "old label": SMI.replace("SYS", "SOC"),
    "crlf": SMI.replace("\n", "\r\n"),
    "bom": "\ufeff" + SMI,
    "utf-16": SMI.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": SMI.encode("utf-16-be"),
    "utf-16 without a mark, in colour": SMI.replace("GPU0", "\x1b[4mGPU0", 1).encode("utf-16-le"),
    "utf-8 after a long log": "step ok loss 1.0\n" * 20_000 + SMI.replace("\t", "\xa0"),
    "utf-8 with a stray byte": b"\xe2\x94\n" + SMI.replace("\t", "\xa0").encode(),
    "a dash of windows-1252": SMI.replace("0-7", "0\u20137").encode("cp1252"),
    "utf-32": SMI.encode("utf-32"),
    "stray bytes": b"\x81\x8d\n" + SMI.encode(),
    "windows-1252": ("Grüße\n" + SMI.replace(" X ", "\xa0X\xa0")).encode("cp1252"),
}


@pytest.mark.parametrize("paste", PASTES.values(), ids=PASTES)
def test_every_way_of_pasting_gives_the_same_machine(paste):
    found, clean = load(paste).to_dict(), load(SMI).to_dict()
    assert found["matrix"] == SMI_MATRIX
    assert found["links"] == clean["links"]


@pytest.mark.parametrize("header", ["CPU Affinity | NUMA Affinity", "CPU AFFINITY | NUMA AFFINITY"])
@pytest.mark.parametrize("remark", ["", " seen"])
def test_affinities_may_come_before_the_labels(header, remark):
    lines = [
        f"{header} | | GPU0 | GPU1",
        "---|---|---|---|---",
        "8-15 | 1 | GPU0 | X | SYS",
        "0-7 | 0 | GPU1 | SYS | X",
    ]
    machine = load("".join(f"| {line} |{remark}\n" for line in lines)).to_dict()
    assert [gpu["cpus"] for gpu in machine["gpus"]] == ["8-15", "0-7"]


BAD = {
    "last rows cut": ("\n".join([HEADER, *ROWS[:2]]), "row of GPU2 is missing or damaged, after line 3"),
    "first row cut": ("\n".join(ROWS[1:]), "Line 1: GPU1 needs one X, in column 1"),
    "header and last rows cut": ("\n".join(ROWS[:2]), "cut off after line 2"),
    "row cut short": (SMI.replace("NV1\tPHB\t0-7,16-23\t0\t\tN/A", ""), "Line 4: GPU2 has 3 labels for 4 GPUs"),
    "unknown label": (SMI.replace("X \tNV1\t", "X \tXGMI\t"), "Line 4: .* 'XGMI' is not a label"),
    "asymmetric": (SMI.replace("NV12", "NV11", 1), "Line 2 joins GPU0 and GPU1 by NV11, but line 3 by NV12"),
    "right half cut": (matrix(["X PIX", "PIX X", "SYS SYS", "SYS SYS"]), "after line 3, the row of GPU2 has no X"),
    "all but one column cut": (matrix(["X", "PIX"]), "after line 2, the row of GPU1 has no X"),
    "a label cut": (matrix(["X NV1", "NV12 X"]), "must be symmetric"),
    "a corner of the listed GPUs": ("GPU 2: Tesla T4\n" + matrix(["X PIX", "PIX X"]), "names GPU 2"),
    "uneven rows": (matrix(["X NV4 NV3", "NV4 X NV4", "NV4 NV4 X"]), "must be symmetric"),
    "no lanes": (SMI.replace("NV12", "NV0"), "NV0 is not a label"),
    "two machines": (SMI + SMI.replace("NV12", "NV4"), "Lines 2 and 14 are different rows"),
    "no such tree": ("GPU0 X PIX SYS\nGPU1 PIX X PIX\nGPU2 SYS PIX X", "Line 1: GPU0 and GPU2 are SYS"),
    "peer access": (" GPU0 GPU1\n GPU0 X CNS\n GPU1 CNS X\n", "Line 2 is from `nvidia-smi topo -p2p`"),
    "nvlink status": ("GPU 0: A100\n Link 0: 25 GB/s\n", "nvidia-smi nvlink"),
    "empty": (" \n", "empty"),
    "utf-16 cut in a character": (SMI.encode("utf-16")[:-1], "utf-16.*truncated"),
    "screenshot": (b"\x89PNG\r\n", "picture"),
}


@pytest.mark.parametrize(("paste", "message"), BAD.values(), ids=BAD)
def test_a_bad_matrix_is_refused_with_its_line_and_cause(paste, message):
    with pytest.raises(TopologyError, match=message):
        load(paste)


def test_no_cut_of_the_text_reads_as_another_machine():
    for length in range(len(SMI)):
        try:
            found = load(SMI[:length]).to_dict()["matrix"]
        except TopologyError:
            continue
        assert found == SMI_MATRIX, SMI[:length]


def test_no_cut_of_the_right_side_reads_as_another_machine():
    for width in range(80):
        try:
            found = load("\n".join(line[:width] for line in SMI.expandtabs().splitlines())).to_dict()["matrix"]
        except TopologyError:
            continue
        assert found == SMI_MATRIX, width


@pytest.mark.parametrize("lanes", [(17, 17, 16, 16), (18, 17, 17), (18, 12), (12, 12, 12, 12, 12, 10, 12, 12)], ids=str)
def test_rows_may_show_each_gpus_own_lanes_to_a_switch(lanes):
    machine = load(matrix_text([[own] * len(lanes) for own in lanes]))
    assert {two: link["lanes"] for two, link in ends(machine, "nvlink").items()} == {
        (f"gpu{gpu}", "nvswitch"): own for gpu, own in enumerate(lanes)
    }
    assert machine.to_dict()["matrix"][0][-1] == f"NV{min(lanes[0], lanes[-1])}"
    assert machine.to_dict()["gpus"][0]["model"] == ("a100" if max(lanes) == 12 else "h100")


def ends(machine, medium):
    return {tuple(link["ends"]): link for link in machine.to_dict()["links"] if link["medium"] == medium}


def test_a_nic_reveals_the_switch_that_nvlink_hides():
    above = dict(ends(load(SMI), "pcie").keys())
    assert above["gpu0"] == above["gpu1"] == "switch0"
    assert above["switch0"] == above["gpu2"] != above["gpu3"]
    assert [gpu["cpus"] for gpu in load(SMI).to_dict()["gpus"]][2:] == ["0-7,16-23", "8-15,24-31"]


@pytest.mark.parametrize(
    ("gpus", "lanes", "model", "switched"),
    [(8, 18, "h100", True), (16, 6, "v100", True), (4, 12, "a100", True), (4, 4, "a100", False), (4, 6, "h100", False)],
)
def test_a_switch_is_told_from_a_mesh_by_counting_lanes(gpus, lanes, model, switched):
    document = load(matrix_text([[lanes] * gpus] * gpus)).to_dict()
    assert document["gpus"][0]["model"] == model
    assert any(node["kind"] == "nvswitch" for node in document["nodes"]) == switched
    assert {"fabric", "gpu_model"} <= document["assumptions"].keys()


def test_flags_replace_assumptions():
    text = matrix_text([[6] * 4] * 4)
    machine = load(text, gpu_model="v100", nvlink_speed=20, pcie_generation=4, peer_access="none")
    assert ends(machine, "nvlink")["gpu0", "nvswitch"]["lane_gb_per_s"] == 20
    assert machine.to_dict()["bandwidth_gb_per_s"][0][1] == 31.51
    assert not {"gpu_model", "nvlink_speed", "pcie_generation", "peer_access"} & machine.to_dict()["assumptions"].keys()
    assert ("gpu0", "gpu1") in ends(load(text, gpu_model="v100", fabric="mesh"), "nvlink")


def test_power9_and_grace_get_their_cpu_links():
    power9 = load(matrix_text([[0, 3, 0, 0], [3, 0, 0, 0], [0, 0, 0, 3], [0, 0, 3, 0]]))
    assert ends(power9, "nvlink")["gpu3", "numa1"]["lanes"] == 3
    grace = load("GPU0 X NV6 0-71 0,3-9 2\nGPU1 NV6 X 72-143 1,11-17 10\n")
    assert ends(grace, "c2c")["gpu1", "numa1"]["gb_per_s"] == 450


def test_names_and_peer_access_in_the_same_paste_are_used():
    text = "GPU 0: NVIDIA RTX A6000 (UUID: x)\nGPU 1: NVIDIA RTX A6000\nGPU0 X PIX\nGPU1 PIX X\n"
    assert load(text).to_dict()["gpus"][1]["model"] == "a6000"
    statuses = "GPU0 X CNS\nGPU1 CNS X\n"
    assert not load(f"{text}$ nvidia-smi topo -p2p r\n{statuses}").to_dict()["peer_access"][0][1]
    assert load(f"{text}$ nvidia-smi topo -p2p n\n{statuses}").to_dict()["peer_access"][0][1]
