import random
from dataclasses import replace
from itertools import combinations, product

import pytest

import topocomm
from tests.support.values import COLLECTIVES
from topocomm.planning.planner import SHAPES
from topocomm.schedule.compiler import draft
from topocomm.schedule.placement import Placement
from topocomm.schedule.program import Buffer
from topocomm.schedule.staging import Staging
from topocomm.schedule.verify import VerificationError, verify
from topocomm.topology.presets import PRESETS

FRAGMENT = topocomm.Topology.load("dgx1-v100").select([0, 1, 2, 4, 7])


def drafted(machine, staging=Staging.PUSH, algorithm="kl", **keywords):
    plan = topocomm.plan(machine, algorithm, **keywords)
    return draft(plan, Placement.of(plan), staging)


def replaced(program, index, **changes):
    steps = list(program.steps)
    steps[index] = steps[index]._replace(**changes)
    return replace(program, steps=tuple(steps))


@pytest.mark.parametrize("staging", [each for each in Staging if each not in (Staging.SHARED, Staging.LOW_LATENCY)])
@pytest.mark.parametrize("collective", ["all_reduce", "reduce", "all_to_all"])
def test_deleting_or_loosening_any_wait_is_caught(staging, collective):
    program = drafted(FRAGMENT, staging, collective=collective)
    verify(program)
    assert program.waits
    for wait in program.waits:
        others = tuple(each for each in program.waits if each != wait)
        # Where a rank waits for a peer at two distances, the nearer wait may cover the other.
        if not any(each[:2] == wait[:2] and each.lag < wait.lag for each in others):
            for looser in ([], [wait._replace(lag=wait.lag + 1)], [wait._replace(first=wait.first + 1)]):
                with pytest.raises(VerificationError, match="races with"):
                    verify(replace(program, waits=(*others, *looser)))


@pytest.mark.parametrize("gpus", [(0, 1, 2, 4), (1, 4, 5, 6), (0, 5), (0, 1, 2, 4, 7)], ids=str)
def test_every_copying_program_passes_where_some_pairs_go_through_the_host(gpus):
    machine = topocomm.Topology.load("dgx1-v100").select(gpus)
    for algorithm, collective, nbytes in product(("direct", "ring", "tree"), COLLECTIVES, (8, None)):
        verify(program := drafted(machine, Staging.COPY, algorithm, collective=collective, nbytes=nbytes))
        assert any(step.is_dma for step in program.steps)


def test_too_little_scratch_and_a_step_run_too_early_are_caught():
    program = drafted(FRAGMENT)
    with pytest.raises(VerificationError, match="a later piece"):
        verify(replace(program, ring=program.ring - 1))
    for index, step in enumerate(program.steps):
        if any(slot.buffer is Buffer.SCRATCH for slot in step.sources):
            with pytest.raises(VerificationError, match="races with"):
                verify(replaced(program, index, stage=step.stage - 1))


def test_a_term_that_is_lost_or_counted_twice_is_caught():
    program = drafted(FRAGMENT)
    for index, step in enumerate(program.steps):
        if len(step.sources) > 1:
            for sources, terms in ((step.sources[1:], step.terms[1:]), (step.sources * 2, step.terms * 2)):
                with pytest.raises(VerificationError, match="terms"):
                    verify(replaced(program, index, sources=sources, terms=terms))


def test_data_that_goes_to_the_wrong_rank_is_caught():
    program = drafted(FRAGMENT, algorithm="direct", collective="all_to_all")
    for index, step in enumerate(program.steps):
        if step.targets[0].buffer is Buffer.OUTPUT:
            astray = step.targets[0]._replace(owner=(step.targets[0].owner + 1) % program.ranks)
            with pytest.raises(VerificationError, match="not a result"):
                verify(replaced(program, index, targets=(astray,)))


def test_partial_sums_do_not_pass_for_deterministic():
    with pytest.raises(VerificationError, match="left to right"):
        verify(replace(drafted(FRAGMENT), deterministic=True))


def test_a_wait_for_the_round_that_is_being_handed_over_is_caught():
    program = drafted(FRAGMENT)
    with pytest.raises(VerificationError, match="could deadlock"):
        verify(replace(program, waits=tuple(each._replace(lag=1) for each in program.waits)))


def test_a_low_latency_step_that_comes_too_early_is_caught():
    program = drafted(FRAGMENT, Staging.LOW_LATENCY)
    verify(program)
    readers = [index for index, step in enumerate(program.steps) if any(map(program.writers.get, step.sources))]
    assert readers
    for index in readers:
        with pytest.raises(VerificationError, match=r"could deadlock|overwrites"):
            verify(replaced(program, index, stage=0))


def test_a_low_latency_rank_that_overwrites_its_input_before_it_has_sent_that_is_caught():
    plan = topocomm.plan(FRAGMENT.select([0, 1]), "direct", nbytes=8)
    program = draft(plan, Placement.of(plan), Staging.LOW_LATENCY)
    verify(program)
    # Rank 0 sends as late as it combines, and rank 1 combines after that.
    stages = {(0, 0): 1, (0, 1): 1, (1, 0): 0, (1, 1): 2}
    steps = tuple(step._replace(stage=stages[step.worker, step.stage]) for step in program.steps)
    with pytest.raises(VerificationError, match="whose memory it overwrites"):
        verify(replace(program, steps=steps))


@pytest.mark.parametrize("collective", COLLECTIVES[1:])
def test_a_low_latency_rank_that_could_run_ahead_is_caught(collective):
    program = drafted(FRAGMENT, Staging.LOW_LATENCY, collective=collective)
    verify(program)
    with pytest.raises(VerificationError, match="before another has started"):
        verify(replace(program, has_handshake=False))


@pytest.mark.parametrize(
    ("staging", "algorithm", "why"), [(Staging.ZERO_COPY, "kl", "no flags"), (Staging.PUSH, "ps", "kernel's")]
)
def test_a_low_latency_program_cannot_use_what_carries_no_flags(staging, algorithm, why):
    program = drafted(topocomm.Topology.load("pcie-no-p2p") if algorithm == "ps" else FRAGMENT, staging, algorithm)
    with pytest.raises(VerificationError, match=why):
        verify(replace(program, staging=Staging.LOW_LATENCY, waits=()))


def test_one_peer_ranks_write_to_one_peer_in_each_step():
    for collective in COLLECTIVES:
        program = drafted(topocomm.Topology.load("pcie-p2p"), Staging.ONE_PEER, "direct", collective=collective)
        assert max(len({slot.owner for slot in step.targets} - {step.worker}) for step in program.steps) == 1


def test_a_kernel_that_reads_a_copy_which_may_still_be_running_is_caught():
    program = drafted(topocomm.Topology.load("desktop-pair"), Staging.COPY, "direct")
    verify(program)
    fetched = {step.targets[0] for step in program.steps if step.is_dma and step.targets[0].owner == step.worker}
    readers = [index for index, step in enumerate(program.steps) if not step.is_dma and fetched & {*step.sources}]
    assert readers
    for index in readers:
        with pytest.raises(VerificationError, match="races with"):
            verify(replaced(program, index, stage=program.steps[index].stage - 1))


def test_the_copy_engine_writes_to_one_pcie_peer_at_a_time_and_to_nvlink_peers_at_once():
    program = drafted(topocomm.Topology.load("bridged-pairs"), Staging.COPY, "direct", collective="all_gather")
    streams = {step.targets[0].owner: step.stream for step in program.workers[0] if step.is_dma}
    assert streams[1] != streams[2] == streams[3]


def subsets(preset):
    gpus = topocomm.Topology.load(preset).gpus
    if len(gpus) <= 8:
        return [subset for size in range(1, len(gpus) + 1) for subset in combinations(gpus, size)]
    chooser = random.Random(preset)
    return [gpus, *(chooser.sample(gpus, chooser.randint(2, len(gpus))) for _ in range(20))]


@pytest.mark.parametrize("most", [4, pytest.param(255, marks=pytest.mark.full)])
@pytest.mark.parametrize("preset", PRESETS)
def test_the_verifier_accepts_every_allocation(preset, most):
    machine, every, chooser = topocomm.Topology.load(preset), subsets(preset), random.Random(preset)
    for subset in chooser.sample(every, min(most, len(every))):
        for algorithm in SHAPES:
            for collective in ("all_reduce", chooser.choice(COLLECTIVES)):
                staging, deterministic = chooser.choice(list(Staging)), chooser.random() < 0.3
                keywords = {"collective": collective, "deterministic": deterministic, "root": len(subset) // 2}
                program = drafted(machine.select(subset), staging, algorithm, **keywords)
                assert program.ranks == len(subset)
                if staging is not Staging.LOW_LATENCY or not program.needs_cpu:
                    verify(program)
