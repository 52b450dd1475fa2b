"""Which GPU model and which kind of machine a source is taken for, and the name that is shown."""

import json

import pytest

from tests.support.commands import command, succeeded
from tests.support.topologies import NCCL, load, matrix

PAIR = matrix(["X PHB", "PHB X"])
BRIDGE = matrix(["X NV3", "NV3 X"], [0, 0])
TWO_PAIRS = ["X NV3 SYS SYS", "NV3 X SYS SYS", "SYS SYS X NV3", "SYS SYS NV3 X"]
TRIPLES = [" ".join("X" if a == b else "NV2" if a // 3 == b // 3 else "SYS" for b in range(6)) for a in range(6)]
RING = [" ".join("X" if a == b else "NV2" if (a - b) % 6 in (1, 5) else "SYS" for b in range(6)) for a in range(6)]
GRACE = "GPU0 X NV6 0-71 0 2\nGPU1 NV6 X 72-143 1 10\n"

ROWS = {
    "2013": "|   {gpu}  {name:18}  Off  | 0000:8{gpu}:00.0     Off |                    0 |",
    "2021": "|   {gpu}  {name:18}  On   | 00000000:8{gpu}:00.0 Off |                  N/A |",
    "2024": "|   {gpu}  {name:29}  Off |   00000000:8{gpu}:00.0 Off |                  Off |",
    "windows": "|   {gpu}  {name:18} WDDM  | 00000000:8{gpu}:00.0  On |                  N/A |",
    "squeezed and quoted": "> | {gpu} {name} On | 00000000:8{gpu}:00.0 Off | 0 |",
}


def table(*names, row=ROWS["2021"]):
    second = "| 30%   27C    P8    25W / 300W |      2MiB / 49140MiB |      0%      Default |"
    process = "|    0   N/A  N/A      4090      C   python3 train_a100.py            17MiB |\n"
    return "".join(f"{row.format(gpu=gpu, name=name)}\n{second}\n" for gpu, name in enumerate(names)) + process


def cpu_links(text, **hints):
    links = load(text, **hints).to_dict()["links"]
    return {each["medium"] for each in links if each["ends"][0][:3] == "gpu" and each["ends"][1][:4] == "numa"}


@pytest.mark.parametrize(
    ("text", "model", "media"),
    [
        (matrix(TWO_PAIRS, [0, 0, 8, 8]), None, {"nvlink"}),
        (matrix(TWO_PAIRS, [0, 0, 8, 8]), "v100", {"nvlink"}),
        (matrix(TRIPLES), None, {"nvlink"}),
        (matrix(["X NV3", "NV3 X"], [8, 8]), None, {"nvlink"}),
        (BRIDGE, None, set()),
        (BRIDGE, "rtx3090", set()),
        (matrix(TWO_PAIRS, [0, 0, 1, 1]), None, set()),
        (matrix([row.replace("SYS", "PHB") for row in TWO_PAIRS]), None, set()),
        (matrix(RING), None, set()),
        (matrix(TWO_PAIRS), "a6000", set()),
        (table(*["NVIDIA RTX A5000"] * 4) + matrix(TWO_PAIRS), None, set()),
        (table(*["NVIDIA GeForce ..."] * 4) + matrix(TWO_PAIRS), None, set()),
        (GRACE, None, {"c2c"}),
        ("GPU0 X 0-71 0 1\n", None, {"c2c"}),
        (matrix(["X NV18", "NV18 X"], [0, 0]), "gb200", {"c2c"}),
        (GRACE, "h100", set()),
        (table(*["NVIDIA H100 NVL"] * 2) + GRACE, None, set()),
        ("GPU0 X 0-15 0 1\n", None, set()),
        ("GPU0 X SYS 0-31 0 0\nGPU1 SYS X 32-63 1 1\n", None, set()),
    ],
)
def test_a_rare_machine_needs_several_signs_and_a_model_that_fits(text, model, media):
    assert cpu_links(text, gpu_model=model) == media
    assert ("cpu_links" in load(text, gpu_model=model).to_dict()["assumptions"]) == bool(media)


def test_a_given_model_overrides_a_saved_guess_of_power9():
    saved = json.dumps(load(matrix(TWO_PAIRS)).to_dict())
    assert (cpu_links(saved), cpu_links(saved, gpu_model="rtx3090")) == ({"nvlink"}, set())


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_every_layout_of_the_plain_table_gives_the_model_and_the_address(row):
    for text in (table("Tesla K80", "Tesla T4", row=row) + PAIR, PAIR + table("Tesla K80", "Tesla T4", row=row)):
        document = load(text).to_dict()
        assert document["gpus"] == [
            {"id": 0, "name": "Tesla K80", "model": "k80", "bus_id": "0000:80:00.0"},
            {"id": 1, "name": "Tesla T4", "model": "t4", "bus_id": "0000:81:00.0"},
        ]
        assert "gpu_model" not in document["assumptions"]


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("NVIDIA A100-SXM...", "a100"),
        ("A100-SXM4-40GB", "a100"),
        ("Tesla V100-SXM2...", "v100"),
        ("GeForce RTX 208...", "rtx2080ti"),
        ("NVIDIA RTX 6000...", "l40"),
        ("NVIDIA RTX 4000 Ada Gene...", "l40"),
        ("NVIDIA RTX PRO 6000 Blac...", "rtxpro6000"),
        ("NVIDIA GeForce RTX 4080 ...", "rtx4090"),
        ("NVIDIA A10...", "generic"),
        ("NVIDIA GeForce ...", "generic"),
        ("Quadro RTX 6000", "generic"),
    ],
)
def test_a_name_that_is_cut_short_says_what_it_can(name, model):
    document = load(table(name, name) + PAIR).to_dict()
    assert (document["gpus"][1]["name"], document["gpus"][1]["model"]) == (name, model)
    assert ("gpu_model" in document["assumptions"]) == (model == "generic")


def test_a_geforce_of_unknown_model_has_no_peer_access_and_a_geforces_bridge():
    names = table(*["NVIDIA GeForce ..."] * 2)
    assert not load(names + PAIR).to_dict()["peer_access"][0][1]
    for label, model in (("NV4", "rtx3090"), ("NV2", "rtx2080ti")):
        assert load(names + PAIR.replace("PHB", label)).to_dict()["gpus"][0]["model"] == model


@pytest.mark.parametrize("listing", ["GPU 0: {0} (UUID: GPU-1) GPU 1: {0}\n", "index, name\n0, {0}\n1, {0}\n"])
def test_a_whole_name_in_the_paste_beats_one_that_is_cut_short(listing):
    name = "NVIDIA GeForce RTX 4080"
    document = load(table(*["NVIDIA GeForce ..."] * 2) + listing.format(name) + PAIR).to_dict()
    assert ([gpu["name"] for gpu in document["gpus"]], document["warnings"]) == ([name] * 2, [])


def test_tables_that_do_not_fit_the_matrix_are_reported():
    whole = matrix(["X PHB", "PHB X"], [0, 0])
    assert "GPU 2" in load(table(*["Tesla T4"] * 3) + whole).to_dict()["warnings"][0]
    two_machines = load(table("Tesla T4") + table("Tesla K80") + whole).to_dict()
    assert "name" not in two_machines["gpus"][0]
    assert "Tesla T4 and Tesla K80" in two_machines["warnings"][0]
    short = load(table("Tesla T4") + whole).to_dict()
    assert (short["gpus"][1]["model"], "gpu_model" in short["assumptions"]) == ("t4", True)


@pytest.mark.parametrize(
    ("text", "given", "shown", "family"),
    [
        (table(*["NVIDIA H200"] * 2) + PAIR, None, "H200", "h100"),
        (table(*["NVIDIA H200"] * 2) + PAIR, "h100", "H200", "h100"),
        (table(*["NVIDIA GeForce RTX 4080"] * 2) + PAIR, None, "RTX 4080", "rtx4090"),
        (table(*["NVIDIA GeForce ..."] * 2) + PAIR, "rtx3080ti", "RTX 3080 Ti", "rtx3090"),
        (table(*["Quadro RTX 8000"] * 2) + PAIR, "rtx2080ti", "Quadro RTX 8000", "rtx2080ti"),
        (table(*["Tesla T4"] * 2) + PAIR, "h200", "H200", "h100"),
        (PAIR, "a40", "A40", "a6000"),
        (NCCL.replace("1db5", "2335").replace('sm="70"/', 'sm="60"/'), None, "H200", "h100"),
        (NCCL.replace("1db5", "26ba").replace('sm="70"/', 'sm="60"/'), None, "L20", "l40"),
    ],
    ids=range(9),
)
def test_no_model_is_shown_under_its_familys_name(text, given, shown, family, tmp_path):
    (source := tmp_path / "source").write_text(text)
    succeeded(command("topo", source, *(["--gpu-model", given] if given else []), "-o", tmp_path / "saved.json"))
    assert json.loads((tmp_path / "saved.json").read_text())["gpus"][0]["model"] == family
    for form in ("table", "svg", "dot"):
        printed = succeeded(command("topo", tmp_path / "saved.json", "--format", form))
        assert shown in printed
        assert family not in printed.lower().replace(" ", "")


def test_a_guessed_model_is_shown_as_a_likeness(tmp_path):
    for text in (matrix(["X NV18", "NV18 X"]), NCCL.replace('device="0x1db5"', "").replace('sm="70"', 'sm="90"')):
        (source := tmp_path / "source").write_text(text)
        assert "GPU0  H100-like*" in succeeded(command("topo", source))
