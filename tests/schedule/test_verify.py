import random
from dataclasses import replace
from itertools import combinations

import pytest

import topocomm
from topocomm.schedule.compiler import Compiler, Placement
from topocomm.schedule.program import Reduce
from topocomm.schedule.verify import VerificationError, verify
from topocomm.topology.presets import PRESETS


def compiled(machine, deterministic=False, algorithm="tree", nbytes=16 << 20, collective="all_reduce"):
    plan = topocomm.plan(machine, algorithm, nbytes=nbytes, collective=collective)
    return Compiler(deterministic).staged(
        plan, Placement(machine.gpus, 0 if plan.collective.rooted else None), 128 << 20
    )[0]


@pytest.fixture(scope="module")
def program():
    return compiled(topocomm.Topology.load("dgx1-v100").select([0, 1, 2, 4]), nbytes=16 << 20, collective="reduce")


def without(waits, index, wait):
    return (*waits[:index], tuple(other for other in waits[index] if other != wait), *waits[index + 1 :])


@pytest.mark.parametrize("kind", ["waits", "carried"])
def test_deleting_any_wait_is_caught(program, kind):
    waits = getattr(program, kind)
    deletions = [(index, wait) for index, each in enumerate(waits) for wait in each]
    assert deletions
    for index, wait in deletions:
        with pytest.raises(VerificationError, match="races with"):
            verify(replace(program, **{kind: without(waits, index, wait)}))


def test_a_term_that_is_lost_or_counted_twice_is_caught(program):
    for index, step in enumerate(program.steps):
        if isinstance(step, Reduce):
            for picks in (slice(1, None), slice(None)):
                extra = slice(0, 0 if picks.start else 1)
                wrong = replace(
                    step, sources=step.sources[picks] + step.sources[extra], terms=step.terms[picks] + step.terms[extra]
                )
                with pytest.raises(VerificationError, match="terms"):
                    verify(replace(program, steps=(*program.steps[:index], wrong, *program.steps[index + 1 :])))


def test_partial_sums_do_not_pass_for_deterministic(program):
    with pytest.raises(VerificationError, match="left to right"):
        verify(replace(program, deterministic=True))


def subsets(preset):
    gpus = topocomm.Topology.load(preset).gpus
    if len(gpus) <= 8:
        return [subset for size in range(1, len(gpus) + 1) for subset in combinations(gpus, size)]
    chooser = random.Random(preset)
    return [gpus, *(chooser.sample(gpus, chooser.randint(2, len(gpus))) for _ in range(20))]


@pytest.mark.parametrize("most", [6, pytest.param(255, marks=pytest.mark.full)])
@pytest.mark.parametrize("preset", PRESETS)
def test_the_verifier_accepts_every_allocation(preset, most):
    machine, every = topocomm.Topology.load(preset), subsets(preset)
    for number, subset in enumerate(random.Random(1).sample(every, min(most, len(every)))):
        for algorithm in ("kl", "backtrack"):
            program = compiled(machine.select(subset), deterministic=number % 3 == 0, algorithm=algorithm)
            assert program.ranks == len(subset)
            verify(program)
