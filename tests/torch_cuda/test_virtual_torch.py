"""PyTorch's CUDA build on virtual GPUs.

Starting a job takes seconds, so each job runs this file as a program and plays every scenario in all its ranks.
Each test then reads the outcome of one scenario.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from tools import vgpu

if __name__ == "__main__":
    importlib.import_module(sys.argv[1])

import cupy
import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]
RANKS = 3
DEADLINE = 240
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def filled(value, count=4):
    """Filling on the GPU would take a kernel."""
    return torch.full((count,), float(value)).cuda()


def assert_race():
    torch.cuda.synchronize()
    problems = vgpu.take_problems()
    assert problems
    assert all("race" in problem for problem in problems), problems


@scenario
def devices(rank):
    assert torch.cuda.is_available()
    assert torch.cuda.device_count() == 8
    torch.cuda.set_device(rank)
    assert torch.cuda.current_device() == cupy.cuda.runtime.getDevice() == rank
    assert "V100" in torch.cuda.get_device_name()


@scenario
def caching_allocator(rank):
    before = vgpu.allocated_bytes(rank)
    address = torch.empty(4 << 20, device="cuda").data_ptr()
    assert vgpu.allocated_bytes(rank) == before + (16 << 20)
    assert torch.empty(4 << 20, device="cuda").data_ptr() == address
    torch.cuda.empty_cache()
    assert vgpu.allocated_bytes(rank) == before
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 40, device="cuda")


@scenario
def copies(rank):
    values = torch.arange(1000)
    tensor = values.pin_memory().to("cuda", non_blocking=True).clone()
    for other in (rank + 4, (rank + 1) % 4 + 4):  # A peer, and a GPU that is none.
        assert torch.equal(tensor.to(f"cuda:{other}").cpu(), values)
    pinned = torch.empty_like(values, pin_memory=True).copy_(tensor, non_blocking=True)
    torch.cuda.current_stream().synchronize()
    assert pinned.is_pinned()
    assert torch.equal(pinned, values)
    assert tensor[7].item() == 7


def copy_through_two_streams(*, waits):
    source, middle, target = filled(1), filled(2), filled(3)
    first, second = torch.cuda.Stream(), torch.cuda.Stream(priority=-1)
    with torch.cuda.stream(first):
        middle.copy_(source)
    if waits:
        second.wait_stream(first)
    with torch.cuda.stream(second):
        target.copy_(middle)
    torch.cuda.synchronize()
    return target.tolist()


@scenario
def stream_wait(rank):
    assert copy_through_two_streams(waits=True) == [1] * 4


@scenario
def missing_stream_wait_is_a_race(rank):
    copy_through_two_streams(waits=False)
    assert_race()


def free_while_in_use(*, records):
    source, target, other, side = filled(1), filled(2), filled(3), torch.cuda.Stream()
    with torch.cuda.stream(side):
        target.copy_(source)
    if records:
        source.record_stream(side)
    del source
    other.clone()  # Gets the freed block, unless the allocator knows that it is in use.
    torch.cuda.synchronize()
    return target.tolist()


@scenario
def record_stream(rank):
    assert free_while_in_use(records=True) == [1] * 4


@scenario
def missing_record_stream_is_a_race(rank):
    torch.cuda.empty_cache()
    free_while_in_use(records=False)
    assert_race()


@scenario
def events(rank):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    filled(1).clone()
    end.record()
    end.synchronize()
    assert end.query()
    assert start.elapsed_time(end) > 0


@scenario
def future(rank):
    source, target = filled(1), filled(2)
    promise = torch.futures.Future(devices=[torch.device("cuda", rank)])
    with torch.cuda.stream(torch.cuda.Stream()):
        promise.set_result(target.copy_(source))
    assert promise.then(lambda done: done.value().clone()).wait().tolist() == [1] * 4


@scenario
def dlpack(rank):
    tensor = filled(2)
    array = cupy.from_dlpack(tensor)
    array *= 3
    assert tensor.tolist() == [6] * 4
    assert torch.from_dlpack(array + 1).tolist() == [7] * 4


@scenario
def precompiled_kernel_is_refused(rank):
    with pytest.raises(RuntimeError, match="cudaErrorNoKernelImageForDevice"):
        torch.ones(4, device="cuda")
    (problem,) = vgpu.take_problems()
    assert "precompiled kernel cannot run" in problem
    assert "FillFunctor" in problem


@scenario
def init_process_group(rank):
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank) if sys.argv[2] == "bound" else None)


@scenario
def all_reduce(rank):
    tensor = filled(rank + 1)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [6] * 4
    dist.all_reduce(tensor, async_op=True).wait()
    assert tensor.tolist() == [18] * 4
    assert vgpu.calls()["ncclAllReduce"] == 2


@scenario
def broadcast(rank):
    tensor = filled(rank)
    dist.broadcast(tensor, 1)
    assert tensor.tolist() == [1] * 4


@scenario
def all_gather_into_tensor(rank):
    gathered = torch.empty(RANKS, device="cuda")
    dist.all_gather_into_tensor(gathered, filled(rank, 1))
    assert gathered.tolist() == list(range(RANKS))


@scenario
def all_to_all_single(rank):
    received = torch.empty(RANKS, dtype=torch.int64, device="cuda")
    dist.all_to_all_single(received, (10 * rank + torch.arange(RANKS)).cuda())
    assert received.tolist() == [10 * other + rank for other in range(RANKS)]


@scenario
def send_and_receive(rank):
    tensor = filled(rank + 5)
    if rank > 0:
        dist.recv(tensor, rank - 1)
    if rank < RANKS - 1:
        dist.send(tensor, rank + 1)
    assert tensor.tolist() == [5] * 4


@scenario
def new_group(rank):
    group = dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(tensor := filled(rank + 1), group=group)
        assert tensor.tolist() == [4] * 4
    assert vgpu.calls()["ncclCommSplit"] == (sys.argv[2] == "bound")


class OneParameter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(filled(0))

    def forward(self, _):
        return self.weight.clone()


def average(_, bucket):
    """DDP's own reduction divides with a kernel."""
    work = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


@scenario
def ddp(rank):
    model = torch.nn.parallel.DistributedDataParallel(OneParameter(), device_ids=[rank], init_sync=False)
    model.register_comm_hook(None, average)
    for step in range(3):
        model.zero_grad()  # Drops the gradient; adding to one would take a kernel.
        model(filled(0)).backward(filled(rank + step))
        assert model.module.weight.grad.tolist() == pytest.approx([1 + step] * 4)


@scenario
def destroy_process_group(rank):
    dist.destroy_process_group()
    assert vgpu.calls()["ncclCommDestroy"] > 0


def play(folder):
    rank, failures = int(os.environ["RANK"]), {}
    for name, function in SCENARIOS.items():
        try:
            function(rank)
            failures[name] = vgpu.take_problems()
        except (Exception, pytest.fail.Exception):
            failures[name] = [traceback.format_exc(), *vgpu.take_problems()]
        (folder / f"{rank}.json").write_text(json.dumps(failures))


@pytest.fixture(scope="module", params=["torch unbound", "cupy bound"])
def job(request, tmp_path_factory):
    """The parameter says which package is imported first, and whether the group is given a `device_id`."""
    folder = tmp_path_factory.mktemp("job")
    launcher = [sys.executable, "-m", "tools.vgpu", "--machine", "dgx1-v100", "--"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, *torchrun, f"--nproc-per-node={RANKS}", __file__, *request.param.split(), folder]
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment | {"PYTHONPATH": str(ROOT)}, **options) as process:
        try:
            output, _ = process.communicate(timeout=DEADLINE)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # Only torchrun can end the ranks: each has its own session.
            output, _ = process.communicate()
    return process.returncode, output, [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(job, name):
    _, output, ranks = job
    assert len(ranks) == RANKS, output
    for failures in ranks:
        assert name in failures, output
        assert not failures[name], "\n".join(failures[name])


def test_job_ends_with_no_report(job):
    status, output, _ = job
    assert status == 0, output


if __name__ == "__main__":
    play(Path(sys.argv[3]))
