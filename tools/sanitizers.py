"""Runs the core's tests on the host under a sanitizer, in a copy of the project: python -m tools.sanitizers thread"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from sysconfig import get_path

_ROOT = Path(__file__).parents[1]
_TESTS = (
    "tests/runtime/test_host_loops.py",
    "tests/communicator/test_host_results.py",
    "tests/processes/test_host_results.py",
    "tests/processes/test_pulls.py",
    "tests/processes/test_work.py",
)
# The mailboxes are reached only through torch, whose own threads ThreadSanitizer cannot follow.
_THROUGH_TORCH = ("tests/pytorch/test_mixtures.py", "tests/pytorch/test_sends.py")
# A sanitizer keeps freed memory, and the virtual GPUs switch stacks behind its back.
_CHOSEN = "not memory and not gpu and not cuda"


def _runtime(name: str) -> str:
    return subprocess.run(
        ["gcc", f"-print-file-name={name}"], check=True, capture_output=True, text=True
    ).stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sanitizer", choices=("thread", "address"))
    kind = parser.parse_args().sanitizer
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(_ROOT, copy := Path(folder, "project"), ignore=shutil.ignore_patterns(".*", "__pycache__"))
        core, reports = copy / "topocomm/core", Path(folder, "report")
        flags = (f"-fsanitize={kind}", "-std=gnu11", "-O1", "-g", "-ffp-contract=off", "-shared", "-fPIC")
        sources = (*core.glob("src/*.c"), *core.glob("binding/*.c"))
        output = ("-I", get_path("include"), "-o", core / f"_native{EXTENSION_SUFFIXES[0]}")
        subprocess.run(["gcc", *flags, *sources, *output], check=True)
        variables = {
            "LD_PRELOAD": f"{_runtime(f'lib{kind[0]}san.so')}:{_runtime('libstdc++.so')}",
            "ASAN_OPTIONS": f"log_path={reports}:detect_leaks=0",
            "TSAN_OPTIONS": f"log_path={reports}:die_after_fork=0:ignore_noninstrumented_modules=1",
            "PYTHONPATH": str(copy),
        }
        tests = _TESTS + _THROUGH_TORCH * (kind == "address")
        # ThreadSanitizer cannot live with the random addresses of newer kernels.
        command = ["setarch", "-R", "env", *(f"{name}={value}" for name, value in variables.items()), sys.executable]
        pytest = ["-m", "pytest", "-q", "-n", "2", "-m", "not full and not any_gpu", "-k", _CHOSEN, *tests]
        status = subprocess.run([*command, *pytest], cwd=copy).returncode
        found = [each.read_text() for each in Path(folder).glob("report.*")]
        print(*found, f"{len(found)} processes had reports from the {kind} sanitizer.", sep="\n")
    sys.exit(status or bool(found))


if __name__ == "__main__":
    main()
