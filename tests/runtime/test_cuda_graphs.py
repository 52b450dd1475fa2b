from dataclasses import replace

import pytest

import topocomm
from tests.support import assert_same_bits, to_gpus, to_host, whole_numbers
from topocomm.runtime.arithmetic import Arithmetic
from topocomm.runtime.cuda.engine import CudaEngine
from topocomm.runtime.engine import Message
from topocomm.schedule.compiler import Compiler, Placement

GPUS = [0, 1, 2, 4]
COUNT = 8192


def test_the_virtual_gpus_catch_the_deletion_of_any_wait(virtual):
    machine = topocomm.Topology.load().select(GPUS)
    program, _ = Compiler(False).staged(topocomm.plan(machine, nbytes=16 << 20), Placement(machine.gpus), 128 << 20)
    engine = CudaEngine(GPUS, lambda rank, peer: False)

    def problems_of(program):
        arrays = to_gpus(whole_numbers(4, COUNT), GPUS)
        views = [engine.view(array, rank, 0) for rank, array in enumerate(arrays)]
        graph = engine.prepare(program, Message(COUNT, 4, Arithmetic("f32", "sum")))
        engine.start([(graph, 0)], views * 2, [0] * 4, blocking=True)
        engine.synchronize(60)
        return virtual.take_problems()

    assert problems_of(program) == []
    deletions = [(index, wait) for index, waits in enumerate(program.waits) for wait in waits]
    assert len(deletions) > 20
    for index, wait in deletions:
        waits = list(program.waits)
        waits[index] = tuple(other for other in waits[index] if other != wait)
        assert any("race" in problem for problem in problems_of(replace(program, waits=tuple(waits))))
    engine.close(60)


@pytest.mark.parametrize("count", [700_001])
def test_a_message_larger_than_the_arena_goes_through_it_in_windows(gpus, monkeypatch, count):
    monkeypatch.setattr("topocomm.communicator.local.ARENA_BYTES", 64 << 10)
    monkeypatch.setattr("topocomm.schedule.compiler.MAX_STEPS", 256)
    inputs = whole_numbers(4, count)
    with topocomm.Communicator(gpus) as communicator:
        assert_same_bits(to_host(communicator.all_reduce(to_gpus(inputs, gpus))), [sum(inputs)] * 4)
