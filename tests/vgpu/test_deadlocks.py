"""Waits that can never end are reported, and long ones are not."""

IMPATIENT = "--machine dgx1-v100 --patience 0.05"


def test_hopeless_waits_are_reported_and_ended(launch):
    (unset,), fitting, (crowded,) = launch(IMPATIENT, "waiting.hopeless").result
    assert unset.startswith("deadlock: kernel forward on stream 1 of gpu0 polls byte 0 of the")
    assert fitting == []
    assert "cannot become resident" in crowded


def test_waits_that_end_are_no_problem(launch):
    assert launch(IMPATIENT, "waiting.patient").result == "returned"


def test_a_suspicion_stands_if_the_process_dies_waiting(launch):
    outcome = launch(IMPATIENT, "waiting.until_killed")
    assert outcome.status == 137
    assert [problem.split(":")[0] for problem in outcome.problems] == ["deadlock"]


def test_a_process_can_exit_while_a_kernel_spins(launch):
    outcome = launch(IMPATIENT, "waiting.abandoned")
    assert outcome.printed == "returned"
    assert not any("use after free" in problem for problem in outcome.problems)
