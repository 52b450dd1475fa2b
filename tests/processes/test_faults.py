import os
import random
import re
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import topocomm
from tests.support.ranks import PROMPT_SECONDS, Job, alone, die, on_ranks, raised, rank
from tests.support.values import assert_same_bits, whole_numbers
from topocomm.polling import poll

# What rank 2 does while the others reduce float32[6], and what every rank is then told.
MISTAKES = {
    "collective": (lambda c, a: c.broadcast(a), "rank 2 called broadcast, but ranks 0 and 1 called all_reduce"),
    "barrier": (lambda c, a: c.barrier(), "rank 2 called barrier"),
    "size": (
        lambda c, a: c.all_reduce(a[:5]),
        r"rank 2 passed the shape \[5\], but ranks 0 and 1 passed the shape \[6",
    ),
    "shape": (lambda c, a: c.all_reduce(a.reshape(2, 3)), r"rank 2 passed the shape \[2, 3\]"),
    "nothing": (lambda c, a: c.all_reduce(a[:0]), r"rank 2 passed the shape \[0\]"),
    "type": (lambda c, a: c.all_reduce(a.view("i4")), "rank 2 passed the type int32"),
    "op": (lambda c, a: c.all_reduce(a, "max"), "rank 2 passed op=max, but ranks 0 and 1 passed op=sum"),
    "huge": (lambda c, a: c.all_reduce(np.zeros(3_000_000, "f4")), r"\[3000000\]"),
}


def mistakes():
    inputs, errors = whole_numbers(3, 6), {}
    with topocomm.init("cpu") as comm:
        for name, (mistake, _) in MISTAKES.items():
            # So that the next call is a repeated one.
            assert_same_bits(comm.all_reduce(inputs[comm.rank].copy()), sum(inputs))
            array = inputs[comm.rank].copy()
            errors[name] = raised(mistake, comm, array) if comm.rank == 2 else raised(comm.all_reduce, array)
            assert_same_bits(array, inputs[comm.rank])
        errors["root"] = raised(comm.broadcast, array, root=comm.rank // 2)
        errors["counts"] = raised(comm.reduce_scatter, array, counts=[1, 2, 3] if comm.rank else [3, 2, 1])
        errors["async"] = raised(comm.all_reduce(array[comm.rank // 2 :], async_op=True).wait)
        array.flags.writeable = comm.rank != 1
        errors["refused"] = raised(comm.all_reduce, array)
        if comm.rank < 2:
            errors["send"] = raised(comm.send, array, 0) if comm.rank else raised(comm.recv, array[:2], 1)
        assert_same_bits(array, inputs[comm.rank])
    return errors


def test_a_mismatch_names_the_rank_and_the_field_on_every_rank_and_spoils_nothing():
    expected = {name: message for name, (_, message) in MISTAKES.items()} | {
        "root": "rank 2 passed root=1",
        "counts": r"rank 0 passed counts=\[3, 2, 1\]",
        "async": r"rank 2 passed the shape \[5\]",
        "send": r"from rank 1 to rank 0: rank 1 passed the shape \[6\], but rank 0 passed the shape \[2\]",
    }
    for number, errors in enumerate(on_ranks(mistakes, 3)):
        refusal = (
            "ArgumentError: all_reduce: " if number == 1 else "MismatchError: .* rank 1 could not make this call. "
        )
        assert re.match(refusal + "rank 1's array is read-only", errors.pop("refused"))
        for name, error in errors.items():
            assert re.match(f"MismatchError: .*{expected[name]}", error)


def an_error_that_nobody_waits_for():
    with topocomm.init("cpu") as comm:
        if comm.rank:
            comm.all_reduce(np.zeros(3), async_op=True)
        else:
            raised(comm.all_reduce, np.zeros(2))
        sums = [comm.all_reduce(np.array([value + comm.rank])).item() for value in (10, 100, 1000)]
        return sums, raised(comm.synchronize).partition(":")[0], raised(comm.split, "red" if comm.rank else 0)


def test_an_unheard_error_and_a_bad_split_keep_the_ranks_in_step():
    (sums, late, split), (other_sums, other_late, _) = on_ranks(an_error_that_nobody_waits_for, 2)
    assert sums == other_sums == [21, 201, 2001]
    assert (late, other_late) == ("nothing", "MismatchError")
    assert re.match("MismatchError: split .* rank 1 could not make this call. color is 'red'", split)


def different_settings():
    bad_file = raised(topocomm.init, "cpu", topology="no-such-file")
    return raised(topocomm.init, "cpu", deterministic=rank() == 1), bad_file


def test_trouble_while_setting_up_reaches_every_rank():
    for settings, bad_file in on_ranks(different_settings, 3):
        assert settings.startswith(
            "MismatchError: Setting up: rank 0 has deterministic=False, but rank 1 deterministic=True"
        )
        assert re.match("TopologyError: .*'no-such-file' is no file", bad_file)


def one_rank_leaves(how):
    with topocomm.init("cpu") as comm:
        array = comm.all_reduce(np.zeros(4))
        if comm.rank == 1:
            # A child that outlives it must not pass for the rank.
            test = Path(f"/proc/{os.getppid()}")
            if not os.fork():
                for pipe in (each for each in range(1, 64) if Path(f"/proc/self/fd/{each}").is_fifo()):
                    os.close(pipe)
                poll(lambda: not test.exists(), 2 * PROMPT_SECONDS)
                os._exit(0)
            return die() if how == "killed" else None
        started = time.monotonic()
        return raised(comm.all_reduce, array), time.monotonic() - started, raised(comm.barrier)


@pytest.mark.parametrize(("how", "words"), [("killed", "rank 1 ended"), ("closed", "rank 1 closed the communicator")])
def test_a_dead_rank_is_named_on_every_survivor_and_the_communicator_stays_failed(how, words):
    for first, seconds, second in filter(None, results := on_ranks(one_rank_leaves, 4, how)):
        assert re.match(f"PeerLostError: .*all_reduce #2: {words}", first)
        assert seconds < PROMPT_SECONDS
        assert re.match(f"PeerLostError: .*stays failed.*{words}", second)
    assert results.count(None) == 1


def one_rank_is_late():
    with topocomm.init("cpu", timeout=1.5) as comm:
        time.sleep(2.5 * (comm.rank == 2))
        return raised(comm.all_reduce, np.zeros(4))


def test_an_absent_rank_is_named_in_a_warning_and_then_in_a_time_out():
    outcome = on_ranks(one_rank_is_late, 3)
    assert re.search(r"all_reduce #1: rank 0 has waited 0\.\d+ s for rank 2", outcome.stderr)
    assert all(
        re.match("CollectiveTimeoutError: .*rank 2 did not make this call within 1.5 s", each) for each in outcome
    )


def one_rank_never_starts():
    return None if rank() == 2 else raised(topocomm.init, "cpu", timeout=1)


def test_a_rank_that_never_joins_is_named():
    outcome = on_ranks(one_rank_never_starts, 3)
    assert "for rank 2 to set up" in outcome.stderr
    assert all(re.match("CollectiveTimeoutError: .*rank 2 did not come in 1 s", each) for each in outcome[:2])


def interrupted():
    # A shell starts background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with topocomm.init("cpu") as comm:
        if comm.rank:
            time.sleep(1.5)
        else:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        return raised(comm.barrier)


def test_ctrl_c_ends_a_wait_and_tells_the_others():
    own, other = on_ranks(interrupted, 2)
    assert own.startswith("KeyboardInterrupt")
    assert re.match("PeerLostError: .*rank 0 was interrupted", other)


def misused():
    with topocomm.init("cpu") as comm:
        array, errors = comm.all_reduce(np.ones(3)), []
        if comm.rank:
            time.sleep(1.5)
        else:
            if not (child := os.fork()):
                os._exit("forked child" not in raised(comm.all_reduce, array) or comm.close() or 0)
            errors.append(os.waitpid(child, 0)[1])
            threading.Timer(0.2, lambda: errors.extend([raised(comm.all_reduce, array), raised(comm.close)])).start()
        return comm.all_reduce(array).tolist(), errors


def test_a_forked_child_and_a_second_thread_are_refused_and_do_no_harm():
    (result, (child, *threads)), (other, _) = on_ranks(misused, 2)
    assert (result, other, child) == ([4] * 3, [4] * 3, 0)
    assert ["Another thread is in a call" in each for each in threads] == [True, True]


def until_someone_dies(seed, ready):
    chooser = random.Random(seed)
    try:
        with topocomm.init("cpu", timeout=1.5) as comm:
            os.write(ready, b".")
            shared = comm.empty(30_000)
            for turn in range(10**9):
                pattern = np.arange(chooser.choice([1, 1000, 30_000, 400_000]), dtype=np.float32) % 1000 + turn % 100
                array = shared if len(pattern) == len(shared) else np.empty_like(pattern)
                array[...] = pattern * (comm.rank + 1)
                result = comm.all_reduce(array, async_op=True).wait() if turn % 5 == 0 else comm.all_reduce(array)
                assert (result == pattern * sum(range(comm.size + 1))).all()
    except (topocomm.PeerLostError, topocomm.CollectiveTimeoutError) as error:
        return f"{type(error).__name__}: {error}", time.monotonic()


def kill_at_random(times):
    files, during_set_up, slowest = set(os.listdir("/dev/shm")), 0, 0
    for seed in range(times):
        chooser = random.Random(seed)
        has_joined, ready = os.pipe()
        job = Job(until_someone_dies, size := chooser.randint(2, 4), seed, ready)
        os.close(ready)
        if seed % 3:
            os.read(has_joined, 1)
        time.sleep(chooser.random() * (0.3 if seed % 3 else 0.02))
        os.kill(job.pids[victim := chooser.randrange(size)], signal.SIGKILL)
        killed_at = time.monotonic()
        results = job.results(seconds=20)
        os.close(has_joined)
        assert results.pop(victim) is None
        for error, raised_at in results:
            assert re.search(rf"ranks? [\d, and]*\b{victim}\b", error), error
            # Nobody can know that a rank which never joined is dead, rather than late.
            assert error.startswith("PeerLostError") or "Setting up" in error
            slowest = max(slowest, (raised_at - killed_at) * ("Setting up" not in error))
        during_set_up += "Setting up" in error
    assert set(os.listdir("/dev/shm")) <= files
    with suppress(ChildProcessError):
        raise AssertionError(f"{os.waitpid(-1, os.WNOHANG)} is left")
    return during_set_up, slowest


@pytest.mark.parametrize("times", [15, pytest.param(200, marks=pytest.mark.full)])
@pytest.mark.full
def test_ranks_killed_at_random_moments_leave_no_hang_no_wrong_result_and_no_file(times):
    during_set_up, slowest = alone(kill_at_random, times)
    print(f"{during_set_up} of {times} kills fell into the set-up; the slowest survivor took {slowest:.3f} s")
    assert 0 < during_set_up < times
    assert slowest < 1


def sums_its_job(value):
    with topocomm.init("cpu") as comm:
        with open("/proc/net/tcp") as tcp, open("/proc/net/tcp6") as tcp6:
            sockets = {f"socket:[{line.split()[9]}]" for line in [*tcp, *tcp6]}
        with os.scandir("/proc/self/fd") as files:
            assert not sockets & {os.readlink(file) for file in files}
        return comm.all_reduce(np.array([value])).item()


def two_jobs_at_once():
    return [job.results() for job in [Job(sums_its_job, 3, 1), Job(sums_its_job, 3, 100)]]


def test_jobs_on_one_machine_keep_apart_and_open_no_port():
    assert alone(two_jobs_at_once) == [[3] * 3, [300] * 3]


def joined_by_another_user():
    if rank():
        os.setresuid(0, 12345, 0)
    return raised(topocomm.init, "cpu", timeout=1)


@pytest.mark.skipif(os.geteuid() != 0, reason="must change its user")
def test_another_user_cannot_join():
    host, stranger = on_ranks(joined_by_another_user, 2)
    assert "rank 1 did not come" in host
    assert "Another user's process" in stranger


class Unreadable:
    def __init__(self, error):
        self._error = error

    def __dlpack__(self):
        raise self._error

    __dlpack_device__ = __dlpack__


def errors_that_are_not_ours():
    with topocomm.init("cpu", timeout=20) as comm:
        array, found = np.ones(2), []
        for mistake in [(array, array), (Unreadable(KeyError()),), (Unreadable(KeyboardInterrupt()),)]:
            found.append(raised(comm.all_reduce, *(mistake if comm.rank == 0 else (array,))).partition(":")[0])
        return found, array.tolist()


def test_any_exception_in_one_ranks_call_reaches_the_others():
    assert on_ranks(errors_that_are_not_ours, 2) == [
        [["ArgumentError", "KeyError", "KeyboardInterrupt"], [1, 1]],
        [["MismatchError", "MismatchError", "PeerLostError"], [1, 1]],
    ]


def wrong_counts_in_a_part():
    with topocomm.init("cpu") as comm, comm.split(comm.rank // 2) as part:
        return raised(part.all_gather, np.zeros(1 + (comm.rank == 3)), counts=[1, 1])


def test_errors_about_counts_name_the_rank_in_the_job():
    assert "counts gives rank 3 1 row" in on_ranks(wrong_counts_in_a_part, 4)[2]
