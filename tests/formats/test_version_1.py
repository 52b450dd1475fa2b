"""The files beside this one were written by the first release, the doctor's on virtual GPUs. Never change them."""

import json
from pathlib import Path

import numpy as np
import pytest

import topocomm
from tests.support.commands import command, succeeded
from tests.support.measurements import entry_of
from topocomm import kv

HERE = Path(__file__).parent


def stored(name):
    return json.loads((HERE / name).read_text())


def assert_holds(found, expected):
    """Later versions may add fields."""
    assert {name: found[name] for name in expected.keys() - {"version"}} | {"version": 1} == expected


def test_a_topology_opens_whole():
    assert_holds(topocomm.Topology.load(HERE / "topology-1.json").to_dict(), stored("topology-1.json"))


@pytest.mark.usefixtures("empty_cache")
def test_tuning_results_are_found_and_open_whole():
    document = stored("tuning-1.json")
    with topocomm.Communicator(["cpu"] * 2) as comm:
        entry = entry_of(comm)
    document["key"] |= {name: entry.key[name] for name in ("processor", "cores")}
    assert entry.key == document["key"]
    entry.path.parent.mkdir(exist_ok=True)
    entry.path.write_text(json.dumps(document))
    for candidate in (each for row in document["rows"] for each in row["candidates"]):
        candidate |= {"protocol": None, "blocks": None, "wire": "exact", "graph_time_us": None}
    rows = [row | {"host_us": None} for row in document["rows"]]
    assert entry.read().to_dict() == {"partial": document["partial"], "fruitless": [], "rows": rows}
    with topocomm.Communicator(["cpu"] * 2) as comm:
        assert comm.explain(4096).to_dict()["choice"]["time_us"] == document["rows"][0]["candidates"][0]["time_us"]


@pytest.mark.usefixtures("empty_cache")
def test_a_doctors_report_serves_as_a_baseline():
    arguments = ("doctor", "--gpus", "0,1", "--baseline", HERE / "doctor-1.json")
    found = json.loads(succeeded(command(*arguments, "--json", machine="dgx1-v100", flags=["--timed"])))
    assert found.keys() >= stored("doctor-1.json").keys()
    worse = command(*arguments, machine="dgx1-v100", flags=["--timed", "--fault", "lane-down:0-1"])
    assert (worse.returncode, "baseline" in worse.stdout) == (1, True)


@pytest.mark.parametrize("kind", ["local", "dist_async"])
def test_a_checkpoint_opens_whole(kind):
    with kv.create(kind) as store:
        store.load(HERE / "checkpoint-1.safetensors")
        assert (store.keys(), store.learning_rate, store.num_rows("table")) == (["w", "table"], 0.5, 1)
        # The residual of 0.75 tips the first value over the threshold, and the second has only its momentum.
        assert store.pushpull("w", np.array([0.25, 0], np.float32)).tolist() == [0.5, 1.25]
        store.push("table", np.zeros((1, 2), np.float32), row_ids=[2**63 + 5])
        assert store.row_sparse_pull("table", row_ids=[2**63 + 5, 6]).ravel().tolist() == pytest.approx(
            [-1.65955722, -1.29045224, -0.38226005, -0.92621988]
        )
