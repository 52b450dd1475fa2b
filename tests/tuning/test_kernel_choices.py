"""The tuner's choice of a protocol and of a number of blocks."""

import json

import pytest

import topocomm
from tests.support.commands import command, succeeded
from tests.support.gpus import to_gpus, to_host
from tests.support.values import assert_same_bits, whole_numbers
from topocomm.core.structs import c
from topocomm.runtime.executor import FUSED
from topocomm.tuning import statistics
from topocomm.tuning.candidates import Candidate

pytestmark = pytest.mark.usefixtures("empty_cache")
UNPROBED = {"TOPOCOMM_PROBE": "0"}
USUAL = Candidate("direct", "two-shot", FUSED)


@pytest.mark.parametrize(("half", "quarter", "chosen"), [(1.01, 1.015, 2), (1.01, 1.2, 4), (1.1, 1.2, 0)])
def test_among_near_equal_times_the_fewest_blocks_win(half, quarter, chosen):
    seconds = {
        USUAL: 1,
        USUAL._replace(blocks=4): half,
        USUAL._replace(blocks=2): quarter,
        USUAL._replace(blocks=16): 0.99,
    }
    rounds = {candidate: dict.fromkeys(range(8), each) for candidate, each in seconds.items()}
    assert statistics.choice(rounds, [USUAL], lambda each: each.blocks or 8) == USUAL._replace(blocks=chosen)


@pytest.mark.full
def test_tune_tries_other_numbers_of_blocks_and_stores_them():
    arguments = ("tune", "--gpus", "0,1,2", "-b", "64K", "-e", "64K", "--json")
    document = json.loads(succeeded(command(*arguments, machine="pcie-10", flags=["--timed"], env=UNPROBED)))
    candidates = document["rows"][0]["candidates"]
    assert document["version"] == 3
    assert {each["protocol"] for each in candidates} == {None, "push", "low-latency", "pull", "one-peer"}
    assert len({each["blocks"] for each in candidates}) > 1


def test_a_table_too_long_for_shared_memory_is_pushed(cupy, one_engine, monkeypatch, caplog):
    monkeypatch.setenv("TOPOCOMM_PROTOCOL", "low-latency")
    monkeypatch.setattr(c, "MOST_SHARED_BYTES", 256)
    values = whole_numbers(3, 100)
    with topocomm.Communicator([0] * 3) as comm, caplog.at_level("INFO", "topocomm"):
        assert_same_bits(to_host(comm.all_reduce(to_gpus(values, [0] * 3))), [sum(values)] * 3)
    assert "too many steps for that protocol" in caplog.text
