"""The ways to switch the library on, and what a program is told if it is not reached."""

import ctypes
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import topocomm
from tests.support.commands import command, run, succeeded
from tests.support.gpus import to_gpus
from tests.support.nccl import Comm, library
from tests.support.nccl_jobs import OURS, check_sum, job, reached_nccl
from tools.vgpu import headers
from topocomm.integrations.nccl.library import PATH

REAL_NCCL = str(headers.find("libnccl.so.2", "lib"))
RUN = (sys.executable, "-m", "topocomm", "run", "--")


def compiled(folder, *flags):
    source, libraries = Path(__file__).with_name("client.c"), (headers.find("libcudart.so.13", "lib"), REAL_NCCL)
    includes = (headers.include_flag(), *headers.nccl_flags())
    subprocess.run(["gcc", *flags, *includes, source, *libraries, "-o", folder / "client"], check=True, timeout=120)
    return str(folder / "client")


def on_virtual_gpus(folder, *program, flags=(), env=OURS):
    """What it has said, and how many all-reduces NCCL has made in all its processes."""
    launcher = ("-m", "tools.vgpu", "--machine", "dgx1-v100", *flags, "--report", folder / "report.json", "--")
    process = run(*launcher, *program, env=env)
    assert succeeded(process) == "right\n"
    return process.stderr, json.loads((folder / "report.json").read_text())["calls"].get("ncclAllReduce", 0)


@pytest.mark.parametrize("flags", ["-Wl,-z,lazy", "-fno-plt -Wl,-z,now,-z,relro", "-fno-pic -no-pie"])
def test_a_c_program_is_reached_however_it_is_linked(tmp_path, flags):
    said, reached = on_virtual_gpus(tmp_path, *RUN, compiled(tmp_path, *flags.split()))
    assert reached == 0
    assert "rank 0: all_reduce: 20 calls, 320 KiB, by direct" in said
    assert "warning" not in said


_PLUGIN = """
#include <stdlib.h>
int ncclGroupEnd(void);
__attribute__((constructor)) static void register_it(void) { *(void **)atol(getenv("REGISTRY")) = ncclGroupEnd; }
"""


def registering(plugin):
    own, registered = ctypes.cast(library().ncclGroupEnd, ctypes.c_void_p), ctypes.c_void_p()
    os.environ["REGISTRY"] = str(ctypes.addressof(registered))
    ctypes.CDLL(plugin)
    return registered.value == own.value


def test_a_plugin_is_reached_before_its_constructors_run(tmp_path):
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-xnone", REAL_NCCL, "-o", tmp_path / "plugin.so"]
    subprocess.run(build, input=_PLUGIN, text=True, check=True, timeout=120)
    assert job(registering, 1, str(tmp_path / "plugin.so")) == [True]


def test_the_exports_of_env_do_the_same_and_can_be_switched_off(tmp_path):
    exports, client = f'eval "$({shlex.quote(sys.executable)} -m topocomm env)"', compiled(tmp_path)
    assert on_virtual_gpus(tmp_path, "sh", "-c", f"{exports}; {exports}; {client}")[1] == 0
    assert on_virtual_gpus(tmp_path, "sh", "-c", f"{exports}; TOPOCOMM=0 {client}") == ("", 40)


@pytest.mark.usefixtures("empty_cache")
def test_with_default_settings_a_first_job_measures_and_takes_the_calls_of_a_slow_nccl(tmp_path, monkeypatch):
    monkeypatch.delenv("TOPOCOMM_TUNE_BUDGET")
    client, flags = compiled(tmp_path), ("--timed", "--fault", "latency:nccl:500")
    # A busy machine may fit nothing into one job's budget.
    for _ in range(3):
        said, _ = on_virtual_gpus(tmp_path, *RUN, client, flags=flags, env={})
        if "rank 0: saved no time" not in said:
            break
    assert "rank 0: all_reduce: 20 calls, 320 KiB, by direct" in said
    assert "for 20 calls, as estimated from the stored measurements" in said


def through_cupy():
    import cupy
    from cupy.cuda import nccl

    comms, arrays = nccl.NcclCommunicator.initAll([0, 1]), []
    for device in range(2):
        with cupy.cuda.Device(device):
            arrays.append(cupy.asarray(np.float32([1, 2, 3]) * 10**device))
    nccl.groupStart()
    for comm, array in zip(comms, arrays, strict=True):
        comm.allReduce(array.data.ptr, array.data.ptr, 3, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
    nccl.groupEnd()
    assert [each.get().tolist() for each in arrays] == [[11, 22, 33]] * 2
    return reached_nccl()


def test_the_variable_alone_reaches_cupys_binding():
    assert job(through_cupy, 1) == [0]


def enabling_late():
    library()
    topocomm.enable()
    check_sum(Comm.for_all([0, 1]))
    before = reached_nccl()
    with topocomm.Communicator([0, 1], algorithm="nccl") as comm:
        comm.all_reduce(to_gpus(np.ones((2, 5), np.float32), [0, 1]))
    return before, reached_nccl()


def test_enable_says_if_it_may_be_too_late_and_the_python_interface_still_gets_the_real_nccl():
    outcome = job(enabling_late, 1, env=OURS | {"TOPOCOMM": ""})
    assert outcome == [[0, 2]]
    assert "too late for the communicators that exist" in outcome.stderr


_PROBE = f"""
import ctypes, sys
nccl = ctypes.CDLL({REAL_NCCL!r})
maps = [line.split() for line in open("/proc/self/maps")]
def owner(name):
    at = ctypes.cast(nccl[name], ctypes.c_void_p).value
    return next(each[-1] for each in maps if int(each[0].split("-")[0], 16) <= at < int(each[0].split("-")[1], 16))
print(owner("ncclAllReduce"), owner("ncclGetUniqueId"), nccl.ncclGroupStart(), nccl.ncclGroupEnd(), nccl.ncclGroupEnd())
print("topocomm" in sys.modules)
"""


@pytest.mark.parametrize(
    ("before", "env", "is_on"),
    [("", {}, False), ("", {"TOPOCOMM": "1"}, True), ("import topocomm; topocomm.enable()", {}, True)],
)
def test_the_real_nccl_stays_beneath_and_without_the_variable_nothing_is_loaded(before, env, is_on):
    process = run("-c", before + _PROBE, env=env)
    assert succeeded(process).split() == [PATH if is_on else REAL_NCCL, REAL_NCCL, "0", "0", "5", str(is_on)]
    assert process.stderr == ""


def test_run_says_if_nothing_was_reached_and_keeps_the_programs_status():
    assert "made no NCCL communicator" in command("run", "--", "true", env={}).stderr
    assert command("run", "sh", "-c", "exit 7", env={}).returncode == 7
    assert "Cannot start 'missing'" in command("run", "missing", env={}).stderr
    assert "TOPOCOMM_WIRE" in command("run", "true", env={"TOPOCOMM_WIRE": "int4"}).stderr


def test_run_passes_signals_on():
    with subprocess.Popen([*RUN, "sh", "-c", "echo; exec sleep 100"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
