"""The doctor as a monitor calls it: passively, with its output parsed, and on a broken node."""

import json
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.commands import ROOT, command, succeeded
from topocomm.cli import doctor_metrics
from topocomm.health import diagnosis

pytestmark = pytest.mark.usefixtures("empty_cache")
NO_DRIVER = "nvml:nvmlInit:DRIVER_NOT_LOADED"


def doctor(*arguments, faults=(), machine="pcie-no-p2p", flags=(), env=None):
    flags = [*flags, *(word for each in faults for word in ("--fault", each))]
    return command("doctor", *arguments, machine=machine, flags=flags, env=env)


def outcome(process):
    found = json.loads(process.stdout)
    findings = [(each["kind"], *each["gpus"]) for each in found["problems"] + found["warnings"]]
    return process.returncode, found["status"], findings


def samples(text):
    families = text_string_to_metric_families(text)
    found = [
        ((each.name.removeprefix("topocomm_"), *each.labels.values()), each.value)
        for one in families
        for each in one.samples
    ]
    assert len(dict(found)) == len(found)
    return dict(found)


@pytest.mark.parametrize(
    ("faults", "arguments", "env"),
    [
        ([NO_DRIVER], [], None),
        ([NO_DRIVER], ["--passive"], None),
        (["nvml:nvmlDeviceGetCount:UNKNOWN"], [], None),
        ([f"lost:{gpu}" for gpu in range(4)], [], None),
        ([], [], {"CUDA_VISIBLE_DEVICES": ""}),
    ],
)
def test_a_node_without_gpus_fails_with_a_document_and_keeps_its_baseline(faults, arguments, env, tmp_path):
    (saved := tmp_path / "node.json").write_text("healthy")
    assert outcome(doctor("--json", "--save", saved, *arguments, faults=faults, env=env)) == (
        1,
        "failed",
        [("no_gpus",)],
    )
    assert saved.read_text() == "healthy"


def test_bad_arguments_give_a_document_too():
    assert outcome(doctor("--json", "--passive", "--gpus", "9")) == (2, "failed", [("error",)])


def test_an_nvml_that_hangs_fails(monkeypatch):
    monkeypatch.setattr(diagnosis, "_NVML_SECONDS", 0.01)
    monkeypatch.setattr(diagnosis, "discover", lambda _: is_over.wait())
    is_over = threading.Event()
    process = command("doctor", "--json")
    assert (outcome(process), "NVML has not answered" in process.stdout) == ((1, "failed", [("no_gpus",)]), True)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("narrow:2:8", (0, "ok", [])),
        ("idle:2:1", (0, "ok", [])),
        ("narrow:2:4", (1, "warnings", [("narrow_slot", 2)])),
        ("narrow:2:1", (1, "warnings", [("narrow_slot", 2)])),
        ("nvml:nvmlDeviceGetCurrPcieLinkWidth:UNKNOWN", (1, "warnings", [("nvml_error",)])),
        ("lost:1", (1, "failed", [("lost_gpu", 1)])),
    ],
)
def test_a_passive_run_sees_slots_and_lost_gpus_and_calls_only_nvml(fault, expected, tmp_path):
    flags, hidden = ["--report", tmp_path / "calls.json"], {"CUDA_VISIBLE_DEVICES": "0"}
    assert outcome(doctor("--passive", "--strict", "--json", faults=[fault], flags=flags, env=hidden)) == expected
    calls = json.loads((tmp_path / "calls.json").read_text())["calls"]
    assert not [name for name in calls if not name.startswith("nvml")]


@pytest.mark.parametrize("machine", ["dgx1-v100", "gh200", "power9", "pcie-10"])
def test_healthy_machines_pass_passively(machine):
    assert "OK: no problem" in succeeded(doctor("--passive", "--strict", machine=machine))


def test_metrics_have_a_failed_link_and_a_passive_run_remembers_it(tmp_path):
    broken = {"machine": "bridged-pairs", "faults": ["corrupt:0-1"], "flags": ["--timed"]}
    assert doctor("--gpus", "0-2", "-o", tmp_path / "gpus.prom", **broken).returncode == 1
    found = samples((tmp_path / "gpus.prom").read_text())
    assert (found["doctor_ok",], found["link_ok", "0", "1"], found["link_ok", "1", "0"]) == (0, 0, 1)
    assert (found["pcie_lanes", "2"], found["nvlink_lanes", "0"]) == (16, 4)
    assert 1e9 < found["copy_bytes_per_second", "0", "2"] < 32e9
    later = samples(doctor("--passive", "--format", "prometheus", **broken).stdout)
    assert (later["doctor_ok",], later["doctor_findings", "problem", "link_corrupts", "0,1"]) == (0, 1)
    assert not [key for key in later if key[0].startswith(("copy", "link", "to_host"))]


def test_metrics_without_a_driver_and_with_any_name():
    assert samples(doctor("--format", "prometheus", faults=[NO_DRIVER]).stdout)["doctor_ok",] == 0
    document = json.loads((ROOT / "tests/formats/doctor-1.json").read_text())
    document |= {"passive": False, "warnings": [], "time": "2026-01-01T00:00:00+00:00"}
    document["topology"]["gpus"][0]["name"] = name = 'a"} 1\nup{b="\\'
    assert [key[2] for key in samples(doctor_metrics.text(document)) if key[:2] == ("gpu_info", "0")] == [name]
