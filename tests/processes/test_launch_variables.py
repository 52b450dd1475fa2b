"""Which job a process belongs to, when launchers nest or their variables are missing or wrong."""

import json
import os
import pty
import subprocess
import sys

import pytest

import topocomm
from tests.support.commands import ROOT, run, succeeded
from tests.support.launchers import LAUNCHERS, MPIRUN, PROGRAM
from tests.support.ranks import free_port, on_ranks, rank
from topocomm import kv
from topocomm.bootstrap import launch_env, network


def by_hand(rank, size):
    return {"RANK": str(rank), "WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


def torchrun(rank, size):
    return by_hand(rank, size) | {"TORCHELASTIC_RUN_ID": "none"}


def mpirun(rank, size):
    return {"OMPI_COMM_WORLD_RANK": str(rank), "OMPI_COMM_WORLD_SIZE": str(size), "PMIX_NAMESPACE": "job"}


def hydra(rank, size):
    return {"PMI_RANK": str(rank), "PMI_SIZE": str(size), "MPI_LOCALRANKID": str(rank)}


def srun(rank, size):
    return {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": str(size), "SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0"}


def job_under(monkeypatch, *layers):
    """Each layer is a process, which starts the next with these variables added."""
    environments = [{}]
    for each in layers:
        environments.insert(0, environments[0] | each)
    monkeypatch.setattr(os, "environ", environments[0])
    monkeypatch.setattr(launch_env, "environments", lambda: environments)
    return launch_env.current() or launch_env.alone()


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([by_hand(0, 1), mpirun(1, 2)], ("Open MPI", 1, 2)),
        ([by_hand(0, 2), mpirun(0, 2)], ("Open MPI", 0, 2)),
        ([by_hand(0, 2), mpirun(1, 2)], ("Open MPI", 1, 2)),
        ([by_hand(1, 2), hydra(2, 4)], ("Hydra", 2, 4)),
        ([by_hand(0, 1) | srun(3, 4)], ("srun", 3, 4)),
        ([by_hand(3, 4) | srun(3, 4)], ("srun", 3, 4)),
        ([by_hand(1, 2) | srun(0, 1)], ("RANK and WORLD_SIZE", 1, 2)),
        ([srun(1, 2), by_hand(5, 8)], ("RANK and WORLD_SIZE", 5, 8)),
        ([srun(1, 2), torchrun(5, 8)], ("torchrun", 5, 8)),
        ([srun(1, 2) | torchrun(5, 8)], ("torchrun", 5, 8)),
        ([mpirun(1, 2), torchrun(0, 1)], ("torchrun", 0, 1)),
        ([by_hand(0, 2), mpirun(0, 1), torchrun(0, 2)], ("torchrun", 0, 2)),
        ([torchrun(0, 1), mpirun(1, 2)], ("Open MPI", 1, 2)),
        ([srun(1, 2), mpirun(5, 8)], ("Open MPI", 5, 8)),
        ([srun(5, 8) | {"PMI_RANK": "5", "PMI_SIZE": "8"}], ("srun", 5, 8)),
        ([srun(5, 8) | {"SLURM_PTY_PORT": "1"}], ("srun", 5, 8)),
        ([srun(0, 8) | {"SLURM_STEP_ID": "4294967290"}], ("no launcher", 0, 1)),
    ],
)
def test_the_launcher_that_started_the_process_counts(monkeypatch, layers, expected):
    assert job_under(monkeypatch, *layers)[:3] == expected


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([by_hand(0, 2) | srun(3, 4)], "RANK=0 and WORLD_SIZE=2, but also SLURM_PROCID=3 and SLURM_STEP_NUM_TASKS=4"),
        ([mpirun(1, 2), by_hand(0, 1)], "WORLD_SIZE=1, but also OMPI_COMM_WORLD_RANK=1"),
        ([by_hand(1, 2), mpirun(0, 1)], "OMPI_COMM_WORLD_SIZE=1, but also RANK=1"),
        ([torchrun(0, 1) | srun(1, 2)], "WORLD_SIZE=1, but also SLURM_PROCID=1"),
        ([{"WORLD_SIZE": "2"}], "WORLD_SIZE=2"),
        ([srun(0, 1), {"WORLD_SIZE": "2"}], "WORLD_SIZE=2"),
        ([{"RANK": "1"}], "RANK=1"),
        ([{"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}], "SLURM_PROCID=1"),
        ([{"PMIX_RANK": "1"}], "PMIX_RANK=1"),
        ([by_hand(0, 1) | {"LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "4"}], "LOCAL_RANK=3 and LOCAL_WORLD_SIZE=4"),
        ([{"RANK": "one", "WORLD_SIZE": "2"}], "RANK is 'one'"),
        ([{"RANK": "2", "WORLD_SIZE": "2"}], "Ranks count from 0"),
        ([{"RANK": "0", "WORLD_SIZE": "2"}], "Set TOPOCOMM_JOB"),
    ],
)
def test_variables_that_give_no_one_job_are_named(monkeypatch, layers, message):
    with pytest.raises(ValueError, match=message):
        job_under(monkeypatch, *layers)


def test_slurms_steps_and_nodes(monkeypatch):
    first = job_under(monkeypatch, srun(5, 8) | {"SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "8"})
    assert (first.local_rank, first.local_size, first.is_spread) == (1, 8, False)
    assert job_under(monkeypatch, srun(5, 8) | {"SLURM_STEP_ID": "1"}).key != first.key
    assert job_under(monkeypatch, srun(5, 8) | {"SLURM_STEP_TASKS_PER_NODE": "4(x2)"}).is_spread


def test_a_wrapper_that_copies_the_rank_keeps_its_name_and_its_store(monkeypatch):
    named = by_hand(1, 2) | {"TOPOCOMM_JOB": "monday"}
    wrapped = job_under(monkeypatch, mpirun(1, 2), named)
    assert (wrapped.key, wrapped.has_store) == (job_under(monkeypatch, named).key, True)
    assert not job_under(monkeypatch, by_hand(1, 2), mpirun(1, 2)).has_store


def test_a_batch_script_without_srun_is_alone_and_says_so(monkeypatch, caplog):
    assert job_under(monkeypatch, {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}).size == 1
    assert "SLURM_NTASKS=8" in caplog.text


@pytest.mark.parametrize(
    ("prefix", "variables"),
    [
        (LAUNCHERS["mpirun"], by_hand(0, 3)),
        ([sys.executable, "-m", "topocomm", "launch", "-n", "1", "--", *LAUNCHERS["mpirun"]], {}),
        ([*MPIRUN, "-n", "1", *LAUNCHERS["topocomm"]], srun(0, 8)),
    ],
    ids=["mpirun in a pod", "mpirun under launch", "launch under mpirun"],
)
def test_real_launchers_inside_each_other(prefix, variables):
    assert sorted(succeeded(run("-c", PROGRAM, prefix=prefix, env=variables)).split()) == ["0/3:6", "1/3:6", "2/3:6"]


@pytest.mark.parametrize(("options", "size"), [("-mc", 1), ("-c", 8)], ids=["typed in its shell", "its own program"])
def test_under_srun_pty_only_the_steps_own_program_is_a_rank(options, size):
    program = "from topocomm.bootstrap.launch_env import *; print((current() or alone()).size)"
    shell = ["setsid", "--ctty", "--wait", "bash", options, '"$0" -c "$1"; true', sys.executable, program]
    ends, variables = pty.openpty(), os.environ | srun(0, 8) | {"SLURM_PTY_PORT": "1"}
    try:
        done = subprocess.run(shell, stdin=ends[1], stderr=ends[1], stdout=subprocess.PIPE, env=variables, cwd=ROOT)
    finally:
        for each in ends:
            os.close(each)
    assert json.loads(done.stdout) == size


@pytest.mark.parametrize("start", [topocomm.init, lambda _, timeout: kv.create("dist_async", timeout=timeout)])
def test_a_wait_for_ranks_that_never_come_names_its_variables(monkeypatch, start):
    for name, value in (srun(0, 8) | {"SLURM_STEP_TASKS_PER_NODE": "8", "SLURM_JOB_ID": str(os.getpid())}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(topocomm.CollectiveTimeoutError, match="SLURM_PROCID=0, SLURM_STEP_NUM_TASKS=8"):
        start("cpu", timeout=0.2)


def in_pods(machines, local_size, patience):
    network.ROLL_CALL_SECONDS = patience
    launch_env.machine = lambda: machines[rank()]
    os.environ.update({"LOCAL_WORLD_SIZE": local_size} if local_size else {})
    totals = []
    for _ in range(2):
        with topocomm.init("cpu", timeout=60) as comm:
            totals.append(comm.all_reduce(1))
    return totals, "torch" in sys.modules


@pytest.mark.parametrize(
    ("machines", "local_size", "patience", "needs_torch"),
    [("aba", None, 0.3, True), ("ab", "2", 0.3, True), ("aa", None, 60, False), ("aa", "1", 60, True)],
)
def test_ranks_find_out_which_share_a_machine(machines, local_size, patience, needs_torch):
    store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    outcome = on_ranks(in_pods, len(machines), machines, local_size, patience, env=store)
    assert outcome == [[[len(machines)] * 2, needs_torch]] * len(machines)


def default_gpus(cases):
    found = []
    for local_ranks in cases:
        os.environ["LOCAL_RANK"] = local_ranks[rank()]
        with topocomm.init(timeout=60) as comm:
            found.append(comm.ordinal)
    return found


@pytest.mark.usefixtures("one_engine")
def test_ranks_take_different_gpus_whatever_their_local_ranks():
    assert on_ranks(default_gpus, 2, ["32", "00", "08", ["1", ""]], machine="dgx1-v100") == [[3, 0, 0, 0], [2, 1, 1, 1]]
