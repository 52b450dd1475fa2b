"""The back end on CUDA tensors. The launcher fails a test for any race that its ranks have not taken."""

import pytest
import torch
import torch.distributed as dist

from tests.support.gpus import nccl_calls
from tests.support.ranks import die, on_machines, raised, rank
from tests.support.torch_calls import ALL_GATHER, same
from tests.support.torch_jobs import job, join
from tools import vgpu


def every_operation(backend, bind):
    calls = join(backend, bind)
    calls.run(count=200)
    found = dist.get_backend(), nccl_calls() > 0
    dist.destroy_process_group()
    return found


@pytest.mark.parametrize(
    ("machine", "backend", "bind"),
    [("dgx1-v100", "nccl", False), ("pcie-no-p2p", "topocomm", False), ("bridged-pairs", "nccl", True)],
)
@pytest.mark.usefixtures("one_engine")
def test_every_operation_on_the_fused_engine(machine, backend, bind):
    outcome = job(every_operation, 3, backend, bind, machine=machine)
    assert outcome == [[backend, False]] * 3
    assert "CUDA tensors" in outcome.stderr


@pytest.mark.usefixtures("empty_cache")
def test_every_operation_with_default_settings(monkeypatch):
    monkeypatch.delenv("TOPOCOMM_TUNE_BUDGET")
    assert job(every_operation, 2, "nccl", False, machine="dgx1-v100", flags=["--timed"]) == [["nccl", True]] * 2


@pytest.mark.usefixtures("empty_cache")
def test_a_link_that_corrupts_data_is_planned_around():
    outcome = job(every_operation, 2, "nccl", False, machine="dgx1-v100", flags=["--timed", "--fault", "corrupt:0-1"])
    assert outcome == [["nccl", True]] * 2
    assert "GPU 0 to GPU 1 gives wrong data" in outcome.stderr


def test_across_machines_through_nccl():
    outcome = on_machines(every_operation, "aab", "nccl", False, machine="dgx1-v100", env={"TOPOCOMM": "1"})
    assert outcome == [["nccl", True]] * 3


def on_user_streams(waits):
    calls, (producer, consumer) = join(), (torch.cuda.Stream(), torch.cuda.Stream())
    for how in ("blocking", "wait", "future") * 2:
        source, own, result = calls.own(5000), calls.blank(5000), calls.blank(5000)
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            own.copy_(source)
            work = dist.all_reduce(own, async_op=how != "blocking")
        with torch.cuda.stream(producer if how == "blocking" else consumer):
            if how != "blocking" and waits:
                work.wait() if how == "wait" else work.get_future().wait()
            result.copy_(own)
        torch.cuda.synchronize()
        if waits:
            same(result, calls.every(5000).sum(0))
    return bool(vgpu.take_problems())


@pytest.mark.parametrize("waits", [True, False])
def test_user_streams_race_only_if_they_do_not_wait(waits):
    assert any(job(on_user_streams, 2, waits, machine="dgx1-v100")) != waits


def freed_early():
    calls, works, filler = join(), [], torch.full((2, 5000), -1.0).pin_memory()
    for seed in range(6):
        whole = calls.blank(calls.size, 5000)
        # The input is dropped at once, and tensors that could get its memory are written on the caller's stream.
        work = ALL_GATHER(whole, calls.own(2, 5000, seed=seed)[1], async_op=True)
        dist.all_reduce(calls.own(5000), async_op=True)
        others = [filler.to(calls.device, non_blocking=True) for _ in range(3)]
        works.append((work, whole, others))
    for seed, (work, whole, others) in enumerate(works):
        work.wait()
        same([whole, *others], [calls.every(2, 5000, seed=seed)[:, 1], *[filler] * 3])
    dist.barrier()
    return True


def test_tensors_that_are_freed_early_are_not_reused():
    assert all(job(freed_early, 2, machine="dgx1-v100"))


def in_ddp():
    calls = join()

    class Weight(torch.autograd.Function):
        @staticmethod
        def forward(_, weight):
            return weight.view(-1)

        @staticmethod
        def backward(_, gradient):
            return gradient

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(calls.blank(1000))

        def forward(self):
            return Weight.apply(self.weight)

    def average(_, bucket):
        return (
            dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, async_op=True)
            .get_future()
            .then(lambda done: done.value()[0])
        )

    model = torch.nn.parallel.DistributedDataParallel(Model(), init_sync=False)
    model.register_comm_hook(None, average)
    for seed in range(3):
        model.zero_grad()
        model().backward(calls.own(1000, seed=seed))
        same(model.module.weight.grad, calls.every(1000, seed=seed).mean(0))
    return nccl_calls()


@pytest.mark.usefixtures("one_engine")
def test_ddp():
    assert job(in_ddp, 2, machine="dgx1-v100") == [0, 0]


def without_cupy():
    if rank():
        import sys

        sys.modules["cupy"] = None
    calls = join()
    dist.all_reduce(own := calls.own(100), async_op=True).wait()
    same(own, calls.every(100).sum(0))
    return nccl_calls()


def test_without_cupy_on_one_rank_all_go_on_with_nccl():
    outcome = job(without_cupy, 2, machine="dgx1-v100")
    assert outcome == [1, 1]
    assert outcome.stderr.count("CuPy is not installed") == 1


def summing_once():
    calls = join()
    dist.all_reduce(own := calls.own(100))
    same(own, calls.every(100).sum(0))
    return nccl_calls()


def test_with_blocking_launches_all_go_on_with_nccl():
    outcome = job(summing_once, 2, machine="dgx1-v100", env={"CUDA_LAUNCH_BLOCKING": "1"})
    assert outcome == [1, 1]
    assert outcome.stderr.count("CUDA_LAUNCH_BLOCKING=1 is set") == 1


def losing_a_rank():
    calls = join()
    dist.all_reduce(calls.own(100))
    dist.barrier()
    if rank():
        die()
    work = dist.all_reduce(own := calls.own(100), async_op=True)
    torch.cuda.synchronize()
    return raised(work.wait), bool(own.cpu().isnan().all())


def test_a_dead_rank_is_named():
    error, is_spoiled = job(losing_a_rank, 2, machine="dgx1-v100", env={"TOPOCOMM_ALGORITHM": "direct"})[0]
    assert "rank 1 ended" in error
    assert is_spoiled
