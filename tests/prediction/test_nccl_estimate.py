import pytest

import topocomm
from bench.nccl_model import LAUNCH_US_PER_GPU

DGX = topocomm.Topology.load("dgx1-v100")


# Microseconds in published runs of nccl-tests' all_reduce_perf; docs/developers/costs.md credits them.
@pytest.mark.parametrize(
    ("preset", "gpus", "mib", "published"),
    [
        ("dgx1-v100", 8, 1024, 14027),
        ("hgx-a100", 8, 64, 584.5),
        ("hgx-a100", 8, 8192, 63896),
        ("hgx-a100", 2, 384, 2019),
        ("hgx-h100", 8, 64, 313.7),
        ("hgx-h100", 8, 1024, 4001),
    ],
)
def test_the_estimate_is_near_published_runs(preset, gpus, mib, published):
    machine = topocomm.Topology.load(preset).select(range(gpus))
    plan = topocomm.plan(machine, "nccl", nbytes=mib << 20).to_dict()
    assert plan["predicted_us"] == pytest.approx(published, rel=0.2)
    assert (plan["origin"], plan["kind"]) == ("modelled", "estimate")


@pytest.mark.parametrize(
    ("gpus", "lanes", "variant"), [(range(8), 24 / 7, "rings"), ([0, 1, 2, 6], 1, "chains"), ([0, 3], 2, "rings")]
)
def test_it_finds_the_rings_or_chains_that_nvlink_allows(gpus, lanes, variant):
    plan = topocomm.plan(DGX.select(gpus), "nccl").to_dict()
    assert (plan["algbw_gb_per_s"], plan["variant"]) == (pytest.approx(25 * lanes, rel=1e-4), variant)


@pytest.mark.parametrize(
    ("preset", "gpus", "kib", "published"),
    [("hgx-a100", 2, 3, 10.1), ("hgx-a100", 8, 3, 23.58), ("hgx-a100", 8, 4, 35.92), ("hgx-a100", 8, 1024, 74.78)],
)
def test_small_messages_are_within_half_of_published_runs(preset, gpus, kib, published):
    machine = topocomm.Topology.load(preset).select(range(gpus))
    # These runs drove all their GPUs from one process, which the model does not.
    modelled = topocomm.plan(machine, "nccl", nbytes=kib << 10).to_dict()["predicted_us"] + LAUNCH_US_PER_GPU * (
        gpus - 1
    )
    assert 1 / 1.5 < modelled / published < 1.5


def test_it_crosses_a_cpu_by_peer_access_only_for_two_gpus_or_if_told_to(monkeypatch):
    machine = topocomm.Topology.load("pcie-p2p")

    def uses_host_memory(gpus):
        return any(
            each["medium"] == "memory" for each in topocomm.plan(machine.select(gpus), "nccl").to_dict()["link_load"]
        )

    assert (uses_host_memory([0, 1]), uses_host_memory([0, 1, 2])) == (False, True)
    monkeypatch.setenv("NCCL_P2P_LEVEL", "SYS")
    assert not uses_host_memory([0, 1, 2])


def test_the_same_ring_takes_both_libraries_the_same_time():
    machine = topocomm.Topology.load("pcie-no-p2p")
    ours, theirs = (topocomm.plan(machine, name, nbytes=4 << 20).to_dict()["predicted_us"] for name in ("ring", "nccl"))
    assert ours == pytest.approx(theirs, rel=0.01)


def test_it_is_never_offered_as_deterministic():
    with pytest.raises(ValueError, match="left to right"):
        topocomm.plan(DGX, "nccl", deterministic=True)


def test_it_gets_the_blocks_that_its_busiest_gpu_needs():
    # The root of a gather sends nothing, and that of a scatter sends everything.
    gather, scatter = (topocomm.plan(DGX, "nccl", nbytes=256 << 20, collective=each) for each in ("gather", "scatter"))
    assert gather.seconds == pytest.approx(scatter.seconds, rel=0.1)
