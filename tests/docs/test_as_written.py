"""Runs the commands and the code of the README and the walk-through, on virtual GPUs."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.commands import ROOT, run, succeeded
from tests.support.ranks import free_port

pytestmark = pytest.mark.usefixtures("empty_cache")


def blocks(page):
    """Each block's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def output_of(language, text):
    shell = f"import os; os.execvp('bash', ['bash', '-ec', {'exec 2>&1; ' + text!r}])"
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "COLUMNS": "120"}
    # As a user has it.
    variables |= {"TOPOCOMM_TUNE_BUDGET": ""}
    # Other tests run torch at the same time.
    variables |= {"PET_MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    program = text if language == "python" else shell
    return succeeded(run("-c", program, machine="bridged-pairs", flags=["--timed"], env=variables))


def test_the_readme():
    found = blocks("README.md")
    assert [language for language, _ in found] == ["sh", "sh", "python"]
    first, _, _ = (output_of(*each) for each in found)
    assert not [
        each
        for each in ("as fast as NCCL", "OK: no", "Summary of calls", "It runs the collectives")
        if each not in first
    ]


def pattern_of(shown, has_exact_figures):
    """Three dots stand for any text."""
    pattern = re.escape(shown.replace("...\n", "...")).replace(r"\.\.\.", ".*")
    return (
        pattern if has_exact_figures else re.sub(r"(?:\\ )+", " +", re.sub(r"\d+\\\.\d+(?!\\\.)", r"[\\d.]+", pattern))
    )


def test_the_walkthrough_gives_the_output_that_it_shows():
    steps = [
        each.split("\n", 1) for _, text in blocks("docs/walkthrough.md") for each in f"\n{text}"[:-1].split("\n$ ")[1:]
    ]
    assert len(steps) == 7
    for command, shown in steps:
        printed, is_modelled = output_of("sh", command), "bridged_pairs.txt" in command
        assert re.search(pattern_of(shown, is_modelled), printed, re.DOTALL), f"{command}\n{printed}"
