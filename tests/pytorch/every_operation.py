"""For tools/gpu_check: every operation of torch.distributed, on CUDA tensors too if this torch has them."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.support.torch_calls import Calls


def main():
    devices = [torch.device("cpu")]
    # NCCL needs a GPU for each rank.
    if torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"]):
        devices.append(torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        torch.cuda.set_device(devices[-1])
    dist.init_process_group("cpu:gloo,cuda:nccl" if len(devices) > 1 else "gloo", timeout=timedelta(seconds=40))
    if type(dist.group.WORLD._get_backend(devices[0])).__module__ != "topocomm_backend":
        raise SystemExit("topocomm has not taken over the process group.")
    for device in devices:
        Calls(device).run()
        print(f"Rank {dist.get_rank()}: every operation is right on {device}, with torch {torch.__version__}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
