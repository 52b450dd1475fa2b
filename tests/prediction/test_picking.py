from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import topocomm
from tests.planning.graphs import connected_lanes, load
from topocomm.prediction import picking
from topocomm.prediction.picking import Picker


def by_brute_force(machine, count, links):
    def bandwidth(subset):
        try:
            return topocomm.plan(machine.select(subset), "packing", links).to_dict()["algbw_gb_per_s"]
        except topocomm.TopologyError:
            return 0

    return max(combinations(machine.gpus, count), key=bandwidth)


@settings(max_examples=25)
@given(lanes=connected_lanes(most=6), data=st.data(), links=st.sampled_from(["all", "nvlink"]))
def test_it_equals_brute_force_on_random_graphs(tmp_path, lanes, data, links):
    machine, count = load(lanes, tmp_path), data.draw(st.integers(2, len(lanes)))
    assert Picker(machine, links).pick(count).gpus == by_brute_force(machine, count, links)


@pytest.mark.parametrize(("preset", "count"), [("dgx1-v100", 3), ("k80x8", 4), ("pcie-10", 2), ("power9", 2)])
def test_it_equals_brute_force_where_pcie_decides(preset, count):
    machine = topocomm.Topology.load(preset)
    assert Picker(machine).pick(count).gpus == by_brute_force(machine, count, "all")


def test_with_too_many_sets_it_says_that_it_did_not_try_all(monkeypatch):
    monkeypatch.setattr(picking, "_MOST_SUBSETS", 10)
    found = Picker(topocomm.Topology.load("dgx1-v100"), "nvlink").pick(2)
    assert (found.gpus, found.is_exhaustive) == ((0, 3), False)
