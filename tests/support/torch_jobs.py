"""Jobs of PyTorch's, with topocomm switched on."""

import torch
import torch.distributed as dist

from tests.support.ranks import free_port, on_ranks, rank
from tests.support.torch_calls import Calls

CPU = torch.device("cpu")


def job(function, ranks, *arguments, env=None, **keywords):
    store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "TOPOCOMM": "1", "OMP_NUM_THREADS": "1"}
    return on_ranks(function, ranks, *arguments, env={**store, "GLOO_SOCKET_IFNAME": "lo", **(env or {})}, **keywords)


def gloo_calls(group=None):
    return (group or dist.group.WORLD)._get_backend(CPU)._get_sequence_number_for_group()


def join(backend="nccl", bind=False):
    torch.cuda.set_device(device := torch.device("cuda", rank()))
    dist.init_process_group(backend, device_id=device if bind else None)
    return Calls(device)
