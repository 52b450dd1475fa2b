import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.commands import ROOT, command, run, succeeded
from tests.support.launchers import LAUNCHERS, MPIRUN, PROGRAM


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_find_each_other(launcher):
    process = run("-c", PROGRAM, prefix=LAUNCHERS[launcher])
    assert sorted(succeeded(process).split()) == ["0/3:6", "1/3:6", "2/3:6"]


def test_without_a_launcher_a_process_is_the_only_rank():
    assert succeeded(run("-c", PROGRAM)) == "0/1:1 "


@pytest.mark.parametrize("ranks", [pytest.param(n, marks=() if n == 3 else pytest.mark.full) for n in range(1, 8)])
@pytest.mark.full
def test_every_collective_agrees_with_mpi(ranks):
    assert succeeded(run("-m", "tests.processes.against_mpi", prefix=[*MPIRUN, "-n", ranks])).strip() == "agreed"


def launched(script):
    """Once each of two ranks has printed its process id."""
    arguments = [sys.executable, "-m", "topocomm", "launch", "-n", "2", "--grace", "0.2", "--", "sh", "-c", script]
    launcher = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=ROOT)
    return launcher, [int(launcher.stdout.readline()) for _ in range(2)]


def assert_gone(pids):
    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 10
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_failed_rank_ends_the_job_even_if_the_others_resist():
    launcher, children = launched('trap "" TERM; sleep 100 & echo $!; [ $RANK = 1 ] && exit 7; wait')
    assert "rank 1 exited with status 7" in launcher.communicate(timeout=30)[1]
    assert launcher.returncode == 7
    assert_gone(children)


def test_signals_are_passed_on():
    launcher, _ = launched('trap "echo usr" USR1; trap "echo term; exit" TERM; echo $$; while :; do sleep 0.05; done')
    launcher.send_signal(signal.SIGUSR1)
    assert [launcher.stdout.readline() for _ in range(2)] == ["usr\n"] * 2
    launcher.terminate()
    assert launcher.communicate(timeout=30)[0] == "term\n" * 2
    assert launcher.returncode == 128 + signal.SIGTERM


def test_no_rank_outlives_a_killed_launcher():
    launcher, ranks = launched("echo $$; exec sleep 100")
    launcher.kill()
    launcher.communicate(timeout=30)
    assert_gone(ranks)


def test_with_keep_going_the_survivors_finish():
    script = "[ $RANK = 1 ] && exit 7; sleep 0.5; echo survived"
    process = run("-m", "topocomm", "launch", "-n", "2", "--grace", "0", "--keep-going", "--", "sh", "-c", script)
    assert (process.returncode, process.stdout) == (7, "survived\n")


def test_a_missing_program_is_named():
    process = command("launch", "-n", "2", "--", "no-such-program", env={})
    assert process.returncode == 2
    assert "Cannot start 'no-such-program'" in process.stderr


def test_an_empty_master_port_counts_as_unset():
    assert int(succeeded(command("launch", "-n", "1", "--", "printenv", "MASTER_PORT", env={"MASTER_PORT": ""}))) > 0
