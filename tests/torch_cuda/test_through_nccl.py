"""PyTorch's own NCCL back end, behind the library. A race that the ranks have not taken fails a test."""

import pytest
import torch
import torch.distributed as dist

import topocomm
from tests.support.nccl_jobs import OURS, reached_nccl
from tests.support.ranks import die, raised, rank
from tests.support.torch_calls import ALL_GATHER, REDUCE_SCATTER, same
from tests.support.torch_jobs import job, join
from tools import vgpu
from topocomm.polling import poll

ON_GPUS = {"machine": "dgx1-v100", "env": OURS}
ONE_QUEUE = {
    "machine": "dgx1-v100",
    "env": OURS | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"},
    "flags": ["--fault", "jitter:3"],
}


def every_operation(backend, bind):
    calls = join(backend, bind)
    calls.run(count=200)
    found = dist.get_backend(), reached_nccl()
    dist.destroy_process_group()
    return found


@pytest.mark.parametrize(
    ("machine", "backend", "bind", "variable"),
    [("dgx1-v100", "nccl", False, "1"), ("pcie-no-p2p", "topocomm", False, ""), ("bridged-pairs", "nccl", True, "1")],
)
def test_every_operation(machine, backend, bind, variable):
    """Only the six premultiplied sums, and the four calls that are empty, go to NCCL."""
    outcome = job(every_operation, 3, backend, bind, machine=machine, env=OURS | {"TOPOCOMM": variable})
    assert outcome == [[backend, 10]] * 3
    assert "topocomm: warning" not in outcome.stderr


@pytest.mark.usefixtures("empty_cache")
def test_every_operation_with_default_settings_and_a_link_that_corrupts_data(monkeypatch):
    monkeypatch.delenv("TOPOCOMM_TUNE_BUDGET")
    outcome = job(every_operation, 2, "nccl", False, machine="dgx1-v100", flags=["--timed", "--fault", "corrupt:0-1"])
    assert [backend for backend, _ in outcome] == ["nccl"] * 2
    assert "GPU 0 to GPU 1 gives wrong data" in outcome.stderr


def in_subgroups(bind):
    """With `bind`, torch splits the first communicator. So does 2.16 without it."""
    calls, part = join(bind=bind), dist.new_group([0, 2])
    if rank() != 1:
        dist.all_reduce(own := calls.own(10), group=part)
        same(own, calls.every(10)[::2].sum(0))
    return reached_nccl(), vgpu.calls()["ncclCommSplit"]


@pytest.mark.parametrize(("bind", "blocks"), [(False, True), (True, True), (True, False)])
def test_subgroups(bind, blocks):
    env = OURS | {"TORCH_NCCL_USE_COMM_NONBLOCKING": str(int(not blocks))}
    assert job(in_subgroups, 3, bind, machine="dgx1-v100", env=env) == [[0, bind or torch.__version__ >= "2.16"]] * 3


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
    assert any(job(on_user_streams, 2, waits, **ON_GPUS)) != waits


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
    return reached_nccl()


def test_ddp():
    assert job(in_ddp, 2, **ON_GPUS) == [0, 0]


def started():
    """As with NCCL, a group's first call waits for the others."""
    dist.all_reduce((calls := join()).own(1000))
    torch.cuda.synchronize()
    return calls


def two_groups_and_sends(rounds):
    calls = started()
    other, after, before = dist.new_group(), (rank() + 1) % calls.size, (rank() - 1) % calls.size
    for seed in range(rounds):
        first, second, sent = (calls.own(300, seed=3 * seed + each) for each in range(3))
        got = calls.blank(300)
        works = [dist.all_reduce(first, async_op=True), dist.all_reduce(second, group=other, async_op=True)]
        works += dist.batch_isend_irecv([dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, got, before)])
        for each in works:
            each.wait()
        sums = [calls.every(300, seed=3 * seed + each).sum(0) for each in range(2)]
        same([first, second, got], [*sums, calls.values(before, 300, seed=3 * seed + 2)])
    return True


@pytest.mark.parametrize(("machine", "ranks"), [("dgx1-v100", 3), ("pcie-no-p2p", 2)])
def test_two_groups_and_a_batch_of_sends_never_deadlock(machine, ranks):
    assert job(two_groups_and_sends, ranks, 50, **ONE_QUEUE | {"machine": machine}) == [True] * ranks


def ahead_of_the_other():
    """Rank 1 comes only once rank 0 is back from all its calls."""
    calls, store = started(), dist.distributed_c10d._get_default_store()
    tensors = [calls.own(1000, seed=seed) for seed in range(3)]
    if rank():
        store.wait(["called"])
    works = [dist.all_reduce(each, async_op=True) for each in tensors[:2]]
    works[0].wait()
    dist.all_reduce(tensors[2])
    was_running = not works[1].is_completed()
    store.set("called", "yes")
    torch.cuda.synchronize()
    assert works[1].is_completed()
    same(tensors, [calls.every(1000, seed=seed).sum(0) for seed in range(3)])
    return was_running


def test_no_call_waits_for_another_host_and_a_device_synchronisation_covers_it():
    assert job(ahead_of_the_other, 2, **ONE_QUEUE)[0]


def captured():
    calls, graph = started(), torch.cuda.CUDAGraph()
    own, whole, part = calls.blank(3000), calls.blank(3 * 3000), calls.blank(3000)
    with torch.cuda.graph(graph):
        dist.all_reduce(own)
        ALL_GATHER(whole, own, async_op=True).wait()
        REDUCE_SCATTER(part, whole)
    for seed in range(4):
        own.copy_(calls.values(rank(), 3000, seed=seed))
        graph.replay()
        dist.all_reduce(eager := calls.own(3000, seed=9))
        same([part, eager], [3 * calls.every(3000, seed=seed).sum(0), calls.every(3000, seed=9).sum(0)])
    return True


def test_a_captured_graph_replays_right_between_other_calls():
    assert job(captured, 3, **ONE_QUEUE) == [True] * 3


def losing_a_rank():
    calls = started()
    if rank():
        die()
    dist.all_reduce(own := calls.own(100), async_op=True)
    torch.cuda.synchronize()
    assert poll(lambda: raised(dist.all_reduce, calls.own(100)) != "nothing", 30)
    return raised(dist.all_reduce, own), bool(own.cpu().isnan().all())


def test_a_dead_rank_is_named():
    env = OURS | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
    error, is_spoiled = job(losing_a_rank, 2, machine="dgx1-v100", env=env)[0]
    assert "rank 1 ended" in error
    assert is_spoiled


def switched_on_late():
    topocomm.enable()
    started()
    return reached_nccl()


def test_it_can_be_switched_on_after_torch_is_imported():
    assert job(switched_on_late, 2, machine="dgx1-v100", env=OURS | {"TOPOCOMM": ""}) == [0, 0]
