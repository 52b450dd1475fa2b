"""Jobs that TF_CONFIG or MXNet's DMLC_* variables describe."""

import json
import os
import sys

import numpy as np
import pytest

from tests.support.commands import command, run
from tests.support.ranks import die, free_port, on_ranks, rank
from tests.support.servers import Server
from topocomm import kv


def tf_config(role, index, **tasks):
    return {"TF_CONFIG": json.dumps({"cluster": tasks, "task": {"type": role, "index": index}})}


def dmlc(port, workers=2, servers=0, role="worker", **others):
    sizes = {"DMLC_NUM_WORKER": str(workers), "DMLC_NUM_SERVER": str(servers)}
    return {"DMLC_ROLE": role, "DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": str(port), **sizes, **others}


def summing(kind, described):
    """Without the launcher's variables."""
    os.environ.update(described[rank()], GLOO_SOCKET_IFNAME="lo")
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "TOPOCOMM_JOB"):
        del os.environ[name]
    with kv.create(kind, timeout=60) as store:
        store.init("w", np.full(2, 10.0 + store.rank))
        store.set_optimizer("sgd", lr=1)
        store.push("w", np.eye(2)[store.rank] * (1 + store.rank))
        store.barrier()
        return [store.rank, store.num_workers, *store.pull("w")]


SUMMED = [[0, 2, 9, 8], [1, 2, 9, 8]]


def described(how, port, servers):
    """The variables of the server, and those of each worker."""
    if how == "DMLC":
        workers = [dmlc(port, servers=servers, DMLC_WORKER_ID=str(each)) for each in range(2)]
        return dmlc(port, servers=1, role="server"), workers
    tasks = {"worker": ["localhost:1"], "chief": [f"127.0.0.1:{free_port()}"], "ps": [f"127.0.0.1:{port}"] * servers}
    return tf_config("ps", 0, **tasks), [tf_config(role, 0, **tasks) for role in ("chief", "worker")]


@pytest.mark.parametrize("how", ["TF_CONFIG", "DMLC"])
@pytest.mark.parametrize("kind", ["dist_sync", "dist_async"])
def test_workers_find_each_other(kind, how):
    assert on_ranks(summing, 2, kind, described(how, free_port(), 0)[1]) == SUMMED


def test_synchronous_workers_on_two_machines_meet_at_the_first_ones_address():
    workers = described("TF_CONFIG", 0, 0)[1]
    apart = [each | {"TOPOCOMM_MACHINE": name} for each, name in zip(workers, "ab", strict=True)]
    assert on_ranks(summing, 2, "dist_sync", apart) == SUMMED


@pytest.mark.parametrize("how", ["TF_CONFIG", "DMLC"])
def test_the_server_listens_where_the_workers_look(how):
    own, workers = described(how, port := free_port(), 1)
    server = Server(bind=None, env=own)
    try:
        assert on_ranks(summing, 2, "dist_async", workers) == SUMMED
        with kv.create("dist_async", servers=[f"127.0.0.1:{port}"], resume=True) as store:
            assert store.pull("w").tolist() == [9, 8]
    finally:
        server.kill()


TWO = ["127.0.0.1:1", "127.0.0.1:2"]


@pytest.mark.parametrize(
    ("kind", "given", "text"),
    [
        ("dist_sync", {"TF_CONFIG": "{'cluster': {}}"}, "TF_CONFIG cannot be used"),
        ("dist_sync", tf_config("worker", 2, worker=TWO), "task.index"),
        ("dist_sync", tf_config("worker", 0, worker=TWO, trainer=TWO), "role 'trainer'"),
        ("dist_sync", tf_config("worker", 0, worker=["node1"]), "HOST:PORT"),
        ("dist_sync", tf_config("evaluator", 0, worker=TWO), "evaluator"),
        ("dist_sync", tf_config("worker", 0, worker=TWO) | dmlc(1), "Unset one"),
        ("dist_sync", tf_config("worker", 0, worker=TWO) | {"RANK": "0", "WORLD_SIZE": "3"}, "has 2 workers"),
        ("dist_sync", {"TOPOCOMM_KV_SERVERS": TWO[0]}, "Servers are for dist_async"),
        ("dist_async", tf_config("ps", 0, worker=TWO, ps=TWO), "topocomm serve"),
        ("dist_async", tf_config("worker", 0, worker=[TWO[0], "192.0.2.1:1"]), "topocomm serve"),
        ("dist_async", {"DMLC_PS_ROOT_URI": "127.0.0.1"}, "DMLC_NUM_WORKER is not set"),
        ("dist_async", {"TF_CONFIG": '{"clutser": {}, "task": {"index": 1}}'}, "cluster is missing"),
        ("dist_async", tf_config("worker", 0, worker=TWO, ps=TWO) | {"TOPOCOMM_KV_SERVERS": TWO[0]}, "other servers"),
        ("dist_async", dmlc(1), "DMLC_WORKER_ID"),
        ("dist_async", dmlc(1, role="scheduler"), "DMLC_ROLE"),
        ("dist_async", dmlc(1, servers=2, DMLC_WORKER_ID="0"), "TOPOCOMM_KV_SERVERS"),
        ("dist_async", dmlc(1, DMLC_WORKER_ID="2"), "worker 2 of 2"),
    ],
)
def test_what_cannot_be_honoured_is_refused(monkeypatch, kind, given, text):
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=text):
        kv.create(kind, timeout=5)


def test_there_is_no_scheduler_to_run(monkeypatch):
    for name, value in dmlc(1, role="scheduler").items():
        monkeypatch.setenv(name, value)
    assert "no scheduler" in command("serve").stderr


def failing_twice():
    restarts = int(os.environ["TOPOCOMM_RESTART_COUNT"])
    with kv.create("dist_async", timeout=60) as store:
        store.init("w", np.zeros(2))
        store.set_optimizer("sgd", lr=1)
        for step in range(store.num_pushes, 9):
            if store.rank and step == 3 * (1 + restarts):
                die()
            store.push("w", -np.eye(2)[store.rank])


@pytest.mark.parametrize(("restarts", "status", "pushes"), [(2, 0, [9, 9]), (1, 137, [9, 6])])
def test_the_launcher_restarts_a_worker_and_keeps_the_others_going(servers, create, restarts, status, pushes):
    launch = (sys.executable, "-m", "topocomm", "launch", "-n", 2, "--keep-going", "--max-restarts", restarts, "--")
    process = run("-c", f"import {__name__} as m; m.failing_twice()", prefix=launch, env=servers)
    assert (process.returncode, process.stderr.count("Starting it again")) == (status, restarts)
    with create("servers", namespace=servers["TOPOCOMM_KV_NAMESPACE"], resume=True) as store:
        assert store.pull("w").tolist() == pushes
