"""Faults damage the data that goes directly from one GPU to another."""

BROKEN = "--machine dgx1-v100 --fault drop:0-1 --fault corrupt:0-2 --fault hang:0-3"
PAIRS = [(1, 0), (0, 1), (0, 2), (0, 3)]


def test_direct_copies_suffer(launch):
    assert launch(BROKEN, "copies.fates", PAIRS, True).result == ["intact", "dropped", "corrupted", "hung"]
