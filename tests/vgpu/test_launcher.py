"""The launcher's exit status and report."""

import pytest

MACHINE = ("--machine", "pcie-no-p2p")


@pytest.mark.parametrize(
    ("command", "status"),
    [(["true"], 0), (["sh", "-c", "exit 3"], 3), (["sh", "-c", "kill -9 $$"], 137), (["no-such-program"], 127)],
)
def test_the_commands_status_is_passed_on(launcher, command, status):
    assert launcher(*MACHINE, "--", *command).status == status


@pytest.mark.parametrize(("own", "status"), [(0, 70), (3, 3)])
def test_a_swallowed_misuse_fails_the_run(launch, own, status):
    outcome = launch(" ".join(MACHINE), "discovery.misuse", own)
    assert outcome.status == status
    assert outcome.problems == ["cudaStreamDestroy: the stream was destroyed, or never created"]
    assert outcome.problems[0] in outcome.stderr
    assert outcome.report["calls"] == {"cudaStreamDestroy": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--machine", "abacus"), "no machine 'abacus'"),
        ((*MACHINE, "--fault", "drop:0-4"), "no GPU 4"),
        ((*MACHINE, "--fault", "melt:0"), "it is none of"),
    ],
)
def test_bad_arguments_are_explained(launcher, arguments, message):
    outcome = launcher(*arguments, "--", "true")
    assert outcome.status == 2
    assert message in outcome.stderr
