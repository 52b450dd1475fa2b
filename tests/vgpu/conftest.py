"""Two ways to get virtual GPUs: a DGX-1 in this process, or any machine through the launcher."""

import gc
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tools import vgpu

ROOT = Path(__file__).parents[2]
DEADLINE = 120


@pytest.fixture
def cupy():
    """CuPy on a DGX-1, without its pool, which would hide overruns. A problem that the test does not take fails it."""
    if vgpu.has_real_gpu():
        pytest.skip("this process uses the real GPUs")
    vgpu.activate("dgx1-v100")
    import cupy

    with cupy.cuda.Device(0), cupy.cuda.using_allocator(None):
        vgpu.reset_counters()
        yield cupy
    gc.collect(0)
    assert vgpu.take_problems() == []


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    report: dict

    @property
    def problems(self):
        return self.report["problems"]

    @property
    def result(self):
        """What the program returned, provided that nothing went wrong."""
        assert self.status == 0, self.stderr
        return self.printed

    @property
    def printed(self):
        assert self.stdout, self.stderr
        return json.loads(self.stdout.splitlines()[-1])


@pytest.fixture
def launcher(tmp_path):
    """Run the launcher with these arguments."""

    def run(*arguments, **environment):
        report = tmp_path / "report.json"
        command = [sys.executable, "-m", "tools.vgpu", "--report", report, *arguments]
        inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        with subprocess.Popen(command, cwd=ROOT, env=inherited | environment, **options) as process:
            try:
                stdout, stderr = process.communicate(timeout=DEADLINE)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        return Outcome(process.returncode, stdout, stderr, json.loads(report.read_text()) if report.exists() else {})

    return run


@pytest.fixture
def launch(launcher):
    """Call a function of a module in `programs` under the launcher: launch("--machine M", "module.function", 1, 2)."""

    def run(flags, function, *arguments, **environment):
        program = (sys.executable, "-m", "tests.vgpu.programs", function, json.dumps(arguments))
        return launcher(*flags.split(), "--", *program, **environment)

    return run
