"""Discovery through real pynvml, on virtual GPUs."""

import json

import pytest

from tests.support.commands import run, succeeded
from topocomm import Topology
from topocomm.topology.layout import Gpu
from topocomm.topology.readers import pci, sysfs

SHOW = "import json, topocomm; print(json.dumps(topocomm.Topology.load().to_dict()))"


def discovered(machine, *faults, flags=(), **variables):
    flags = [*flags, *(word for fault in faults for word in ("--fault", fault))]
    return json.loads(succeeded(run("-c", SHOW, machine=machine, flags=flags, env=variables)))


def findings(document):
    return {each["kind"]: each["gpus"] for each in document["findings"]}


def links(document, medium):
    return {tuple(each["ends"]): each for each in document["links"] if each["medium"] == medium}


@pytest.mark.parametrize("machine", ["dgx1-v100", "hgx-h100", "power9", "pcie-no-p2p"])
def test_discovery_agrees_with_the_preset(machine):
    found, preset = discovered(machine), Topology.load(machine).to_dict()
    assert found["peer_access"] == preset["peer_access"]
    assert {e: x["lanes"] for e, x in links(found, "nvlink").items()} == {
        ends: each["lanes"] for ends, each in links(preset, "nvlink").items()
    }
    assert not {"gpu_model", "nvlink_speed", "peer_access", "fabric"} & found["assumptions"].keys()


def test_grace_has_its_c2c_link():
    assert links(discovered("gh200"), "c2c")["gpu0", "numa0"]["gb_per_s"] > 400


def test_a_dead_lane_a_narrow_slot_and_an_idle_card_are_told_apart():
    document = discovered("dgx1-v100", "lane-down:0-3", "narrow:5:4", "idle:6:1")
    assert document["matrix"][0][3] == "NV1"
    assert (findings(document)["uneven_link"], findings(document)["narrow_slot"]) == ([0, 3], [5])


@pytest.mark.parametrize("fault", ["lost:2", "no-permission:2"])
def test_a_gpu_that_does_not_answer_is_left_out_and_named(fault):
    document = discovered("dgx1-v100", fault)
    assert [gpu["id"] for gpu in document["gpus"]] == [0, 1, 3, 4, 5, 6, 7]
    assert document["warnings"][0].startswith("GPU 2 is left out")
    assert not any(node["kind"] == "nvswitch" for node in document["nodes"])


def test_a_virtual_machines_nameless_switch_is_found():
    assert discovered("hgx-h100", "anonymous-switch")["matrix"][0][7] == "NV18"


def test_cuda_decides_what_visible_devices_means():
    uuids = [gpu["uuid"] for gpu in discovered("dgx1-v100")["gpus"]]
    for value, expected in [("6,1", [1, 6]), (f"{uuids[4][:14]},{uuids[2]},junk,0", [2, 4])]:
        assert [gpu["id"] for gpu in discovered("dgx1-v100", CUDA_VISIBLE_DEVICES=value)["gpus"]] == expected
    shuffled = discovered("dgx1-v100", flags=["--shuffle"], CUDA_VISIBLE_DEVICES="0,1,2,3")
    assert len(shuffled["gpus"]) == 4
    assert [gpu["id"] for gpu in shuffled["gpus"]] != [0, 1, 2, 3]
    assert "hides every GPU" in run("-c", SHOW, machine="dgx1-v100", env={"CUDA_VISIBLE_DEVICES": ""}).stderr


def test_mig_and_nccls_switch_take_peer_access_away():
    whole = discovered("hgx-h100", "mig:1")
    assert whole["peer_access"][0][:3] == [True, False, True]
    instance = discovered("hgx-h100", "mig:1", CUDA_VISIBLE_DEVICES=f"MIG-{whole['gpus'][1]['uuid']}/0/0")
    assert [gpu["id"] for gpu in instance["gpus"]] == [1]
    assert not discovered("hgx-h100", NCCL_P2P_DISABLE="1")["peer_access"][0][2]


OPTIONAL = [
    *("Name", "UUID", "PciInfo", "CpuAffinity", "MemoryAffinity", "CudaComputeCapability", "MigMode"),
    *("TopologyCommonAncestor", "MaxPcieLinkGeneration", "CurrPcieLinkWidth", "MaxPcieLinkWidth", "P2PStatus"),
    *("NvLinkState", "NvLinkVersion", "NvLinkRemotePciInfo", "NvLinkRemoteDeviceType", "FieldValues"),
]


@pytest.mark.parametrize("names", [*([name] for name in OPTIONAL), OPTIONAL], ids=lambda names: "+".join(names)[:30])
def test_any_query_may_fail_and_no_link_is_invented(names):
    error = "UNKNOWN" if len(names[0]) % 2 else "NOT_SUPPORTED"
    document = discovered("dgx1-v100", *(f"nvml:nvmlDeviceGet{name}:{error}" for name in names))
    truth = Topology.load("dgx1-v100").to_dict()["matrix"]
    assert len(document["gpus"]) == 8
    for found, true in zip(document["matrix"], truth, strict=True):
        assert all(ours == theirs for ours, theirs in zip(found, true, strict=True) if ours.startswith("NV"))


def test_without_a_driver_the_error_says_what_to_pass():
    process = run("-c", SHOW, machine="dgx1-v100", flags=["--fault", "nvml:nvmlInit:DRIVER_NOT_LOADED"])
    assert "TopologyError: NVML cannot start" in process.stderr
    assert "--topology" in process.stderr


def test_sysfs_gives_uplinks_and_sockets_and_may_be_absent(tmp_path):
    def write(folder, **files):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(f"{text}\n")

    switch = "devices/pci0000:40/0000:40:01.0/0000:41:00.0"
    write(switch, current_link_speed="8.0 GT/s PCIe", current_link_width=8)
    write(f"{switch}/0000:42:08.0/0000:43:00.0", vendor="0x10de", numa_node=3)
    write("devices/system/node/node3", cpulist="24-31,88-95")
    write("devices/system/cpu/cpu24/topology", physical_package_id=0)
    write("bus/pci/devices")
    (tmp_path / "bus/pci/devices/0000:43:00.0").symlink_to(tmp_path / switch / "0000:42:08.0/0000:43:00.0")

    shown, hidden = ((Gpu(0, bus_id=address), pci.Port(address, 4, 16)) for address in ("0000:43:00.0", "0000:44:00.0"))
    (place,) = sysfs.places([shown], tmp_path)
    assert (place.numa_node, place.socket, place.switches) == (3, 0, (pci.Port("0000:41:00.0", 3, 8),))
    assert sysfs.places([shown, hidden], tmp_path) is None
