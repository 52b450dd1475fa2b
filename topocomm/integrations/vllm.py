"""The vLLM plug-in. It gives tensor-parallel collectives to the PyTorch back end's communicator for their group.

On GPUs it takes only the calls that vLLM would give to NCCL, so vLLM's own kernels keep all that they accept.
It changes instances and makes no subclass, because vLLM asserts the exact class of a communicator.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from vllm import envs
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from topocomm.api import base
from topocomm.errors import TopocommError
from topocomm.integrations.pytorch.dispatch import BACKENDS
from topocomm.integrations.pytorch.errors import for_torch
from topocomm.integrations.pytorch.gpu import GpuGroup
from topocomm.integrations.pytorch.operations import Operation, Operations, sum_of
from topocomm.text import printable


@functools.cache
def install() -> None:
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        return
    communicator_class = resolve_obj_by_qualname(current_platform.get_device_communicator_cls())
    original = communicator_class.__init__

    @functools.wraps(original)
    def start(communicator: Any, *arguments: Any, **keywords: Any) -> None:
        original(communicator, *arguments, **keywords)
        try:
            _take_over(communicator)
        except Exception as error:
            print(f"topocomm: warning: vLLM keeps its own collectives: {printable(repr(error))}", file=sys.stderr)

    communicator_class.__init__ = start


def _take_over(communicator: Any) -> None:
    """The back end is missing, or gives a reason in place of a group, on all the ranks alike. It has said why."""
    backend = BACKENDS.get(communicator.device_group)
    is_tensor_parallel = communicator.unique_name.split(":")[0] == "tp" and communicator.world_size > 1
    if backend is None or not is_tensor_parallel or envs.VLLM_BATCH_INVARIANT:
        return
    if current_platform.is_cpu():
        if not isinstance(backend.group_on(torch.device("cpu")), str):
            communicator.dist_module, communicator.supports_tensor_dict = dist, False
    elif not envs.VLLM_USE_NCCL_SYMM_MEM and isinstance(group := backend.group_on(communicator.device), GpuGroup):
        _InPlaceOfNccl(communicator.pynccl_comm, group, functools.partial(backend.timeouts.seconds, "cuda"))


class _InPlaceOfNccl:
    """Replaces methods of vLLM's `PyNcclCommunicator`. `seconds` gives the group's time-out."""

    def __init__(self, nccl: Any, group: GpuGroup, seconds: Callable[[], float]) -> None:
        self._group, self._seconds, self._operations = group, seconds, Operations(nccl.rank, nccl.world_size)
        # How many of NCCL's groups of calls are open. Those calls must start together, so they stay with NCCL.
        self._depth = 0
        names = ("all_reduce", "all_gather", "reduce_scatter", "group_start", "group_end")
        self._originals = {name: getattr(nccl, name) for name in names}
        for name in names:
            setattr(nccl, name, getattr(self, name))

    def all_reduce(
        self, in_tensor: Any, out_tensor: Any = None, op: Any = dist.ReduceOp.SUM, stream: Any = None
    ) -> Any:
        out = torch.empty_like(in_tensor) if out_tensor is None else out_tensor
        how, inputs = sum_of(in_tensor.dtype) if op == dist.ReduceOp.SUM else None, [in_tensor]
        if how and self._run(Operation(base.ALL_REDUCE, how, inputs, inputs if out is in_tensor else [out]), stream):
            return out
        return self._originals["all_reduce"](in_tensor, out, op, stream)

    def all_gather(self, output_tensor: Any, input_tensor: Any, stream: Any = None) -> None:
        if not self._run(self._operations.all_gather([output_tensor], input_tensor, False), stream):
            self._originals["all_gather"](output_tensor, input_tensor, stream)

    def reduce_scatter(
        self, output_tensor: Any, input_tensor: Any, op: Any = dist.ReduceOp.SUM, stream: Any = None
    ) -> None:
        how = sum_of(input_tensor.dtype) if op == dist.ReduceOp.SUM else None
        if not (how and self._run(self._operations.reduce_scatter(output_tensor, [input_tensor], how, False), stream)):
            self._originals["reduce_scatter"](output_tensor, input_tensor, op, stream)

    def group_start(self) -> None:
        self._originals["group_start"]()
        self._depth += 1

    def group_end(self) -> None:
        self._depth -= 1
        self._originals["group_end"]()

    def _run(self, operation: Operation, stream: Any) -> bool:
        """False if the call is left to vLLM, which gives other streams communicators of their own."""
        try:
            if self._depth or stream is not None:
                return False
            self._group.run([operation], (), self._seconds(), is_async=False)
        except TopocommError as error:
            raise for_torch(error) from error
        return True
