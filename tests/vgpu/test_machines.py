"""What NVML and CUDA say about each machine, whole or broken."""

from collections import Counter

import pytest

from tools.vgpu import VgpuError, machine


def test_dgx1_is_a_cube_mesh(launch):
    gpus = launch("--machine dgx1-v100", "discovery.nvml").result
    index = {gpu["bus_id"]: number for number, gpu in enumerate(gpus)}
    assert gpus[0]["name"] == "Virtual Tesla V100-SXM2-32GB"
    assert Counter(index[remote] for remote in gpus[0]["remotes"]) == {1: 1, 2: 1, 3: 2, 4: 2}
    assert gpus[0]["readable"] == [True] * 5 + [False] * 3


@pytest.mark.parametrize(
    ("name", "count", "remote_types"),
    [
        ("hgx-h100", 8, [2] * 18),
        ("bridged-pairs", 4, [0] * 4),
        ("pcie-no-p2p", 4, []),
        ("power9", 4, [0, 0, 0, 1, 1, 1]),
        ("gh200", 4, [0] * 18),
    ],
)
def test_lanes_of_other_machines(launch, name, count, remote_types):
    gpus = launch(f"--machine {name}", "discovery.nvml").result
    assert [gpu["remote_types"] for gpu in gpus] == [remote_types] * count


def test_faults_change_nvmls_answers(launch):
    faults = ["lane-down:0-3", "lost:6", "no-permission:7", "narrow:1:4", "nvml:nvmlDeviceGetName:NOT_SUPPORTED"]
    gpus = launch(" --fault ".join(["--machine dgx1-v100", *faults]), "discovery.nvml").result
    assert [len(gpu["remotes"]) for gpu in gpus[:4]] == [5, 6, 6, 5]
    assert [gpu["width"] for gpu in gpus[:2]] == [16, 4]
    assert gpus[0]["name"] == "NotSupported"
    assert gpus[6:] == ["GpuIsLost", "NoPermission"]


@pytest.mark.parametrize(("visible", "order"), [("2,0", [2, 0]), ("1,9,2", [1]), ("", 100)])
def test_cuda_visible_devices(launch, visible, order):
    assert launch("--machine bridged-pairs", "discovery.cuda_order", CUDA_VISIBLE_DEVICES=visible).result == order


def test_shuffle_gives_cuda_another_order(launch):
    order = launch("--machine dgx1-v100 --shuffle", "discovery.cuda_order").result
    assert order != sorted(order) == list(range(8))
    by_bus_id = launch("--machine dgx1-v100 --shuffle", "discovery.cuda_order", CUDA_DEVICE_ORDER="PCI_BUS_ID")
    assert by_bus_id.result == sorted(order)


def test_a_gpu_has_at_most_eight_peers(launch):
    too_many_peers = 711
    assert launch("--machine pcie-10", "discovery.enable_all_peers").result == [0] * 8 + [too_many_peers]


@pytest.mark.parametrize(
    ("text", "message"), [("gpus = 3", "must be a list"), ('peer_access = "all"\ngpus = [{}]', "GPU 0 lacks name")]
)
def test_bad_machine_files_are_explained(tmp_path, text, message):
    (tmp_path / "machine.toml").write_text(text)
    with pytest.raises(VgpuError, match=message):
        machine.load(tmp_path / "machine.toml")
