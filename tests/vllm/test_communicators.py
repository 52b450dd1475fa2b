"""vLLM's own communicators, with nothing but TOPOCOMM=1."""

import os

import pytest
import torch

from tests.support.ranks import rank
from tests.support.torch_calls import Calls, same
from tests.support.torch_jobs import gloo_calls, job
from tools import vgpu

ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
ON_CPU = ON_LOOPBACK | {"VLLM_TARGET_DEVICE": "cpu"}
# Its warm-up and these kernels are precompiled, and virtual GPUs run none such.
ON_GPUS = ON_LOOPBACK | {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}


def tensor_parallel_group(backend):
    from vllm.distributed import parallel_state

    size = int(os.environ["WORLD_SIZE"])
    parallel_state.init_distributed_environment(size, rank(), "env://", rank(), backend)
    return parallel_state.init_model_parallel_group([list(range(size))], rank(), backend, group_name="tp")


def on_cpu():
    group, calls = tensor_parallel_group("gloo"), Calls(torch.device("cpu"))
    for rows in (3, 300):
        every = calls.every(rows, 96, dtype=torch.bfloat16)
        same(group.all_reduce(every[rank()].clone()), every.sum(0))
        same(group.all_gather(every[rank()], -1), torch.cat(list(every), -1))
        same(group.reduce_scatter(every[rank()], 0), every.sum(0).chunk(3)[rank()])
    return gloo_calls(group.device_group)


def test_every_collective_on_cpu_ranks_goes_through_topocomm():
    assert job(on_cpu, 3, env=ON_CPU) == [0] * 3
    assert job(on_cpu, 3, env=ON_CPU | {"TOPOCOMM": "0"})[0] >= 6


def on_gpus(breaks=False):
    if breaks and rank():
        os.environ["TOPOCOMM_ALGORITHM"] = "ring"
    torch.cuda.set_device(device := torch.device("cuda", rank()))
    zeros = torch.zeros
    # For PyNccl's warm-up, as filling on the GPU is a precompiled kernel.
    torch.zeros = lambda *shape, device=None, **keywords: zeros(*shape, **keywords).to(device or "cpu")
    group, calls = tensor_parallel_group("nccl"), Calls(device)
    before, own = vgpu.calls(), calls.blank(6, 512, dtype=torch.bfloat16)

    def layer():
        total = group.all_reduce(own)
        return total, group.all_gather(own, 0), group.reduce_scatter(total, 0)

    def check(step, results, seed):
        own.copy_(calls.values(rank(), 6, 512, dtype=torch.bfloat16, seed=seed))
        results = step() or results
        every = calls.every(6, 512, dtype=torch.bfloat16, seed=seed)
        same(list(results), [every.sum(0), every.flatten(0, 1), 3 * every.sum(0).chunk(3)[rank()]])

    check(layer, None, 0)
    graph = torch.cuda.CUDAGraph()
    with group.graph_capture() as context, torch.cuda.graph(graph, stream=context.stream):
        results = layer()
    for seed in range(1, 4):
        check(graph.replay, results, seed)
    check(layer, None, 4)
    return sum(
        vgpu.calls().get(name, 0) - before.get(name, 0)
        for name in ("ncclAllReduce", "ncclAllGather", "ncclReduceScatter")
    )


@pytest.mark.parametrize("machine", ["bridged-pairs", "pcie-no-p2p"])
def test_three_gpus_eagerly_and_in_a_graph(machine):
    outcome = job(on_gpus, 3, machine=machine, env=ON_GPUS | {"TOPOCOMM_ENGINE": "fused"})
    assert outcome == [0] * 3
    assert "in replays of graphs" in outcome.stderr


def test_where_nccl_is_chosen_the_graph_has_its_calls():
    assert job(on_gpus, 3, machine="bridged-pairs", env=ON_GPUS | {"TOPOCOMM_ALGORITHM": "nccl"}) == [9] * 3


def test_if_it_cannot_start_on_one_rank_vllm_keeps_everything():
    outcome = job(on_gpus, 3, True, machine="bridged-pairs", env=ON_GPUS)
    assert outcome == [9] * 3
    assert [outcome.stderr.count(each) for each in ("NCCL makes the calls", "cpu tensors stay")] == [1, 1]
