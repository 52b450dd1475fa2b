"""Order, races and deadlocks between processes."""

import pytest

MACHINE = "--machine dgx1-v100"


def test_flags_order_accesses_across_processes(launch):
    mistakes = ["none", "fences", "relaxed release", "gpu acquire", "no credit"]
    cases = [(memory, mistake) for memory in ("ipc", "host") for mistake in mistakes]
    ranks = launch(MACHINE, "processes.rings", cases).result
    for (memory, mistake), outcomes in zip(cases, zip(*ranks, strict=True), strict=True):
        problems = [problem for _, found in outcomes for problem in found]
        is_right = all(is_right for is_right, _ in outcomes)
        if mistake == "no credit":
            assert problems or not is_right, memory
        else:
            assert is_right, (memory, mistake)
            assert bool(problems) == (mistake not in ("none", "fences")), (memory, mistake)
        assert all(problem.startswith("race") and "in another process" in problem for problem in problems)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 40))])
def test_the_others_survive_a_killed_process(launch, seed):
    assert launch(MACHINE, "processes.killed", seed).result == [True, None, True]


def test_checking_goes_on_after_a_death_in_the_lock(launch):
    correct, wrong = launch(MACHINE, "processes.after_a_death_in_the_lock").result
    assert correct == []
    assert wrong[0].startswith("race")


def test_an_exporter_must_outlast_its_importers(launch):
    _, (problem,) = launch(MACHINE, "processes.freed_early").result
    assert "the exporter has freed" in problem


def test_a_ring_with_a_hung_link_can_exit(launch):
    assert launch(f"{MACHINE} --patience 0.05 --fault hang:0-1", "processes.hung").result == [False, False]


def test_a_deadlock_between_processes(launch):
    ranks = launch(f"{MACHINE} --patience 0.05", "processes.waiting_for_each_other", 0).printed
    assert any(problem.startswith("deadlock") for problems in ranks for problem in problems)


def test_a_slow_process_is_no_deadlock(launch):
    assert launch(f"{MACHINE} --patience 0.05", "processes.waiting_for_each_other", 0.3).result == [[], []]
