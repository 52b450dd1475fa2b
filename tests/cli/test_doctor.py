import json
import os
import signal
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from socket import gethostname

import pytest

import topocomm
from tests.support.commands import command, succeeded
from tests.support.health import FAULTS, in_one_process
from tests.support.ranks import alone, on_ranks
from topocomm.devices import PeerInfo
from topocomm.health import causes, link_speeds
from topocomm.health.link_speeds import Speeds, measured_topology
from topocomm.topology.baseline import losses, slowdowns
from topocomm.topology.machine import from_dict

pytestmark = pytest.mark.usefixtures("empty_cache")


def doctor(*arguments, machine="dgx1-v100", faults=(), flags=()):
    flags = ["--timed", *flags, *(word for each in faults for word in ("--fault", each))]
    return command("doctor", *arguments, machine=machine, flags=flags)


def test_a_healthy_machine_passes_and_its_measured_topology_shows_what_nvml_does_not(tmp_path):
    process = doctor(
        "--gpus", "0-3", "--json", "--save", tmp_path / "m.json", faults=["slow:0-3:5"], flags=["--shuffle"]
    )
    found = json.loads(succeeded(process))
    assert (found["format"], found["origin"], found["ok"]) == ("topocomm.doctor", "measured", True)
    assert found["paths"] == {"fused": "ok", "copy": "ok", "nccl": "ok"}
    assert found["bandwidth_gb_per_s"][0][1:] == pytest.approx([25, 25, 10], rel=0.25)
    assert all(0 < each < 10 for each in found["latency_us"][0][1:])
    kinds = [(each["kind"], each["gpus"]) for each in found["notes"]]
    assert [each for each in kinds if each[0] in ("slow_link", "shared_uplink")] == [
        ("slow_link", [0, 3]),
        ("shared_uplink", [0, 1]),
        ("shared_uplink", [2, 3]),
    ]
    measured = topocomm.Topology.load(tmp_path / "m.json")
    assert measured.to_dict()["origin"] == "measured"
    assert measured.to_dict()["bandwidth_gb_per_s"][0][3] == pytest.approx(10, rel=0.1)
    load = {
        tuple(each["link"]): each["load"] for each in topocomm.plan(measured, links="nvlink").to_dict()["link_load"]
    }
    assert load["gpu0", "gpu3"] < load["gpu0", "gpu1"]


def timed_on_a_busy_host():
    """The child that times copies is stopped, for two milliseconds at a time."""

    def interrupt():
        while not is_done.is_set():
            for child in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
                with suppress(ProcessLookupError):
                    os.kill(int(child), signal.SIGSTOP)
                    time.sleep(2e-3)
                    os.kill(int(child), signal.SIGCONT)
            time.sleep(1e-3)

    bus_ids, is_done = [PeerInfo.of(ordinal).bus_id for ordinal in (0, 1)], threading.Event()
    threading.Thread(target=interrupt).start()
    try:
        return list(link_speeds.measure([0, 1], bus_ids, [(0, 1)]).alone.values())
    finally:
        is_done.set()


def test_a_busy_host_does_not_make_a_link_seem_slow():
    assert alone(timed_on_a_busy_host, machine="hgx-h100", flags=["--timed"]) == pytest.approx([450, 450], rel=0.05)


@pytest.mark.parametrize(
    "fault", ["corrupt", *(pytest.param(each, marks=pytest.mark.full) for each in ("drop", "hang"))]
)
def test_a_bad_link_is_named_though_the_cache_says_that_it_works_and_jobs_then_know(fault):
    on_ranks(in_one_process, 0, [0, 1], 1, machine="dgx1-v100", env={"TOPOCOMM_ENGINE": "fused"})
    process = doctor("--gpus", "0,1", faults=[f"{fault}:0-1"])
    assert process.returncode == 1
    assert f"The link from GPU 0 to GPU 1 (NV1) {FAULTS[fault]}" in process.stdout
    assert "GPU 1 to GPU 0" not in process.stdout
    job = on_ranks(in_one_process, 0, [0, 1], 1, machine="dgx1-v100", flags=["--fault", f"{fault}:0-1"])
    # The doctor has not tried NCCL, which the job keeps off that link.
    assert job[0]["children"] == ["topocomm.setup.self_test"]


@pytest.mark.full
@pytest.mark.parametrize("machine", ["hgx-h100", "pcie-10", "bridged-pairs", "gh200", "power9"])
def test_every_healthy_machine_passes_against_its_own_baseline(machine, tmp_path):
    (tmp_path / "b.json").write_text(succeeded(doctor("--json", machine=machine)))
    assert "OK: no problem" in succeeded(doctor("--baseline", tmp_path / "b.json", machine=machine))


@pytest.mark.full
def test_a_lost_lane_fails_the_baseline_and_missing_nccl_is_a_note(tmp_path):
    succeeded(command("topo", "-o", tmp_path / "b.json", machine="bridged-pairs"))
    arguments = ("--gpus", "0,1", "--baseline", tmp_path / "b.json", "--json")
    process = doctor(*arguments, machine="bridged-pairs", faults=["lane-down:0-1"], flags=["--no-nccl"])
    found = json.loads(process.stdout)
    assert (process.returncode, [each["kind"] for each in found["problems"]]) == (1, ["lost_lane"])
    assert "missing_library" in [each["kind"] for each in found["notes"]]


@pytest.mark.full
def test_a_lost_gpu_fails_and_a_missing_lane_or_a_slow_slot_warns():
    def outcome(fault, *arguments):
        process = doctor("--json", *arguments, machine="bridged-pairs", faults=[fault], flags=["--no-nccl"])
        found = json.loads(process.stdout)
        assert (found["host"], datetime.fromisoformat(found["time"]) <= datetime.now(UTC)) == (gethostname(), True)
        return process.returncode, found["status"], [each["kind"] for each in found["problems"] + found["warnings"]]

    assert outcome("lost:2") == (1, "failed", ["lost_gpu"])
    assert outcome("lost:2", "--gpus", "2") == (1, "failed", ["lost_gpu"])
    assert outcome("lane-down:0-1", "--gpus", "0,1", "--strict") == (1, "warnings", ["uneven_link"])
    assert outcome("slow:host:10", "--gpus", "0") == (0, "warnings", ["slow_link"])


@pytest.mark.full
@pytest.mark.parametrize(("gpus", "status"), [("0-2", "failed"), ("0,1", "warnings")])
def test_a_lost_gpu_fails_if_it_is_asked_for_and_the_others_are_still_tested(gpus, status):
    found = json.loads(doctor("--json", "--gpus", gpus, machine="bridged-pairs", faults=["lost:2"]).stdout)
    assert (found["status"], found["paths"]["fused"], len(found["bandwidth_gb_per_s"])) == (status, "ok", 2)


@pytest.mark.parametrize(("share", "kinds"), [(0.9, []), (0.7, ["slower_link"]), (0.1, ["far_slower_link"])])
def test_a_link_that_is_slower_than_its_baseline(share, kinds):
    def measured(rate):
        return measured_topology(machine, Speeds(alone={(0, 1): rate, (1, 0): 50}))

    machine = topocomm.Topology.load("bridged-pairs")
    assert [each.kind for each in slowdowns(measured(50), measured(50 * share))] == kinds
    assert not list(slowdowns(machine, measured(50 * share)))


def live(machine, *faults):
    flags = [word for each in faults for word in ("--fault", each)]
    return from_dict(json.loads(succeeded(command("topo", "--json", machine=machine, flags=flags))))


@pytest.mark.parametrize(
    ("machine", "faults", "lost"),
    [
        ("dgx1-v100", ["idle:3:1"], []),
        ("dgx1-v100", ["narrow:2:8", "lane-down:0-1"], [("lost_lane", (0, 1)), ("narrowed_slot", (2,))]),
        ("hgx-h100", ["lane-down:5-switch"], [("lost_lane", (5,))]),
        ("pcie-no-p2p", ["lost:1"], [("lost_gpu", ())]),
    ],
)
def test_losses_against_a_baseline(machine, faults, lost):
    before, now = live(machine), live(machine, *faults)
    found = [(each.kind, each.gpus) for each in losses(before, now, is_whole=True)]
    assert [each for each in found if each[0] != "lost_peer_access"] == lost
    assert not list(losses(now, before, is_whole=True))


def sysfs(root, control, iommu="identity", visible=4096):
    """A GPU below a switch, whose downstream port has error reporting and then ACS."""
    chain = root / "devices/pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:08.0"
    (chain / "0000:03:00.0/iommu_group").mkdir(parents=True)
    (chain / "0000:03:00.0/iommu_group/type").write_text(f"{iommu}\n")
    config = bytearray(4096)
    (chain.parent / "config").write_bytes(config[:visible])
    config[0x100:0x104] = (0x148 << 20 | 1 << 16 | 0x0001).to_bytes(4, "little")
    config[0x148:0x150] = (1 << 16 | 0x000D).to_bytes(4, "little") + b"\x5f\0" + control.to_bytes(2, "little")
    (chain / "config").write_bytes(config[:visible])
    (root / "bus/pci/devices").mkdir(parents=True)
    (root / "bus/pci/devices/0000:03:00.0").symlink_to(chain / "0000:03:00.0")
    return root


@pytest.mark.parametrize(
    ("settings", "kinds"),
    [((0,), []), ((0x1D,), ["acs"]), ((0x01, "DMA-FQ"), ["iommu"]), ((0x1D, "identity", 64), ["acs_or_iommu"])],
)
def test_acs_and_the_iommu_are_read_from_sysfs(tmp_path, settings, kinds):
    found = list(causes.of_pcie({4: "0000:03:00.0"}, True, sysfs(tmp_path, *settings)))
    assert [(each.kind, each.gpus) for each in found] == [(kind, (4,)) for kind in kinds]


def test_a_small_dev_shm_is_named(monkeypatch):
    from os import statvfs_result

    monkeypatch.setattr("os.statvfs", lambda _: statvfs_result((4096, 4096, 16384, 16384, 16384, 0, 0, 0, 0, 255)))
    assert "only 64 MiB free" in next(causes.of_shared_memory()).text


def test_bad_input_exits_2_before_anything_is_tested(tmp_path):
    (tmp_path / "b.json").write_text('{"format": "topocomm.bench", "version": 1}')
    for arguments in (("--baseline", tmp_path / "b.json"), ("--save", "/no/such/folder/m.json"), ("--gpus", "9")):
        process = command("doctor", *arguments)
        assert (process.returncode, process.stdout, "Sending" in process.stderr) == (2, "", False)
