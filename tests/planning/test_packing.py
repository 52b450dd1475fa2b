import random
from itertools import combinations

import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import topocomm
from tests.planning.graphs import connected_lanes, load
from tests.support.commands import matrix_text
from tests.support.values import COLLECTIVES
from topocomm.topology.presets import PRESETS

DGX = topocomm.Topology.load("dgx1-v100")


def partitions(items):
    if not items:
        yield []
        return
    for rest in partitions(items[1:]):
        yield [[items[0]], *rest]
        for index, part in enumerate(rest):
            yield [*rest[:index], [items[0], *part], *rest[index + 1 :]]


def strength(lanes, parts):
    """Every spanning tree crosses a partition once for each part but one."""
    part_of = {gpu: index for index, part in enumerate(parts) for gpu in part}
    return sum(lanes[a][b] for a, b in combinations(range(len(lanes)), 2) if part_of[a] != part_of[b]) / (
        len(parts) - 1
    )


@given(lanes=connected_lanes(most=8), data=st.data())
def test_packing_reaches_the_weakest_partition_however_the_gpus_are_numbered(tmp_path, lanes, data):
    best = min(strength(lanes, parts) for parts in partitions(list(range(len(lanes)))) if len(parts) > 1)
    order = data.draw(st.permutations(range(len(lanes))))
    for each in (lanes, [[lanes[a][b] for b in order] for a in order]):
        plan = topocomm.plan(load(each, tmp_path), "packing", "nvlink").to_dict()
        assert plan["algbw_gb_per_s"] == pytest.approx(best, rel=1e-5)
        assert plan["bound_gb_per_s"] == pytest.approx(best, rel=1e-5)
        assert strength(each, plan["cut"]["groups"]) == pytest.approx(best)


@given(lanes=connected_lanes(), collective=st.sampled_from(["broadcast", "reduce"]))
def test_a_rooted_packing_reaches_the_smallest_cut_from_its_root(tmp_path, lanes, collective):
    graph = nx.DiGraph((a, b, {"capacity": n}) for a, row in enumerate(lanes) for b, n in enumerate(row) if n)
    best = min(nx.maximum_flow_value(graph, 1, gpu) for gpu in graph if gpu != 1)
    plan = topocomm.plan(load(lanes, tmp_path), "packing", "nvlink", collective=collective, root=1).to_dict()
    assert plan["algbw_gb_per_s"] == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize("preset", PRESETS)
def test_no_algorithm_passes_the_bound_and_packing_meets_it(preset):
    machine = topocomm.Topology.load(preset)
    for collective in ("all_reduce", random.Random(preset).choice(COLLECTIVES[1:])):
        packing = topocomm.plan(machine, "packing", collective=collective).to_dict()
        assert packing["algbw_gb_per_s"] == pytest.approx(packing["bound_gb_per_s"], rel=0.011)
        for algorithm in ("kl", "ring", "direct", "ps"):
            bandwidth = topocomm.plan(machine, algorithm, collective=collective).bandwidth / 1e9
            assert bandwidth <= packing["bound_gb_per_s"] * (1 + 1e-5)


def test_among_optimal_plans_it_takes_few_and_shallow_trees():
    on_a_switch = topocomm.plan(topocomm.Topology.load("hgx-a100"), "packing", "nvlink").trees
    assert [tree.depth for tree in on_a_switch] == [1] * 8
    on_the_mesh = topocomm.plan(DGX, "packing", "nvlink").trees
    assert len(on_the_mesh) <= 16
    assert max(tree.depth for tree in on_the_mesh) == 2


def test_the_cut_of_a_badly_linked_gpu_is_named():
    cut = topocomm.plan(DGX.select([0, 1, 2, 6]), "packing", "nvlink").to_dict()["cut"]
    assert cut["groups"] == [[0, 1, 2], [6]]
    assert cut["text"] == "1 NVLink link between GPUs [0-2] and [6]"


def test_pcie_carries_a_share_beside_nvlink_only_for_large_messages():
    pair = DGX.select([0, 2])
    large = topocomm.plan(pair, "packing").to_dict()
    assert large["algbw_gb_per_s"] == pytest.approx(25 + 15.754, rel=1e-3)
    assert "host0" in str(large["trees"])
    assert "host" not in str(topocomm.plan(pair, "packing", nbytes=4096).to_dict()["trees"])


def test_with_a_server_in_host_memory_each_gpu_sends_the_message_once():
    def sent(algorithm):
        plan = topocomm.plan(topocomm.Topology.load("pcie-no-p2p"), algorithm).to_dict()
        return [each["load"] for each in plan["link_load"] if each["link"][0].startswith("gpu")]

    assert sent("ps") == pytest.approx([1] * 4)
    assert sent("ring") == pytest.approx([1.5] * 4)


def test_the_server_is_sharded_over_the_numa_nodes():
    sharded = topocomm.plan(topocomm.Topology.load("k80x8", peer_access="none"), "ps").to_dict()["trees"]
    assert [(tree["root"], tree["share"]) for tree in sharded] == [("host0", 0.5), ("host1", 0.5)]


def test_a_shape_that_nvlink_cannot_carry_is_refused():
    with pytest.raises(topocomm.TopologyError, match="no ring"):
        topocomm.plan(DGX.select([0, 1, 2, 6]), "ring", "nvlink")
    with pytest.raises(topocomm.TopologyError, match="every transfer of direct"):
        topocomm.plan(DGX, "direct", "nvlink")


def test_a_machine_too_large_to_solve_gets_a_plan_and_its_gap(tmp_path):
    chooser = random.Random(0)
    lanes = [[0] * 24 for _ in range(24)]
    for a, b in [*((gpu, (gpu + 1) % 24) for gpu in range(24)), *(chooser.sample(range(24), 2) for _ in range(20))]:
        lanes[a][b] = lanes[b][a] = chooser.randint(1, 2)
    (tmp_path / "topo.txt").write_text(matrix_text(lanes))
    plan = topocomm.plan(topocomm.Topology.load(tmp_path / "topo.txt")).to_dict()
    assert 0.8 * plan["bound_gb_per_s"] < plan["algbw_gb_per_s"] <= plan["bound_gb_per_s"] * (1 + 1e-5)
