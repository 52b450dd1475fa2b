import json
import re
import sys
import threading

import pytest
import torch.distributed as dist

from tests.support.commands import run, succeeded
from tests.support.launchers import MPIRUN
from topocomm.bootstrap.torch_store import name_job

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
ALONE = """
import json, sys
{imports}
loaded = sorted(name for name in sys.modules if name.startswith(("topocomm", "cupy", "networkx", "highspy")))
import torch.distributed as dist
dist.init_process_group({backend!r}, store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
server = "gloo" if dist.group.WORLD._get_backend(torch.device("cpu"))._get_sequence_number_for_group() else "topocomm"
print(json.dumps([loaded, server, dist.get_backend(), dist.get_backend(dist.new_group())]))
# Or gloo's own thread may abort the process as Python ends.
dist.destroy_process_group()
"""


def alone(backend, imports="import torch", **variables):
    process = run("-c", ALONE.format(imports=imports, backend=backend), env={"GLOO_SOCKET_IFNAME": "lo", **variables})
    # In some versions of torch, gloo prints lines of its own before.
    return *json.loads(succeeded(process).splitlines()[-1]), process.stderr


def test_switched_off_nothing_is_imported_and_nothing_changes():
    assert alone("gloo", TOPOCOMM="0") == ([], "gloo", "gloo", "gloo", "")


def test_switched_on_the_import_of_torch_stays_light_and_scripts_see_their_own_back_end():
    loaded, *found, _ = alone("cpu:gloo", TOPOCOMM="1")
    assert found == ["topocomm", "cpu:gloo", "cpu:gloo"]
    assert all(name.startswith("topocomm") and "communicator" not in name for name in loaded)


@pytest.mark.parametrize(
    "imports", ["import topocomm, torch", pytest.param("import torch, topocomm", marks=pytest.mark.full)]
)
def test_importing_topocomm_gives_the_back_end_its_name(imports):
    assert alone("topocomm", imports)[1:4] == ("topocomm", "topocomm", "topocomm")


@pytest.mark.parametrize("module", ["topocomm.config", "topocomm.core._native"])
def test_a_broken_installation_breaks_neither_the_import_nor_the_job(module):
    _, kind, _, _, warning = alone("gloo", f"sys.modules[{module!r}] = None; import torch", TOPOCOMM="1")
    assert kind == "gloo"
    assert module in warning


def test_on_a_torch_that_it_cannot_serve_it_warns_once_and_stays_out():
    _, server, _, _, warning = alone(
        "gloo", "import torch; torch.__version__ = type(torch.__version__)('2.7.1')", TOPOCOMM="1"
    )
    assert (server, warning.count("topocomm:"), "needs torch 2.8" in warning) == ("gloo", 1, True)


@pytest.mark.parametrize("autoloads", [pytest.param("1", marks=pytest.mark.full), "0"])
def test_the_variable_may_be_set_after_the_import_of_torch(autoloads):
    imports = "import os, torch; os.environ['TOPOCOMM'] = '1'"
    assert alone("gloo", imports, TORCH_DEVICE_BACKEND_AUTOLOAD=autoloads)[1] == "topocomm"


def roll(store, ranks, size, seconds):
    found = {}
    threads = [
        threading.Thread(target=lambda r=r: found.update({r: name_job(store, r, size, r, seconds)})) for r in ranks
    ]
    for each in threads:
        each.start()
        each.join(0.05)
    for each in threads:
        each.join()
    return [found[rank] for rank in sorted(found)]


def test_naming_a_job_is_not_fooled_by_an_earlier_one_and_all_agree_on_absence():
    store = dist.HashStore()
    first, second = roll(store, [0, 1, 2], 3, 10), roll(store, [2, 1, 0], 3, 10)
    assert first == [(first[0].job, [0, 1, 2], None)] * 3
    assert second == [(second[0].job, [0, 1, 2], None)] * 3 != first
    assert [each.absent for each in roll(store, [1, 2], 3, 0.2)] == ["rank 0"] * 2
    assert all(each.absent for each in roll(store, [0, 1], 3, 0.2))
    assert not any(each.absent for each in roll(store, [2, 1, 0], 3, 10))


RESTARTED = """
import atexit, os, torch, torch.distributed as dist
atexit.register(lambda: (dist.barrier(), os.write(1, b"left ")))
dist.init_process_group("gloo")
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(500, 500))
for step in range(6):
    model(torch.ones(500)).sum().backward()
    if (attempt, step, dist.get_rank()) == (0, 3, 1):
        os.kill(os.getpid(), 9)
gloo_calls = dist.group.WORLD._get_backend(torch.device("cpu"))._get_sequence_number_for_group()
os.write(1, f"{attempt}:{gloo_calls}:{model.module.bias.grad[0]} ".encode())
"""


@pytest.mark.full
def test_a_killed_rank_restarts_cleanly(tmp_path):
    (tmp_path / "train.py").write_text(RESTARTED)
    process = run(
        *TORCHRUN[1:], "--nproc-per-node", "2", "--max-restarts", "1", tmp_path / "train.py", env={"TOPOCOMM": "1"}
    )
    assert sorted(re.findall(r"\d:\d+:[\d.]+|left", succeeded(process))) == ["1:0:6.0"] * 2 + ["left"] * 2


LEAVING_EARLY = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
time.sleep(1.5 * dist.get_rank())
parts = [torch.zeros(1), torch.zeros(1)]
work = dist.all_gather(parts, torch.tensor([1.0 + dist.get_rank()]), async_op=True)
if dist.get_rank():
    print(work.wait() and torch.cat(parts).tolist())
"""


@pytest.mark.full
def test_a_rank_finishes_its_calls_before_it_exits():
    launch = (sys.executable, "-m", "topocomm", "launch", "-n", "2", "--")
    process = run("-c", LEAVING_EARLY, prefix=launch, env={"TOPOCOMM": "1"})
    assert succeeded(process).splitlines()[-1] == "[1.0, 2.0]"


@pytest.mark.full
def test_the_ddp_example():
    launch = (sys.executable, "-m", "topocomm", "launch", "-n", "2", "--")
    process = run("examples/ddp.py", "--steps", "40", prefix=launch, env={"TOPOCOMM": "1", "CUDA_VISIBLE_DEVICES": ""})
    first, *_, last = (float(line.split()[-1]) for line in succeeded(process).splitlines())
    assert last < first / 5
    assert "It runs the collectives" in process.stderr


@pytest.mark.parametrize("flags", [("--cpu",), pytest.param((), marks=pytest.mark.full)])
def test_the_solver_example(flags):
    process = run("examples/solver.py", "--size", "64", *flags, machine="bridged-pairs")
    assert float(succeeded(process).split()[-1]) < 1e-8


def test_the_mpi_example():
    assert succeeded(run("examples/mpi_job.py", prefix=[*MPIRUN, "-n", "3"])).count("agrees with MPI") == 1
