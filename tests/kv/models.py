"""One small model, with a table of the store and with torch's own embedding."""

import torch
from torch import nn

from topocomm.kv.nn import Embedding

ROWS, DIM = 30, 4
WEIGHTS = torch.randn(ROWS, DIM, generator=torch.Generator().manual_seed(1))


def pair(store):
    tables = Embedding.from_pretrained(store, "t", WEIGHTS, False), nn.Embedding.from_pretrained(WEIGHTS.clone(), False)
    return [nn.Sequential(each, (torch.manual_seed(0), nn.Linear(DIM, 1))[1]) for each in tables]


def batches(*shape, seed=0):
    return torch.randint(ROWS - 1, (5, *shape), generator=torch.Generator().manual_seed(seed))


def loss(model, ids):
    output = model(ids)
    return (output - torch.linspace(0, 1, output.numel()).view(output.shape)).square().mean()


def plain_steps(model, optimizer, count=7):
    for ids in batches(count):
        optimizer.zero_grad()
        loss(model, ids).backward()
        optimizer.step()


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-5, rtol=1e-4, check_dtype=False)
