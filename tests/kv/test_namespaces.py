"""Experiments that share servers, and jobs that are run again."""

import json
import os
import signal
import sys
import time

import numpy as np
import pytest

from tests.support.commands import command, run, succeeded
from tests.support.ranks import Job, alone, die, free_port, on_ranks, raised, rank
from tests.support.servers import addresses, running
from topocomm import PeerLostError, kv
from topocomm.bootstrap import launch_env

ONE = np.ones(1)


def train(job, stop=10, ending="pass", resume=None):
    """Each worker adds 1 to its own column in each step. Returns where it began, and the sums."""
    os.environ["TOPOCOMM_JOB"] = job
    try:
        store = kv.create("dist_async", resume=resume, timeout=30)
    except ValueError as error:
        return str(error)
    store.init("w", np.zeros(2))
    store.set_optimizer("sgd", lr=1)
    for _ in range(first := store.num_pushes, stop + rank()):
        store.push("w", -np.eye(2)[rank()])
    store.barrier()
    found = [first, *store.pull("w")]
    store.barrier()
    store.close() if ending == "closes" else die() if ending == "dies" else None
    return found


def one_after_another(*jobs):
    return [Job(train, 2, *each).results() for each in jobs][1:]


@pytest.mark.parametrize(("ending", "job"), [("closes", "monday"), ("dies", "monday"), ("exits", "tuesday")])
def test_a_later_job_must_say_whether_it_resumes_however_the_first_has_ended(servers, ending, job):
    later = [(job, 10, "exits", resume) for resume in (None, True, False)]
    refused, resumed, emptied = alone(one_after_another, ("monday", 6, ending), *later, env=servers)
    assert all("resume=True" in each and "resume=False" in each for each in refused)
    assert (resumed, emptied) == ([[6, 10, 11], [7, 10, 11]], [[0, 10, 11]] * 2)


def two_stores():
    first, second = (kv.create("dist_async") for _ in range(2))
    for store, value, rate in ((first, 0, 1), (second, 100, 0.5)):
        store.init(0, value * ONE)
        store.set_optimizer("sgd", lr=rate)
    first.push(0, ONE)
    first.barrier()
    return [first.pull(0).item(), second.pull(0).item(), second.num_pushes]


def test_the_unnamed_stores_of_a_script_are_apart(env):
    assert on_ranks(two_stores, 2, env=env) == [[-2, 100, 0]] * 2


def test_a_living_job_can_be_joined_but_neither_emptied_nor_dropped(create, shared_servers):
    with create("servers", namespace="living") as store:
        for resume, text in ((None, "another job"), (False, "in use")):
            with pytest.raises(ValueError, match=text):
                create("servers", namespace="living", resume=resume)
        store.init("w", ONE)
        assert (
            "in use" in command("stores", "--drop", "living", "--servers", shared_servers["TOPOCOMM_KV_SERVERS"]).stderr
        )
        with create("servers", namespace="living", resume=True) as guest:
            assert guest.pull("w") == store.pull("w") == 1


def waiting_for_a_key():
    os.environ["TOPOCOMM_JOB"] = "twin"
    with kv.create("dist_async", timeout=30) as store:
        store.init("w", 0 * ONE)
        os.kill(os.getpid(), signal.SIGSTOP)
        while "end" not in store.keys():  # noqa: SIM118
            time.sleep(0.02)
        return raised(store.push, "w", ONE)


def second_of_the_rank(resume):
    os.environ["TOPOCOMM_JOB"] = "twin"
    if (error := raised(lambda: kv.create("dist_async", resume=resume, timeout=30))) != "nothing":
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
    namespace = os.environ["TOPOCOMM_KV_NAMESPACE"]
    if error != "nothing":
        kv.create("dist_async", namespace=namespace, resume=True).init("end", ONE)
    return error


def twins(is_first_frozen):
    first = Job(waiting_for_a_key, 1)
    os.waitid(os.P_PID, first.pids[0], os.WSTOPPED)
    if not is_first_frozen:
        os.kill(first.pids[0], signal.SIGCONT)
    second = Job(second_of_the_rank, 1, True).results()
    os.kill(first.pids[0], signal.SIGCONT)
    return second, raised(first.results) if is_first_frozen else first.results()


def test_a_job_that_is_started_twice_does_not_take_over_its_living_twin(servers):
    (second,), (first,) = alone(twins, False, env=servers)
    assert ("has a worker 0 of this job already" in second, first) == (True, "nothing")


@pytest.mark.full
def test_a_frozen_job_that_has_been_resumed_cannot_come_back(servers):
    outcome = on_ranks(twins, 0, True, env=servers)
    assert outcome[0][0] == ["nothing"]
    assert "PeerLostError" in outcome.stderr


@pytest.mark.full
def test_stores_are_listed_dropped_and_kept_apart_across_a_restart(tmp_path):
    def listed():
        found = json.loads(succeeded(command("stores", "--json", *flags)))["stores"]
        return {each["namespace"]: [each[name] for name in ("keys", "rows", "bytes", "servers")] for each in found}

    names = ["../a b", "[bold]é"]
    with running(2, state=tmp_path) as servers:
        flags = ("--servers", ",".join(addresses(servers)))
        for number, name in enumerate(names, 1):
            with kv.create("dist_async", servers=addresses(servers), namespace=name) as store:
                store.init("w", np.full(10, float(number)))
                store.init_table("t", 4)
                store.row_sparse_pull("t", row_ids=range(100 * number))
        assert listed() == {names[0]: [2, 100, 4880, 2], names[1]: [2, 200, 9680, 2]}
        assert names[1] in succeeded(command("stores", *flags))
        succeeded(command("stores", "--drop", names[0], *flags))
        assert "no store" in command("stores", "--drop", names[0], *flags).stderr
        for each in servers:
            each.restart()
        assert list(listed()) == names[1:]
        with kv.create("dist_async", servers=addresses(servers), namespace=names[1], resume=True) as store:
            assert store.pull("w").max() == 2


def test_a_server_that_has_lost_a_store_never_makes_the_others_drop_theirs():
    def create(resume):
        return kv.create("dist_async", servers=addresses(servers), namespace="a", resume=resume)

    with running(2) as servers:
        for lost in servers:
            with create(False) as store:
                store.init("w", np.ones(1 << 17))
            lost.restart()
            with pytest.raises(PeerLostError, match="--state"):
                create(True)


@pytest.mark.parametrize(
    ("keywords", "text"),
    [
        ({"namespace": ""}, "1 to 200"),
        ({"namespace": "a#2"}, "no #"),
        ({"namespace": 3}, "string"),
        ({"resume": "no"}, "True or False"),
    ],
)
def test_a_bad_argument_is_named(create, keywords, text):
    with pytest.raises((ValueError, TypeError), match=text):
        create("servers", **keywords)


@pytest.mark.parametrize(
    ("shared", "own"),
    [
        ({"PMI_SIZE": "2", "PMI_RANK": "0"}, "PMI_PORT"),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0", "PMIX_NAMESPACE": "a"}, "PMIX_SERVER_TMPDIR"),
        ({"WORLD_SIZE": "2", "RANK": "0", "TORCHELASTIC_RUN_ID": "a"}, "TORCHELASTIC_RESTART_COUNT"),
        ({"WORLD_SIZE": "2", "RANK": "0", "MASTER_PORT": "1"}, "MASTER_ADDR"),
    ],
)
def test_a_jobs_name_has_nothing_that_differs_between_its_machines(monkeypatch, shared, own):
    names = set()
    for given in (shared | {own: "1"}, shared | {own: "2"}, shared | {own: "1", "TOPOCOMM_JOB": "other"}):
        for name, value in given.items():
            monkeypatch.setenv(name, value)
        names.add(launch_env.current().name)
    assert len(names) == 2


def failing_once_under_torchrun():
    with kv.create("dist_async", timeout=60) as store:
        store.init("w", 0 * ONE)
        store.set_optimizer("sgd", lr=1)
        for step in range(first := store.num_pushes, 6):
            store.push("w", -ONE)
            store.barrier()
            if (step, first) == (2, 0):
                sys.exit(1) if store.rank else time.sleep(60)
        os.write(1, b"%d " % store.pull("w").item())


@pytest.mark.full
def test_torchruns_restart_needs_no_resume_but_its_next_launch_does(servers):
    flags = (
        f"--nproc-per-node 2 --max-restarts 1 --master-port {free_port()} --local-addr 127.0.0.1 --no-python".split()
    )
    script = (sys.executable, "-c", f"import {__name__} as m; m.failing_once_under_torchrun()")
    first, second = (run("-m", "torch.distributed.run", *flags, *script, env=servers) for _ in range(2))
    assert succeeded(first).split() == ["12", "12"]
    assert (second.returncode, second.stdout, "resume=True" in second.stderr) == (1, "", True)


def in_an_elastic_job(is_killed):
    with kv.create("dist_async", resume=False, timeout=30) as store:
        store.init("w", 0 * ONE)
        store.set_optimizer("sgd", lr=1)
        os.write(1, b"%d" % store.pushpull("w", -ONE).item())
        if is_killed:
            die()


@pytest.mark.full
def test_an_elastic_job_that_grows_keeps_its_values(servers):
    def worker(agent, rank, size):
        env = {"RANK": rank, "WORLD_SIZE": size, "GROUP_WORLD_SIZE": size, "TORCHELASTIC_RUN_ID": "elastic"}
        env |= {"TORCHELASTIC_ERROR_FILE": f"/tmp/{agent}/job/attempt_0/0/error.json", "TOPOCOMM_KV_NAMESPACE": "grows"}
        return run("-c", f"import {__name__} as m; m.in_an_elastic_job({size == '1'})", env=servers | env)

    first, too_early, old, new = (worker(*each) for each in ("a01", "b12", "a02", "b12"))
    assert [each.stdout for each in (first, too_early, old, new)] == ["1", "", "2", "3"]
    assert "may be joining" in too_early.stderr
