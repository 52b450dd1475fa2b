"""What `plan`, `pick`, `predict` and `explain` tell people to expect, and that they agree."""

import json
import re

import pytest

import topocomm
from tests.support.commands import command, matrix_text, succeeded
from tests.support.ranks import alone
from topocomm.topology.presets import PRESETS

LARGE = 256 << 20
TIMED = {"machine": "bridged-pairs", "flags": ["--timed"]}


def as_json(*arguments, **keywords):
    return json.loads(succeeded(command(*arguments, "--json", **keywords)))


def explained(preset):
    count = len(topocomm.Topology.load(preset).gpus)
    with topocomm.Communicator(range(count), topology=preset) as comm:
        return comm.explain(LARGE).to_dict()


def stand_in(topology):
    """Virtual GPUs that can all be peers, with room for as many blocks as real ones have."""
    gpus = ", ".join(f'{{ bus_id = "0000:{16 + each:02X}:00.0", switch_lanes = 6 }}' for each in topology.gpus)
    return f"""
        peer_access = "all"
        gpus = [{gpus}]
        switch_bus_ids = ["0000:05:00.0"]
        [every_gpu]
        name = "Tesla V100"
        compute_capability = 70
        memory_mib = 16384
        pcie_generation = 3
        nvlink_version = 2
        nvlink_ports = 6
        multiprocessors = 80
    """


def first_bandwidth(text):
    return float(re.search(r"([\d.]+)\s+GB/s", text)[1])


@pytest.mark.parametrize(
    "preset", [pytest.param(each, marks=() if each == "bridged-pairs" else pytest.mark.full) for each in PRESETS]
)
def test_every_command_leads_with_the_same_bandwidth(preset, tmp_path):
    count = len((topology := topocomm.Topology.load(preset)).gpus)
    (machine := tmp_path / "machine.toml").write_text(stand_in(topology))
    texts = [
        succeeded(command("plan", preset)),
        command("pick", preset, "-n", count).stderr,
        succeeded(command("predict", preset, "--gradients", "1M", "--step-ms", "1", "--algorithm", "nccl")),
    ]
    plan = as_json("plan", preset)
    assert list(map(first_bandwidth, texts)) == pytest.approx([plan["expected_gb_per_s"]] * 3, rel=0.01)
    in_a_job = alone(explained, preset, machine=machine, env={"TOPOCOMM_PROBE": "0"})
    for name in ("topocomm", "nccl"):
        assert in_a_job[name]["time_us"] == pytest.approx(plan["verdict"][-1][name]["time_us"], rel=0.01)
    assert preset.startswith("hgx") or plan["expected_gb_per_s"] < plan["algbw_gb_per_s"]


def test_the_verdict_says_where_topocomm_will_not_help_and_what_is_assumed(tmp_path):
    def opening(*arguments):
        return " ".join(succeeded(command("plan", *arguments)).partition("Every algorithm")[0].split())

    assert "At 256 MiB, it will not help" in opening("hgx-h100")
    assert "assumption" not in opening("hgx-h100")
    (pasted := tmp_path / "pasted.txt").write_text(matrix_text([[0] * 4] * 4).replace("SYS", "PHB"))
    cards = (pasted, "--gpu-model", "rtx3090")
    assert "matters most is that every slot has its card's full width. With one x4 slot" in opening(*cards)
    assert "32 MiB and 256 MiB, it will not help" in opening(*cards, "--pcie-width", "8,8,4,4")
    assert "At 32 MiB and 256 MiB, NCCL's settings are the whole gain" in opening("bridged-pairs")
    assert "NCCL will not be used: it does not add" in opening("dgx-station", "--deterministic")
    small, *_, large = as_json("plan", "hgx-h100")["verdict"]
    assert (small["gain"] > 1, large["gain"] < 1, large["auto"], large["origin"]) == (True, True, "nccl", "modelled")


@pytest.mark.parametrize("preset", ["dgx1-v100", "bridged-pairs", "pcie-no-p2p"])
def test_a_verdicts_range_covers_the_models_known_errors(preset):
    for each in as_json("plan", preset)["verdict"]:
        own, usual, tuned = (each[name]["time_us"] for name in ("topocomm", "nccl", "nccl_tuned"))
        # The most by which the estimate has been too long for a published run of NCCL.
        error = ((1.78, 1.26), (1.37, 1.10))[preset == "dgx1-v100"][each["bytes"] >= 16 << 20]
        for (least, most), rival in ((each["over_nccl"], usual), (each["over_tuned_nccl"], tuned)):
            assert 1 <= least <= max(1, tuned / error / own)
            assert most == pytest.approx(rival / min(own, tuned), rel=0.05)


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.full
def test_commands_and_jobs_know_what_the_doctor_has_found():
    faulty = {"machine": "dgx1-v100", "flags": ["--timed", "--fault", "drop:0-3", "--fault", "slow:1-2:5"]}
    among = ("--gpus", "0-3")
    assert as_json("pick", "-n", 2, *among, **faulty)["gpus"] == [0, 3]
    assert command("doctor", *among, **faulty).returncode == 1
    assert as_json("pick", "-n", 2, *among, "--pcie-generation", 3, **faulty)["gpus"] == [2, 3]
    shown = as_json("topo", *among, **faulty)
    assert (shown["peer_access"][0][3], shown["bandwidth_gb_per_s"][1][2]) == (False, pytest.approx(10, rel=0.1))
    verdict = as_json("plan", *among, **faulty)["verdict"]
    assert {each["nccl"]["name"] for each in verdict} == {"nccl, NCCL_P2P_LEVEL=LOC"}
    assert alone(rate_in_a_job, **faulty) == shown["bandwidth_gb_per_s"][1][2]


def rate_in_a_job():
    with topocomm.Communicator([1, 2], engine="fused") as comm:
        return comm.topology.to_dict()["bandwidth_gb_per_s"][0][1]


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.full
def test_the_verdict_has_the_times_that_tune_has_measured():
    live, gpus = TIMED | {"env": {"TOPOCOMM_PROBE": "0"}}, ("--gpus", "0,1")
    (row,) = as_json("tune", *gpus, "-b", "1M", "-e", "1M", "--budget", "0.5", **live)["rows"]
    times = {each["engine"] == "nccl": each["time_us"] for each in reversed(row["candidates"])}
    by_size = {each["bytes"]: each for each in as_json("plan", *gpus, "--size", "2M", **live)["verdict"]}
    assert [each["origin"] for each in by_size.values()] == ["modelled", "measured", "scaled", "modelled", "modelled"]
    found = [by_size[1 << 20][each]["time_us"] for each in ("topocomm", "nccl")]
    assert found == pytest.approx([times[False], times[True]], abs=0.01)


def predicted(*flags):
    return as_json("predict", "--algorithm", "nccl", *flags)


def test_predict_shows_before_and_after():
    box = ("pcie-no-p2p", "--gpu-model", "rtx3090", "--model", "vgg16", "--step-ms", "30")
    changed = predicted(*box, "--bridge", "0-1")
    assert changed["before"] == predicted(*box)["expected"]
    assert changed["expected"][0]["speedup"] > changed["before"][0]["speedup"]
    one_card = succeeded(command("predict", *box, "--gpus", "0", "--add-gpus", "1"))
    assert "from 1.00x to" in one_card


def test_predict_knows_fsdp_and_tensor_parallelism():
    def call(collective, nbytes):
        return topocomm.plan(machine, "nccl", nbytes=nbytes, collective=collective).to_dict()["predicted_us"] / 1e3

    def on_four(*flags):
        document = predicted("pcie-p2p", "--model", "llama-7b", "--step-ms", "1000", *flags)
        assert document["gradient_bytes"] == 2 * 6_738_415_616
        return document["rows"][-1], [each["count"] for each in document["rows"]]

    machine, layer = topocomm.Topology.load("pcie-p2p"), 2 * 202_383_360
    for workload, tokens in {"decode": 1, "prefill": 2048}.items():
        row, counts = on_four("--workload", workload)
        waiting = 65 * call("all_reduce", tokens * 8192) + call("all_gather", 64_000)
        assert (row["step_ms"], counts) == (pytest.approx(250 + waiting, abs=0.01), [2, 4])
    (apart, _), (overlapped, _) = on_four("--no-overlap"), on_four()
    in_layers = 32 * (2 * call("all_gather", layer) + call("reduce_scatter", layer))
    assert apart["step_ms"] == pytest.approx(1000 + in_layers, rel=0.03)
    assert max(1000, in_layers) < overlapped["step_ms"] < 0.7 * apart["step_ms"]


def test_the_verdict_is_for_a_job_with_these_variables(monkeypatch):
    monkeypatch.setenv("TOPOCOMM_WIRE", "int8")
    assert as_json("plan", "desktop-pair")["verdict"][-1]["auto"].endswith("int8")
    monkeypatch.setenv("TOPOCOMM_MAX_BLOCKS", "2")
    assert as_json("plan", "desktop-pair")["verdict"][-1]["nccl"] is None
