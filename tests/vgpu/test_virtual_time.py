"""With --timed, events measure the model. Nothing here depends on the wall clock."""

import pytest

TIMED = "--machine dgx1-v100 --timed"
# Microseconds for a mebibyte.
LANE, PCIE = 2**20 / 25_781, 2**20 / (16 * 985)


def expected(pair=1, nvlink=1, host=1, nccl=1, nccl_latency=10):
    lane, pcie = LANE * nvlink, PCIE * host
    times = {
        "one lane": 3 + lane * pair,
        "two lanes": 3 + lane / 2,
        "shared link": 3 + 2 * lane * pair,
        "separate links": 3 + lane * pair,
        "staged": 4 + 2 * pcie,
        "kernel to peer": 4 + lane * pair,
        "kernel to host": 4 + pcie,
        "small nccl": nccl_latency + 1,
        "large nccl": nccl_latency + 1 + lane * nccl,
    }
    return pytest.approx(times, rel=0.001)


def test_transfers_take_their_links_time(launch):
    assert launch(TIMED, "timing.transfers").result == expected()


def test_each_fault_slows_its_own_part(launch):
    faults = "slow:1-0:5 slow:nvlink:2 slow:host:3 slow:nccl:7 latency:nccl:250"
    outcome = launch(f"{TIMED} --seed 1 --fault " + faults.replace(" ", " --fault "), "timing.transfers")
    assert outcome.result == expected(pair=5, nvlink=2, host=3, nccl=7, nccl_latency=250)


def test_time_follows_flags_between_processes(launch):
    """The second stage lags by one chunk, although in real time it starts after the first has ended."""
    chunk = LANE / 16 + 1
    assert launch(TIMED, "timing.pipeline").result == pytest.approx([3 + 16 * chunk, 4 + 17 * chunk], rel=0.001)


def test_an_event_node_delays_only_what_depends_on_it(launch):
    assert launch(TIMED, "timing.event_nodes").result == pytest.approx([9, 13, 9])


def test_slow_links_look_healthy_to_nvml(launch):
    slowed = launch(f"{TIMED} --fault slow:0-1:9 --fault slow:nvlink:9 --fault slow:host:9", "discovery.nvml")
    assert slowed.result == launch(TIMED, "discovery.nvml").result
