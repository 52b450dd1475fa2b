"""Faults damage the data that goes directly from one GPU to another, or take a feature away."""

import pytest

BROKEN = "--machine dgx1-v100 --fault drop:0-1 --fault corrupt:0-2 --fault hang:0-3"
PAIRS = [(1, 0), (0, 1), (0, 2), (0, 3)]


def test_only_direct_traffic_suffers(launch):
    direct = ["copy", "stores", "loads"]
    assert launch(BROKEN, "copies.fates", PAIRS, ["staged copy", *direct]).result == {
        "staged copy": ["intact"] * 4,
        **{way: ["intact", "dropped", "corrupted", "hung"] for way in direct},
    }


@pytest.mark.parametrize(("fault", "step"), [("no-ipc", "export"), ("no-ipc:open", "open")])
def test_ipc_may_be_missing(launch, fault, step):
    assert launch(f"--machine one-h100 --fault {fault}", "copies.share").result == [
        step,
        "cudaErrorInvalidResourceHandle",
    ]
