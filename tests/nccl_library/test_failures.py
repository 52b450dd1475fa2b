"""What goes wrong behind the library comes back as NCCL's errors do, or leaves the calls to NCCL."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import nccl
from tests.support.nccl import Comm, hear, join, meet, tell
from tests.support.nccl_jobs import OURS, check_shift, check_sum, job, reached_nccl
from tests.support.ranks import die, rank
from tools import vgpu
from topocomm.polling import poll


def disagreeing(how):
    comm = join()
    check_sum([comm])
    is_odd = comm.rank == 1
    array = comm.array(np.ones(1000 + 4 * (is_odd and how == "size"), np.int32 if is_odd and how == "path" else "f4"))
    if comm.rank:
        hear(f"called{comm.rank - 1}")
    try:
        comm.all_reduce(array, "avg" if is_odd and how == "path" else "sum")
    except nccl.NcclError:
        assert comm.rank == 2
    tell(f"called{comm.rank}")
    found = comm.failure()
    if comm.rank == 0:
        assert np.isnan(comm.values(array)).all()
    with pytest.raises(nccl.NcclError):
        comm.all_reduce(array)
    meet("failed")
    comm.abort()
    vgpu.take_problems()
    return found


@pytest.mark.parametrize(("how", "words"), [("size", "rank 1"), ("path", "rank 1 passed the type int32")])
def test_ranks_that_differ_are_named_and_get_no_sum(how, words):
    outcome = job(disagreeing, 3, how)
    assert [code for code, _ in outcome] == [nccl.INVALID_USAGE] * 3
    assert words in outcome[2][1]
    assert "The communicator of rank 0 has failed" in outcome.stderr


def differing_before_the_last_has_called():
    comm = join()
    check_sum([comm])
    if comm.rank < 2:
        comm.all_reduce(comm.array(np.ones(1000 + 4 * comm.rank, "f4")))
    _, text = comm.failure()
    meet("failed")
    comm.abort()
    vgpu.take_problems()
    return text


def test_a_difference_that_only_the_kernels_have_found_names_both_ranks():
    assert [
        "rank 0 and rank 1 made different calls" in each for each in job(differing_before_the_last_has_called, 3)
    ] == [True] * 3


def deserted(how):
    comm, array = (comm := join()), comm.array(np.ones(1000, np.float32))
    check_sum([comm])
    comm.stream.begin_capture()
    comm.all_reduce(array)
    graph = comm.stream.end_capture()
    meet("ready")
    if comm.rank:
        if how == "is late":
            return hear("failed").decode()
        return comm.destroy() if how == "destroys" else die()
    graph.launch(comm.stream) if how == "dies before a replay" else comm.all_reduce(array)
    found = comm.failure()
    assert np.isnan(comm.values(array)).all()
    tell("failed")
    comm.destroy()
    return found


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("dies", "rank 1 ended"),
        ("dies before a replay", "rank 1 ended"),
        ("destroys", "rank 1 closed the communicator"),
        ("is late", "rank 1"),
    ],
)
def test_a_rank_that_is_missing_is_named(how, words):
    code, text = job(deserted, 2, how, env=OURS | {"TOPOCOMM_TIMEOUT": "5"} if how == "is late" else OURS)[0]
    assert code == nccl.REMOTE_ERROR
    assert words in text


def ending_early():
    comm = join()
    check_sum([comm])
    if comm.rank == 0:
        tell("helper", str(nccl.helper_pid()).encode())
        return 0
    helper = hear("helper").decode()
    assert poll(lambda: not os.path.exists(f"/proc/{helper}/fd/0"), 30)
    return int(poll(lambda: comm.state, 0.5))


def test_a_rank_may_end_without_a_word_once_its_calls_are_done():
    outcome = job(ending_early, 2)
    assert outcome == [0, 0]
    assert "failed" not in outcome.stderr
    assert "warning" not in outcome.stderr


def aborting():
    comm = join()
    check_sum([comm])
    if comm.rank:
        return comm.failure()
    array = comm.all_reduce(comm.array(np.ones(1000, np.float32)))
    comm.abort()
    return bool(np.isnan(comm.values(array)).all())


def test_an_abort_ends_a_kernel_that_waits():
    is_spoiled, (code, text) = job(aborting, 2)
    assert is_spoiled
    assert code == nccl.REMOTE_ERROR
    assert "rank 0 aborted" in text


def aborting_a_split():
    comm, _ = Comm.for_all([0, 1])
    with ThreadPoolExecutor(1) as pool:
        split = pool.submit(comm.split, 0)
        assert poll(lambda: vgpu.calls()["ncclCommSplit"], 60)
        state = comm.state
        comm.abort()
        return state, isinstance(split.exception(60), nccl.NcclError)


def test_an_abort_ends_a_split_whose_peer_never_comes():
    assert job(aborting_a_split, 1) == [[0, True]]


def giving_up_on_creation():
    Comm.create(nccl.new_id(), 2, 0, 0, blocks=False).abort()
    check_sum(Comm.for_all([0, 1]))
    return reached_nccl()


def test_a_creation_whose_peer_never_comes_can_be_aborted():
    assert job(giving_up_on_creation, 1) == [0]


def with_one_rank_changed(variables):
    os.environ.update(variables if rank() else {})
    comm = join()
    check_shift([comm])
    check_sum([comm.split(0)])
    return reached_nccl()


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"TOPOCOMM_WIRE": "int4"}, "Rank 1: "),
        ({"TOPOCOMM_ALGORITHM": "ring"}, "Every rank needs the same"),
        pytest.param({"TOPOCOMM_PYTHON": "/missing"}, "does not run under /missing", marks=pytest.mark.full),
    ],
)
def test_if_one_rank_cannot_start_all_use_nccl_with_one_warning(variables, words):
    outcome = job(with_one_rank_changed, 2, variables)
    assert outcome == [2, 2]
    assert outcome.stderr.count("warning") == 1
    assert words in outcome.stderr


def with_a_full_gpu():
    import cupy

    comm = join()
    if comm.rank:
        cupy.cuda.runtime.malloc(cupy.cuda.runtime.memGetInfo()[0] - (8 << 20))
    meet("full")
    check_sum([comm])
    return reached_nccl()


def test_without_room_for_our_memory_all_use_nccl():
    outcome = job(with_a_full_gpu, 2)
    assert outcome == [1, 1]
    assert outcome.stderr.count("Rank 1: cuda:1 has no room") == 1


def without_the_helper():
    comms = Comm.for_all([0, 1])
    check_sum(comms)
    os.kill(nccl.helper_pid(), signal.SIGKILL)
    check_sum(comms, seed=1)
    with pytest.raises(nccl.NcclError, match="helper of rank 0 has ended"):
        check_sum(comms, 5)
    for comm in comms:
        comm.destroy()
    return True


def test_a_helper_that_is_killed_ends_in_an_error_and_no_hang():
    assert job(without_the_helper, 1) == [True]


def over_a_broken_link():
    comm = join()
    check_sum([comm])
    try:
        check_shift([comm])
    except nccl.NcclError as error:
        return error.args[1]
    return reached_nccl()


@pytest.mark.usefixtures("empty_cache")
def test_with_a_link_that_drops_data_every_call_is_right_or_refused():
    broken = {"machine": "bridged-pairs", "flags": ["--fault", "drop:0-1"]}
    assert job(over_a_broken_link, 2, env={}, **broken) == [2, 2]
    for text in job(over_a_broken_link, 2, env={"NCCL_P2P_LEVEL": "SYS"}, **broken):
        assert "Only NCCL could make this send" in text


def made_in_a_group():
    identity = nccl.new_id()
    with nccl.group():
        comms = [Comm.create(identity, 2, each, each) for each in range(2)]
    check_shift(comms)
    return reached_nccl()


def test_communicators_that_are_made_in_a_group_keep_off_that_link_too():
    assert job(made_in_a_group, 1, env={}, machine="bridged-pairs", flags=["--fault", "drop:0-1"]) == [2]
