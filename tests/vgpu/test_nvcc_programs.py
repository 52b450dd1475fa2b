"""Programs that nvcc has compiled, and which know nothing of virtual GPUs."""

import subprocess
from pathlib import Path

import pytest

from tools.vgpu import headers

# The newest PTX that an A6000 can run is neither the first nor the last, and machine code stands between them.
TARGETS = ["compute_75,code=compute_75", "compute_80,code=[sm_80,compute_80]", "compute_90,code=compute_90"]


def compiled(folder, *flags):
    runtime, program = headers.find("libcudart.so.13", "lib"), folder / "ordinary"
    source = Path(__file__).with_name("programs") / "ordinary.cu"
    linking = ("-cudart", "none", f"-L{runtime.parent}", f"-l:{runtime.name}")
    subprocess.run([headers.find("nvcc", "bin"), *flags, source, *linking, "-o", program], check=True, timeout=300)
    return program


def test_kernels_run_on_each_gpu_and_are_checked_for_races(launcher, tmp_path):
    program = compiled(tmp_path, "--no-compress", *(f"-gencode=arch={each}" for each in TARGETS))
    right = launcher("--machine", "bridged-pairs", "--", program)
    assert (right.status, right.stdout, right.stderr) == (0, "0 1 2 3 4 5 10 11 12 13 14 15 ", "")
    problems = launcher("--machine", "bridged-pairs", "--", program, "hurry").problems
    assert {(each.split(":")[0].split()[0], "number" in each) for each in problems} == {("race", True)}


@pytest.mark.parametrize(
    "flags",
    [
        ["-arch=compute_80", "-Xfatbin=-compress-all"],
        pytest.param(["-gencode=arch=compute_80,code=sm_80", "--no-compress"], marks=pytest.mark.full),
        pytest.param(["-arch=compute_90", "--no-compress"], marks=pytest.mark.full),
    ],
    ids=["compressed", "machine code", "too new"],
)
def test_a_kernel_without_usable_ptx_is_refused_by_name(launcher, tmp_path, flags):
    outcome = launcher("--machine", "bridged-pairs", "--", compiled(tmp_path, *flags))
    assert (outcome.status, outcome.stdout) == (1, "cudaErrorNoKernelImageForDevice\n")
    (problem,) = outcome.problems
    assert "without uncompressed PTX for them: void number<int>" in problem
