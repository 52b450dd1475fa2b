import os
import re

import pytest

from tests.support.commands import run


def check(tmp_path, machine, *arguments, flags=(), env=None):
    """The exit status, the report, and each part's verdict."""
    command = ("-m", "tools.gpu_check", "--quick", "-o", tmp_path / "r.md", *arguments)
    status = run(*command, machine=machine, flags=flags, env=env, timeout=550).returncode
    report = (tmp_path / "r.md").read_text()
    return status, report, dict(re.findall("^## (.*?): (.*)", report, re.MULTILINE))


@pytest.mark.full
def test_a_part_that_hangs_is_ended_and_the_report_says_what_was_not_reached(tmp_path):
    untested_hang = {"flags": ["--fault", "hang:0-1"], "env": {"TOPOCOMM_PROBE": "0"}}
    status, report, verdicts = check(tmp_path, "bridged-pairs", "--seconds", "11", **untested_hang)
    assert (status, verdicts["The machine"], verdicts["The tests"]) == (1, "passed", "not reached")
    assert verdicts["The default path in one process"].startswith("FAILED: still running after")
    assert "These GPUs are virtual" in report


@pytest.mark.full
def test_one_gpu_passes_and_is_measured_and_a_sanitizer_is_used(tmp_path):
    (sanitizer := tmp_path / "compute-sanitizer").write_text('#!/bin/sh\necho "checked $1"; shift 4; exec "$@"\n')
    sanitizer.chmod(0o755)
    status, report, verdicts = check(tmp_path, "one-h100", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert verdicts.pop("Against NCCL").startswith("skipped")
    assert verdicts.pop("Each protocol against NCCL, in graphs").startswith("skipped")
    for title in ("as measured", "with topocomm's kernels"):
        assert verdicts.pop(f"The NCCL library, {title}").startswith("skipped")
    assert (status, set(verdicts.values())) == (0, {"passed"})
    assert "checked --error-exitcode" in report
    assert "a hop through host memory" in report
    assert "Reduced on the CPU, int8, DMA" in report


@pytest.mark.full
def test_a_link_that_corrupts_fails_the_check_though_the_default_path_avoids_it(tmp_path):
    status, report, verdicts = check(tmp_path, "bridged-pairs", flags=["--fault", "corrupt:0-1"])
    assert (status, verdicts["The default path in one process"]) == (1, "passed")
    assert verdicts["doctor"].startswith("FAILED")
    # NCCL is kept off that link too.
    assert (verdicts["Against NCCL"], "The link from GPU 0 to GPU 1 (NV4) gives wrong data" in report) == (
        "passed",
        True,
    )
