"""Scripts that know nothing of topocomm end with the weights that gloo gives."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from tests.support.ranks import rank
from tests.support.torch_jobs import gloo_calls, job


class Net(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.embedding, self.unused = nn.Embedding(50, 16, sparse=sparse), nn.Linear(16, 16)
        self.layers = nn.Sequential(nn.Linear(16, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 1))

    def forward(self, ids, detour=True):
        hidden = self.embedding(ids)
        return self.layers(self.unused(hidden) if detour else hidden)


def fresh(seed=None, **options):
    """By default each rank starts from other weights, so the first broadcast counts too."""
    torch.manual_seed(rank() if seed is None else seed)
    return Net(**options)


def train(model, optimizer=None, skips=False):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    data = torch.Generator().manual_seed(rank())
    for step in range(4):
        ids = torch.randint(50, (8,), generator=data)
        optimizer.zero_grad()
        (model(ids, not skips or (step + rank()) % 3 == 0).squeeze() - ids / 50).square().mean().backward()
        optimizer.step()
    return model


def weights(model):
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters())
    return torch.cat([each.detach().flatten()[::7] for each in whole]).tolist()


def ddp(hook=None, state=None, **options):
    model = DistributedDataParallel(fresh(sparse=options.pop("sparse", False)), **{"bucket_cap_mb": 0.01, **options})
    if hook:
        model.register_comm_hook(state, hook)
    return model


def sharded(seed=0):
    model = fresh(seed)
    for each in (model.layers, model):
        fully_shard(each)
    return model


def every_way(folder):
    dist.init_process_group("gloo")
    power = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    models = {
        "unused": train(ddp(find_unused_parameters=True), skips=True),
        "sparse": train(ddp(sparse=True)),
        "half": train(ddp(default_hooks.fp16_compress_hook, gradient_as_bucket_view=True)),
        # In one bucket, as gloo would make the calls of several in any order.
        "power": train(ddp(powerSGD_hook.powerSGD_hook, power, bucket_cap_mb=100)),
        "zero": train(
            model := ddp(), ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.05, momentum=0.9)
        ),
    }
    if os.environ["TOPOCOMM"] == "0":
        # FSDP must give DDP's weights. With the gloo of torch 2.8 it does not, as that sums where it should average.
        models["fsdp"] = models["loaded"] = train(ddp())
    else:
        models |= {"fsdp": train(sharded()), "loaded": sharded(seed=9)}
        checkpoint.async_save(models["fsdp"].state_dict(), checkpoint_id=folder).result()
        checkpoint.load(state := models["loaded"].state_dict(), checkpoint_id=folder)
        models["loaded"].load_state_dict(state)
    return {name: weights(each) for name, each in models.items()}, gloo_calls()


def assert_as_with_gloo(function, ranks, tmp_path):
    ours, theirs = (job(function, ranks, str(tmp_path / on), env={"TOPOCOMM": on}) for on in "10")
    assert (ours[0][1], theirs[0][1] > 0) == (0, True)
    assert all(each == ours[0] for each in ours)
    for name, expected in theirs[0][0].items():
        assert ours[0][0][name] == pytest.approx(expected, abs=2e-4 if name == "half" else 2e-6), name
    return ours[0][0]


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.full), 3])
def test_ddp_fsdp_zero_and_checkpoints(ranks, tmp_path):
    found = assert_as_with_gloo(every_way, ranks, tmp_path)
    assert found["loaded"] == found["fsdp"]
    torch.manual_seed(0)
    assert found["fsdp"] != pytest.approx(weights(Net()), abs=1e-3)


def pipelined(_):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    dist.init_process_group("gloo")
    torch.manual_seed(rank())
    layer, size = nn.Sequential(nn.Linear(64, 64), nn.Tanh()), dist.get_world_size()
    schedule = Schedule1F1B(PipelineStage(layer, rank(), size, torch.device("cpu")), 4, nn.functional.mse_loss)
    for _ in range(3):
        data = torch.randn(16, 64)
        schedule.step(data) if rank() == 0 else schedule.step(target=data if rank() == size - 1 else None)
    dist.all_reduce(gradients := layer[0].weight.grad)
    return {"gradients": gradients.flatten()[::7].tolist()}, gloo_calls()


@pytest.mark.full
def test_a_pipeline(tmp_path):
    assert any(assert_as_with_gloo(pipelined, 3, tmp_path)["gradients"])


def accelerated(_):
    from accelerate import Accelerator

    os.environ["ACCELERATE_USE_CPU"] = "1"
    accelerator, model = Accelerator(cpu=True), fresh()
    loader = torch.utils.data.DataLoader(torch.arange(48), batch_size=4)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.05), loader)
    for ids in loader:
        optimizer.zero_grad()
        accelerator.backward(loss := (model(ids).squeeze() - ids / 50).square().mean())
        optimizer.step()
    accelerator.wait_for_everyone()
    return {"weights": weights(model), "losses": accelerator.gather(loss.detach()).tolist()}, gloo_calls()


@pytest.mark.full
def test_hugging_face_accelerate(tmp_path):
    assert len(assert_as_with_gloo(accelerated, 2, tmp_path)["losses"]) == 2
