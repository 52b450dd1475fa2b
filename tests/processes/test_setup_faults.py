"""Ranks that die, or lack resources, while a communicator or a part of one is being set up."""

import os
import re
import resource
import time
from contextlib import suppress

import numpy as np
import pytest

import topocomm
from tests.support.cases import placed
from tests.support.ranks import PROMPT_SECONDS, die_at, on_ranks, raised, rank


def timed(call, *arguments):
    started = time.monotonic()
    return raised(call, *arguments), time.monotonic() - started


def dies_in_a_split(device, moment):
    with topocomm.init(device) as comm:
        # In this part the job's rank 3 is rank 0, which the others connect to.
        part = comm.split(0 if comm.rank else None, key=-comm.rank)
        if part is None:
            return None
        part.barrier()
        if comm.rank == int(os.environ["VICTIM"]):
            die_at(moment)
        return timed(part.split, 0)


@pytest.mark.parametrize("victim", [3, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("moment", ["Group.all_gather", "UnixBootstrap.__enter__", "survey", "SharedState.map"])
def test_a_rank_that_dies_in_a_split_is_named_at_once_by_its_rank_in_the_job(moment, victim):
    results = on_ranks(dies_in_a_split, 4, "cpu", moment, env={"VICTIM": str(victim)})
    assert [each is None for each in results] == [number in (0, victim) for number in range(4)]
    for error, seconds in filter(None, results):
        assert re.match(rf"PeerLostError: .*rank {victim} (has )?ended", error)
        assert seconds < PROMPT_SECONDS


def dies_in_a_pair(device):
    if (part := topocomm.init(device).split(0 if rank() else None)) is None:
        return None
    array = part.all_reduce(placed(part, np.zeros(10, np.float32)))
    part.synchronize()
    part.barrier()
    if part.rank:
        die_at("MachineWorld._new_pair")
        part.recv(array, 0)
    return timed(part.send, array, 1)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_rank_that_dies_before_its_first_receive_is_named_by_its_rank_in_the_job(device):
    _, (error, seconds), _ = on_ranks(dies_in_a_pair, 3, device, machine="dgx1-v100" if device == "cuda" else None)
    assert re.match("PeerLostError: .*rank 2 ended", error)
    assert seconds < PROMPT_SECONDS


def short_of_descriptors(victim, left):
    with topocomm.init("cpu", timeout=20) as comm:
        files = []
        if rank() == victim:
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            with suppress(OSError):
                while True:
                    files.append(os.dup(0))
            for _ in range(left):
                os.close(files.pop())
        error = raised(comm.split, 0)
        for file in files:
            os.close(file)
        return error, comm.all_reduce(np.array([1 + comm.rank])).item()


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.full), 2])
@pytest.mark.full
def test_a_lack_of_descriptors_gives_every_rank_the_remedy_and_spares_the_communicator(victim):
    for left in range(20):
        errors, totals = zip(*on_ranks(short_of_descriptors, 3, victim, left), strict=True)
        assert totals == (6, 6, 6)
        if errors == ("nothing",) * 3:
            break
        assert all(re.match(rf"DeviceError: Rank {victim}: .*`ulimit -n`", each) for each in errors), (left, errors)
    assert 2 < left < 19


def short_of_locked_memory():
    return raised(topocomm.init, timeout=20)


@pytest.mark.full
def test_a_lack_of_locked_memory_gives_every_rank_the_remedy():
    for error in on_ranks(short_of_locked_memory, 3, machine="pcie-no-p2p", flags=["--fault", "pin-limit:1"]):
        assert re.match("DeviceError: .* cannot be locked .*`ulimit -l`", error)
