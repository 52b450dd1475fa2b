"""Runs Python and `topocomm`, on virtual GPUs if need be."""

import io
import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from tools import vgpu
from topocomm import cli

ROOT = Path(__file__).parents[2]
# The machine of a test that needs no particular one. None is the real GPUs, or those that pytest was launched on.
ANY = None if vgpu.has_real_gpu() or vgpu.session.VARIABLE in os.environ else "dgx1-v100"


def run(*command, machine=None, flags=(), env=None, stdin=None, timeout=300, cwd=ROOT, prefix=()):
    """Runs `PREFIX python COMMAND`, on the virtual GPUs of `machine` if one is named."""
    python = [*map(str, prefix), sys.executable, *map(str, command)]
    if machine is not None:
        python = [sys.executable, "-m", "tools.vgpu", "--machine", str(machine), *flags, "--", *python]
    environment = {**os.environ, **(env or {})}
    with tempfile.TemporaryDirectory() as cache:
        # Verdicts on a broken machine must not reach the cache that the other tests share.
        if "--fault" in flags and Path(environment["TOPOCOMM_CACHE_DIR"]).name != "cache":
            environment["TOPOCOMM_CACHE_DIR"] = cache
        return subprocess.run(
            python, cwd=cwd, env=environment, input=stdin, capture_output=True, text=True, timeout=timeout
        )


def command(*arguments, **keywords):
    """Runs `topocomm`: in this process, which is quicker, unless a keyword of `run` asks for one of its own."""
    if keywords:
        return run("-m", "topocomm", *arguments, **keywords)
    stdout, stderr = io.StringIO(), io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr), pytest.raises(SystemExit) as ended:
        cli.main([str(each) for each in arguments])
    return subprocess.CompletedProcess(arguments, ended.value.code, stdout.getvalue(), stderr.getvalue())


def succeeded(process):
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def matrix_text(lanes):
    """What nvidia-smi prints for these NVLink lane counts."""
    names = [f"GPU{gpu}" for gpu in range(len(lanes))]
    rows = [
        [names[i], *("X" if i == j else f"NV{count}" if count else "SYS" for j, count in enumerate(row))]
        for i, row in enumerate(lanes)
    ]
    return "\n".join("\t".join(row) for row in [["", *names], *rows]) + "\n"
