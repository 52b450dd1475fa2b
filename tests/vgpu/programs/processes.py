"""One process for each GPU."""

import ctypes
import mmap
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import cupy
import numpy
from cupy.cuda import runtime

from tools import vgpu
from tools.vgpu import session
from topocomm.core import _native

from ..support import ARENA_WORDS, new_stream, pinned, run, start_ring, wait_until, zeros

DEADLINE = 60
_context = multiprocessing.get_context("fork")  # Cheap, and safe because the parent never uses CUDA.


class Team:
    """Runs a function in a process for each rank, and lets them meet."""

    def __init__(self, size):
        self.size, self.rank = size, None
        self._barrier, self._board = _context.Barrier(size, timeout=DEADLINE), _context.RawArray("c", 128 * size)

    def meet(self):
        self._barrier.wait()

    def exchange(self, message):
        """Every rank's message, each padded to 128 bytes."""
        self._board[128 * self.rank : 128 * self.rank + len(message)] = message
        self.meet()
        messages = [self._board[128 * rank : 128 * (rank + 1)] for rank in range(self.size)]
        self.meet()
        return messages

    def run(self, function):
        """Each rank's result, or None if it died."""
        started = [self._start(function, rank) for rank in range(self.size)]
        for process, _ in started:
            process.join(DEADLINE)
            process.kill()
        return [results.recv() if process.exitcode == 0 else None for process, results in started]

    def _start(self, function, rank):
        def main():
            self.rank = rank
            runtime.setDevice(rank)
            sender.send(function())

        results, sender = _context.Pipe(duplex=False)
        process = _context.Process(target=main)
        process.start()
        return process, results


def _through_ipc(team):
    own = zeros(team.rank, ARENA_WORDS)
    handles = team.exchange(runtime.ipcGetMemHandle(own.data.ptr))
    return [own if rank == team.rank else runtime.ipcOpenMemHandle(handle[:64]) for rank, handle in enumerate(handles)]


def _through_host(team, file, first_byte, kept):
    """Each rank maps the file from another offset, and so has the arenas at other addresses."""
    skipped = team.rank * mmap.PAGESIZE
    memory = numpy.frombuffer(mmap.mmap(file, 0, offset=skipped), "u1")[first_byte - skipped :]
    kept.append(memory)
    runtime.hostRegister(memory.ctypes.data, 8 * ARENA_WORDS * team.size, 0)
    return [memory.ctypes.data + 8 * ARENA_WORDS * rank for rank in range(team.size)]


def rings(cases):
    """For each rank and each (memory, mistake): whether the sums were right, and the problems."""
    team, file, kept = Team(3), _native.anonymous_file(), []
    os.ftruncate(file, (len(cases) + 1) << 20)

    def one_case(number, memory, mistake):
        arenas = _through_ipc(team) if memory == "ipc" else _through_host(team, file, (number + 1) << 20, kept)
        kept.append(arenas)
        stream = new_stream(team.rank)
        sums = start_ring(stream, team.rank, arenas, mistake=mistake)
        stream.synchronize()
        team.meet()
        return bool((sums.get() == 6).all()), vgpu.take_problems()

    return team.run(lambda: [one_case(number, *case) for number, case in enumerate(cases)])


def killed(seed):
    """Rank 1 dies in the middle of an endless ring. The others abort, read its arena, and run a ring of their own."""
    team = Team(3)

    def main():
        arenas, abort, stream = _through_ipc(team), pinned(1), new_stream(team.rank)
        alone = zeros(team.rank, ARENA_WORDS)
        if team.rank == 1:
            arenas[1][-2:].set(numpy.array([42, 42]))
            runtime.deviceSynchronize()
        victim = int(team.exchange(b"%20d" % os.getpid())[1][:20])
        seen = start_ring(stream, team.rank, arenas, rounds=2**60, abort=abort.ctypes.data)
        team.meet()
        time.sleep(random.Random(seed).random() / 50)
        if team.rank == 1:
            os.kill(victim, signal.SIGKILL)
        wait_until(lambda: not os.path.exists(f"/proc/{victim}/fd/0"))
        abort[0] = 1
        stream.synchronize()
        run("forward", stream, seen, arenas[1] + 8 * (ARENA_WORDS - 2), 1, 1, 0, 0)
        stream.synchronize()
        sums = start_ring(stream, 0, [alone])
        stream.synchronize()
        survivors.wait()
        return bool(seen.get()[0] == 42 and (sums.get() == 6).all())

    survivors = _context.Barrier(2, timeout=DEADLINE)
    return team.run(main)


def _die_holding_the_lock():
    with open(Path(os.environ[session.VARIABLE], "world"), "r+b") as file:
        start = mmap.mmap(file.fileno(), mmap.PAGESIZE)  # The file begins with the lock.
    ctypes.CDLL(None).pthread_mutex_lock(ctypes.byref(ctypes.c_char.from_buffer(start)))
    os.kill(os.getpid(), signal.SIGKILL)


def after_a_death_in_the_lock():
    """The problems of a correct ring that runs through the death, and of a wrong one after it."""
    found, streams = [], [new_stream(), new_stream()]
    for mistake in ("none", "relaxed release"):
        arenas = [zeros(0, ARENA_WORDS) for _ in streams]
        sums = [start_ring(streams[0], 0, arenas, mistake=mistake)]
        if not found:
            victim = _context.Process(target=_die_holding_the_lock)
            victim.start()
            victim.join(DEADLINE)
        sums.append(start_ring(streams[1], 1, arenas, mistake=mistake))
        runtime.deviceSynchronize()
        found.append(vgpu.take_problems())
    return found


def freed_early():
    team = Team(2)

    def main():
        own, stream = runtime.malloc(16), new_stream(team.rank)
        handle = team.exchange(runtime.ipcGetMemHandle(own))[0][:64]
        imported = team.rank and runtime.ipcOpenMemHandle(handle)
        team.meet()
        if team.rank == 0:
            runtime.free(own)
        team.meet()
        run("forward", stream, own, imported, team.rank, 1, 0, 0)
        return vgpu.take_problems()

    return team.run(main)


def hung():
    """Whether each rank's kernel has ended once nothing moves. Freeing its array must not block for ever."""
    team = Team(2)

    def main():
        arenas, stream = _through_ipc(team), new_stream(team.rank)
        with cupy.cuda.using_allocator(None):
            sums = start_ring(stream, team.rank, arenas)
        del sums
        team.meet()
        return stream.done

    return team.run(main)


def waiting_for_each_other(delay):
    """Each rank's kernel waits for the other's flag. Given a delay, rank 1 sets its peer's that much later instead."""
    team = Team(2)

    def main():
        arenas, stream = _through_ipc(team), new_stream(team.rank)
        is_late = delay and team.rank == 1
        time.sleep(delay if is_late else 0)
        run("forward", stream, 0, 0, 0, 1, 0 if is_late else arenas[team.rank], arenas[1 - team.rank])
        stream.synchronize()
        return vgpu.take_problems()

    return team.run(main)
