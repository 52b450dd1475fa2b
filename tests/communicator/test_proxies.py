"""How many threads reduce for the GPUs, and where they run."""

import os

import pytest

import topocomm
from topocomm.runtime.cuda.scratch_layout import Pinned, ScratchLayout
from topocomm.schedule.placement import Placement
from topocomm.setup import proxies


@pytest.fixture
def threads(monkeypatch, tmp_path):
    """Gives each thread's CPUs, on a machine of two nodes with 32 CPUs each, and with these control group files."""
    for cpu in range(64):
        (tmp_path / f"node{cpu // 32}" / f"cpu{cpu}").mkdir(parents=True)
    monkeypatch.setattr(proxies, "_NODES", tmp_path)
    monkeypatch.setattr(proxies, "_CGROUPS", tmp_path)

    def of(files, allowed=range(64), gpus=range(4)):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        placement = Placement.of(topocomm.plan(topocomm.Topology.load("pcie-no-p2p").select(gpus), "ps"))
        layout = ScratchLayout(0, [0] * len(gpus), [0] * len(gpus), {-1: Pinned(0, 0)}, Pinned(0, 0))
        configs = proxies.proxy_configs(layout, {-1: 0}, {0: 0}, placement)
        return [{cpu for cpu in range(64) if each.cpus[0] >> cpu & 1} for each in configs]

    return of


def test_there_are_as_many_as_the_links_can_feed_on_the_cpus_of_their_node(threads):
    assert threads({"cpu.max": "max 100000\n"}) == [set(range(32))] * 8
    assert len(threads({}, gpus=range(2))) == 6


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({"cpu.max": "400000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "600000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_they_leave_half_of_the_quota_to_the_job(threads, files, count):
    assert len(threads(files)) == count


def test_they_keep_to_the_cpus_that_the_process_may_use(threads):
    assert threads({}, allowed=range(28, 40)) == [{28, 29, 30, 31}] * 2
    assert threads({}, allowed=[40, 41]) == [{40, 41}]
