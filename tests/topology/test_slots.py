"""Slots' widths, and the other things beside a pasted matrix that change the answer."""

import json

import pytest

from tests.support.commands import command, succeeded
from tests.support.topologies import load
from topocomm import Topology, TopologyError

PAIR = "\tGPU0\tGPU1\tCPU Affinity\tNUMA Affinity\nGPU0\t X \tPHB\t0-15\t0\nGPU1\tPHB\t X \t0-15\t0\n"
FIELDS, NAME = "index, name, pcie.link.gen.max, pcie.link.width.current", "NVIDIA GeForce RTX 3090"
ROWS = f"0, {NAME}, 4, 16\n1, {NAME}, 3, 4\n"
QUERY = f"{FIELDS}\n{ROWS}"
COMMAND = f"$ nvidia-smi --query-gpu={FIELDS.replace(' ', '')} --format=csv"
SECTION = (
    "GPU 00000000:0{}:00.0\n    Product Name   : NVIDIA GeForce RTX 3090\n    PCI\n      GPU Link Info\n"
    "        PCIe Generation\n          Max  : {}\n          Current  : 1\n"
    "        Link Width\n          Max  : 16x\n          Current  : {}x\n"
)


def slots(machine):
    links = [each for each in machine.to_dict()["links"] if each["medium"] == "pcie" and "gpu" in each["ends"][0]]
    return [(each["generation"], each["lanes"]) for each in links]


def each_line(change):
    return "".join(change(line) + "\n" for line in QUERY.splitlines())


QUERIES = {
    "plain": QUERY,
    "with its command": f"{COMMAND}\n{QUERY}",
    "no header": f"{COMMAND},noheader\n{ROWS}",
    "no index": each_line(lambda line: line.partition(", ")[2]),
    "other order": each_line(lambda line: ", ".join(line.split(", ")[::-1])),
    "rows reversed": "\n".join([FIELDS, *ROWS.splitlines()[::-1]]),
    "more fields": QUERY.replace("current", "current, pcie.link.gen.current, memory.total [MiB]")
    .replace("16\n", "16, 1, 24576 MiB\n")
    .replace(" 4\n", " 4, [N/A], 24576 MiB\n"),
    "semicolons": QUERY.replace(", ", ";") + ";;;\n",
    "tabs": QUERY.replace(", ", "\t"),
    "aligned": QUERY.replace(", ", "    "),
    "quoted": each_line(lambda line: '"' + line.replace(", ", '","') + '"'),
    "markdown": each_line(lambda line: "| " + line.replace(",", " |") + " |").replace("\n", "\n|-|-|-|-|\n", 1),
    "capitals": FIELDS.upper() + "\n" + ROWS,
    "double-spaced": QUERY.replace("\n", "\n\n"),
    "log prefix": each_line(lambda line: "2026-01-02 10:11:12,345 [rank0] node-7: " + line),
    "logged by two ranks": each_line(lambda line: f"0: {line}\n1: {line}"),
    "with x": QUERY.replace("16\n", "x16\n").replace(" 4\n", " 4x\n"),
    "before another query": QUERY + f"index, name, temperature.gpu, fan.speed\n0, {NAME}, 40, 1\n1, {NAME}, 40, 0\n",
    "two samples by bus id": "timestamp, pci.bus_id,"
    + FIELDS.partition(",")[2]
    + "\n"
    + "".join(f"10:00:0{second}, 00000000:0{row[0]}:00.0{row[1:]}\n" for second in (0, 1) for row in ROWS.splitlines()),
    "nvidia-smi -q": SECTION.format(1, 4, 16) + SECTION.format(2, 3, 4),
}


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_every_way_of_pasting_a_query_gives_the_same_slots(query):
    for paste in (f"{query}\n{PAIR}", (PAIR + query).replace("\n", "\r\n").encode("utf-16")):
        document = (machine := load(paste)).to_dict()
        assert slots(machine) == [(4, 16), (3, 4)]
        assert ([gpu["model"] for gpu in document["gpus"]], document["warnings"]) == (["rtx3090"] * 2, [])
        assert not {"pcie_width", "pcie_generation"} & document["assumptions"].keys()


BAD = {
    "a row missing": (QUERY.rpartition("1, ")[0], "no whole row for GPU 1"),
    "a row cut": (QUERY[:-4] + "\n", "no whole row for GPU 1"),
    "another machine's": (QUERY + f"2, {NAME}, 4, 8\n", "Line 4 has the slot of GPU 2"),
    "too few without an index": ("pcie.link.width.current\n4\n", "1 row for 2 GPUs"),
    "no such width": (QUERY.replace(" 4\n", " 5\n"), "Line 3: '5' is not a valid width"),
    "two answers": (QUERY + QUERY.replace(" 4\n", " 8\n"), "Lines 3 and 6 differ"),
    "no header or command": (ROWS, "Line 1 may have a slot's figures"),
    "on one line": (QUERY.replace("\n", " ") + "\n", "Line 1 names PCIe fields"),
    "peer access cut off": ("GPU0 X NS\n", "line 1 is cut off"),
    "only numbers": ("0, 4, 16\n1, 3, 4\n", "Line 1 may have a slot's figures"),
}


@pytest.mark.parametrize(("paste", "message"), BAD.values(), ids=BAD)
def test_what_cannot_be_read_is_refused_with_its_cause(paste, message):
    with pytest.raises(TopologyError, match=message):
        load(paste + PAIR)


@pytest.mark.parametrize(
    ("remark", "advice"),
    [
        ("pcie.link.gen.current, pcie.link.width.current\n1, 16\n1, 16", "Query pcie.link.gen.max"),
        ("pcie.link.width.max\n16\n16", "Query pcie.link.width.current"),
        ("LnkSta: Speed 8GT/s, Width x4 (downgraded)", "--pcie-width"),
        ("The board runs x8/x4.", "--pcie-width"),
        ("I have 2x RTX 3090.", "--gpu-model"),
        ("Device=0 CANNOT Access Peer Device=1", "--peer-access"),
        ("NCCL_P2P_DISABLE=1", "--peer-access none"),
        ('CUDA_VISIBLE_DEVICES="1"', "--gpus"),
        ("GPU0 X OK\nGPU1 OK X\nGPU0 X NS\nGPU1 NS X", "lines 1 and 3 differ"),
        ("pcie.link.gen.max\n4\n4\nLnkSta: Width x4", "--pcie-width"),
        ("PCIe Generation\n  Max : 3", "--pcie-generation"),
        ("I think that pcie.link.width.current is fine.", "--pcie-width"),
        ("$ nvidia-smi topo -p2p n\nGPU0 X NS\nGPU1 NS X", "is not used"),
    ],
)
def test_what_is_not_used_gets_a_warning(remark, advice):
    document, plain = load(f"{remark}\n{PAIR}").to_dict(), load(PAIR).to_dict()
    assert [advice in each for each in document["warnings"]] == [True]
    assert (document["bandwidth_gb_per_s"], document["peer_access"]) == (
        plain["bandwidth_gb_per_s"],
        plain["peer_access"],
    )


def test_the_flag_overrides_a_paste_and_the_card_limits_both(tmp_path):
    def lanes(*flags):
        return [each[1] for each in slots(load(succeeded(command("topo", "--json", *flags))))]

    (path := tmp_path / "paste.txt").write_text(QUERY + PAIR)
    assert lanes(path, "--pcie-width", "x8/x1") == [8, 1]
    assert lanes(path, "--gpu-model", "rtx4060ti") == [8, 4]
    assert lanes("pcie-p2p", "--pcie-width", "8") == [8] * 4
    assert lanes("pcie-p2p", "--pcie-width", "16,8,4,1", "--gpus", "1,3") == [8, 1]
    for given, cause in {"8,8": "2 PCIe widths for 4 GPUs", "3": "Choose 1, 2, 4, 8 or 16", "wide": "8,8,4,4"}.items():
        process = command("topo", "pcie-p2p", "--pcie-width", given)
        assert (process.returncode, cause in process.stderr) == (2, True)


@pytest.mark.parametrize(("name", "lanes"), [("RTX 4060 Ti", 8), ("RTX 5060", 8), ("RTX 3060", 16), ("RTX 3050", 8)])
def test_a_card_has_its_own_lanes_and_that_is_no_narrow_slot(name, lanes):
    machine = load(f"GPU 0,1: NVIDIA GeForce {name}\n{PAIR}")
    assert [each[1] for each in slots(machine)] == [lanes] * 2
    assert [each["kind"] for each in machine.to_dict()["findings"]] == ["no_nvlink", "no_peer_access"]
    assert [each[1] for each in slots(load(json.dumps(machine.to_dict()), gpu_model="a40"))] == [16] * 2


@pytest.mark.parametrize(
    "names",
    [
        f"name, memory.total [MiB]\n{NAME}, 24576 MiB\n{NAME}, 24576 MiB",
        f"index, name, utilization.gpu [%]\n0, {NAME}, 3\n1, {NAME}, 4\nThe PCIe link width is fine.",
    ],
)
def test_other_queries_give_only_names(names):
    document = (machine := load(f"{names}\n{PAIR}")).to_dict()
    assert ([gpu["name"] for gpu in document["gpus"]], slots(machine)) == ([NAME] * 2, [(4, 16)] * 2)


def test_python_takes_widths_too():
    assert slots(Topology.load("desktop-pair", pcie_width=(16, 4))) == [(4, 16), (4, 4)]


def test_tables_of_peer_access_go_by_their_commands():
    def has_access(text):
        return load(PAIR + text).to_dict()["peer_access"][0][1]

    yes, no = "GPU0 X OK\nGPU1 OK X\n", "GPU0 X NS\nGPU1 NS X\n"
    assert not has_access(no)
    assert has_access(f"topo -p2p r\n{yes}topo -p2p n\n{no}")
    assert not has_access(f"topo -p2p n; topo -p2p w\n{yes}{no}")


def test_a_matrix_of_pcie_paths_denies_no_nvlink():
    document = load("$ nvidia-smi topo -mp\n" + PAIR).to_dict()
    assert ("-mp" in document["assumptions"]["nvlink"], document["findings"]) == (True, [])


def test_the_speed_of_nvlink_is_read():
    paste = "GPU 0: NVIDIA B200\n\t Link 0: 53.125 GB/s\n" + PAIR.replace("PHB", "NV2")
    assert load(paste.replace("B200", "X1")).to_dict()["bandwidth_gb_per_s"][0][1] == 100
