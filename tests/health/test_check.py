import json
import os
import subprocess
import sys
import time

import pytest

import topocomm
from tests.support import cases
from tests.support.health import FAULTS, in_one_process, watch_children
from tests.support.ranks import Job, on_ranks
from tools import vgpu
from topocomm.health import link_probe
from topocomm.health.child import Child, ChildFailedError, ChildSilentError

pytestmark = pytest.mark.usefixtures("empty_cache")
full = pytest.mark.full


def in_processes():
    children = watch_children()
    with topocomm.init(timeout=20) as comm:
        cases.every_collective(comm, 3000)
        children = [each for each in children if each.startswith("topocomm")]
        return {"children": children, "access": comm.topology.to_dict()["peer_access"], **comm.explain(40).to_dict()}


@pytest.mark.parametrize("fault", [pytest.param("drop", marks=full), "hang", pytest.param("corrupt", marks=full)])
def test_a_bad_link_is_named_once_and_planned_around(fault):
    outcome = on_ranks(in_one_process, 0, [0, 1, 2], machine="dgx1-v100", flags=["--fault", f"{fault}:0-1"])
    assert outcome.stderr.count("GPU 0 to GPU 1") == 1
    assert f"The link from GPU 0 to GPU 1 {FAULTS[fault]}" in outcome.stderr
    assert outcome[0]["choice"]["name"] == "nccl, NCCL_P2P_LEVEL=LOC"


@pytest.mark.parametrize("fault", ["corrupt", pytest.param("drop", marks=full), pytest.param("hang", marks=full)])
def test_all_processes_plan_around_it(fault):
    outcome = on_ranks(in_processes, 3, machine="dgx1-v100", flags=["--fault", f"{fault}:2-1"])
    assert outcome.stderr.count("GPU 2 to GPU 1") == 1
    assert [each["access"] for each in outcome] == [[[True] * 3, [True, True, False], [True, False, True]]] * 3


def cold_then_warm():
    return [Job(in_processes, 2).results() for _ in range(2)]


@pytest.mark.full
def test_with_a_warm_cache_nothing_is_measured_in_either_process_model():
    cold, warm = (on_ranks(in_one_process, 0, [0, 1], 1, machine="bridged-pairs")[0] for _ in range(2))
    assert cold["children"] == ["topocomm.health.link_probe_child", "topocomm.setup.self_test"]
    assert (warm["children"], warm["timings"], "nccl" in [each["name"] for each in warm["candidates"]]) == ([], 0, True)
    cold, warm = on_ranks(cold_then_warm, 0, machine="bridged-pairs")[0]
    # The link is known by now, but not the paths between processes.
    assert [each["children"] for each in cold] == [["topocomm.setup.self_test"]] * 2
    assert [each["children"] for each in warm] == [[]] * 2
    assert "nccl" in [each["name"] for each in warm[0]["candidates"]]


def _forget_paths(cache):
    (path,) = cache.glob("verdicts-*.json")
    document = json.loads(path.read_text())
    document["verdicts"] = {name: each for name, each in document["verdicts"].items() if name.startswith("link")}
    path.write_text(json.dumps(document))


@pytest.mark.full
def test_a_path_that_fails_is_replaced_on_all_ranks(empty_cache):
    on_ranks(in_one_process, 0, [0, 1], 1, machine="dgx1-v100", env={"TOPOCOMM_ENGINE": "fused"})
    _forget_paths(empty_cache)
    # The link has passed, and then gone bad. Only rank 1 sees the wrong data.
    outcome = on_ranks(in_processes, 2, machine="dgx1-v100", flags=["--fault", "corrupt:0-1"])
    assert outcome[0]["overrides"] == outcome[1]["overrides"]
    assert "The fused engine gives wrong data" in outcome.stderr
    assert "NCCL gives wrong data" in outcome.stderr
    assert [each["access"][0][1] for each in outcome] == [False, False]


def without_children():
    sys.executable = "/no/such/python"
    found = in_one_process([0, 1], 1)
    return found, [list(link) for link in vgpu.link_bytes()]


def test_links_that_cannot_be_tested_are_not_used(empty_cache):
    outcome = on_ranks(without_children, 0, machine="dgx1-v100", flags=["--fault", "corrupt:0-1"])
    assert ["gpu0", "gpu1"] not in outcome[0][1]
    assert "could not be tested (no process could be started" in outcome.stderr
    assert all(not json.loads(each.read_text())["verdicts"] for each in empty_cache.glob("verdicts-*"))


def test_a_cache_that_cannot_be_written_costs_one_test_for_each_process(tmp_path):
    (tmp_path / "file").touch()
    env = {"TOPOCOMM_CACHE_DIR": str(tmp_path / "file/cache"), "TOPOCOMM_ENGINE": "fused"}
    outcome = on_ranks(in_one_process, 0, [0, 1], machine="pcie-no-p2p", env=env)
    assert outcome[0]["children"] == ["topocomm.setup.self_test"]
    assert outcome.stderr.count("cannot be written") == 1


@pytest.mark.parametrize("count", [2, 5, 8, 10])
def test_rounds_hold_every_pair_once_and_no_gpu_twice(count):
    pairs = [(a, b) for a in range(count) for b in range(a + 1, count)]
    rounds = list(link_probe.rounds_of(pairs))
    assert sorted(two for each in rounds for two in each) == pairs
    assert all(len({gpu for two in each for gpu in two}) == 2 * len(each) for each in rounds)


@pytest.fixture
def child_module(tmp_path, monkeypatch):
    body = "import os, time\nprint(1, flush=True)\nfrom topocomm.health.child import serve\n"
    body += "serve(lambda request, report: (print('noise'), report(pid=os.getpid()), eval(request['then'])))\n"
    (tmp_path / "a_child.py").write_text(body)
    monkeypatch.syspath_prepend(tmp_path)
    return "a_child"


def _is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("then", "error", "text"),
    [
        ("time.sleep(100)", ChildSilentError, "no answer in 1 s"),
        ("os.abort()", ChildFailedError, "status -6"),
        ("1 / 0", ChildFailedError, "division by zero"),
    ],
)
def test_a_child_that_hangs_crashes_or_raises_is_reported_and_gone(child_module, then, error, text):
    with Child(child_module, {"then": then}, {}) as child:
        pid = child.next(60)["pid"]
        with pytest.raises(error, match=text):
            child.next(1)
    assert not _is_running(pid)


def test_a_child_ends_when_its_parent_is_killed(child_module, tmp_path):
    parent = "import os; from topocomm.health.child import Child\n"
    parent += "child = Child('a_child', {'then': 'time.sleep(100)'}, {}).__enter__()\n"
    parent += "print(child.next(60)['pid'], flush=True); os.kill(os.getpid(), 9)"
    pid = int(subprocess.run([sys.executable, "-c", parent], cwd=tmp_path, capture_output=True, env=os.environ).stdout)
    deadline = time.monotonic() + 10
    while _is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not _is_running(pid)


def with_a_saved_topology():
    with topocomm.Communicator([0, 1], engine="fused") as first:
        without_the_link = first.topology
    with topocomm.Communicator([0, 1], topology=without_the_link) as second:
        return second.explain(40).to_dict()["notes"][0]


@pytest.mark.full
def test_nccl_stays_off_a_bad_link_that_the_topology_has_lost_already():
    outcome = on_ranks(with_a_saved_topology, 0, machine="dgx1-v100", flags=["--fault", "corrupt:0-1"])
    assert "could use a link that has failed" in outcome[0]
