"""Puts topocomm below torch's dispatcher, so that tracing, transforms and the profiler see what they see without it.

Each `c10d` operator gets a kernel for the key BackendSelect, which is the last before the original back end's. A group
stays torch's own object. The few of its methods that are no operators are wrapped here too.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from topocomm.errors import ArgumentError, TopocommError
from topocomm.group import usage
from topocomm.integrations.pytorch import cpp_objects, futures, profiling
from topocomm.integrations.pytorch.backend import Backend
from topocomm.integrations.pytorch.dynamo import untraced
from topocomm.integrations.pytorch.errors import for_torch
from topocomm.integrations.pytorch.host import CPU
from topocomm.integrations.pytorch.work import COMPLETED, held_works, hold, release_finished

# The process groups that topocomm serves.
BACKENDS: dict[Any, Backend] = {}

_KEY = "BackendSelect"
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_METHODS: dict[str, Callable[..., Any]] = {
    "allreduce_": Backend.all_reduce,
    "allreduce_coalesced_": Backend.all_reduce_coalesced,
    "reduce_": Backend.reduce,
    "broadcast_": Backend.broadcast,
    "allgather_": Backend.all_gather,
    "allgather_coalesced_": Backend.all_gather_coalesced,
    "_allgather_base_": Backend.all_gather_single,
    "allgather_into_tensor_coalesced_": Backend.all_gather_single_coalesced,
    "gather_": Backend.gather,
    "gather_into_tensor_": Backend.gather_single,
    "reduce_scatter_": Backend.reduce_scatter,
    "_reduce_scatter_base_": Backend.reduce_scatter_single,
    "reduce_scatter_tensor_coalesced_": Backend.reduce_scatter_single_coalesced,
    "scatter_": Backend.scatter,
    "alltoall_": Backend.all_to_all,
    "alltoall_base_": Backend.all_to_all_single,
    "barrier": Backend.barrier,
    "monitored_barrier_": Backend.monitored_barrier,
    "send": Backend.send,
    "recv_": Backend.recv,
    "recv_any_source_": Backend.recv_from_anyone,
}


@functools.cache
def _is_on_cpu(bits: int) -> bool:
    """By the bits of a call's dispatch keys."""
    return bool((torch._C.DispatchKeySet.from_raw_repr(bits) & _BELOW).highestPriorityTypeId().name.endswith("CPU"))


@functools.cache
def install() -> Any:
    """Raises if this version of torch cannot be served, and then changes nothing. The result holds the kernels."""
    operators = {name: getattr(torch.ops.c10d, name).default for name in _METHODS if hasattr(torch.ops.c10d, name)}
    kernels = {name: _kernel(operator, _METHODS[name]) for name, operator in operators.items()}
    _check_cpp_objects()
    library = torch.library.Library("c10d", "IMPL")
    for name, kernel in kernels.items():
        library.impl(name, kernel, _KEY, with_keyset=True)
    _wrap("_start_coalescing", Backend.start_coalescing)
    _wrap("_end_coalescing", Backend.end_coalescing)
    _wrap("shutdown", functools.partial(_close, wait=True))
    _wrap("abort", functools.partial(_close, wait=False))
    _wrap("split_group", _split)
    _wrap_all_reduce()
    _wrap_ephemeral_timeouts()
    _wrap_builtin_hooks()
    futures.install()
    profiling.install()
    return library


def _kernel(operator: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    schema = operator._schema
    # A `config` holds hints for one back end's own algorithms.
    names = [each.name for each in schema.arguments if each.name != "config"]
    if "process_group" not in names or len(names) != len(inspect.signature(method).parameters) - 1:
        raise ArgumentError(f"torch {torch.__version__} has the operator {schema}, which is new to topocomm")
    position, count, returns_tensors = names.index("process_group"), len(names), len(schema.returns) == 2
    unbox, completed = dist.ProcessGroup.unbox, COMPLETED.boxed()

    @untraced
    def kernel(keys: Any, *arguments: Any) -> Any:
        backend = BACKENDS.get(unbox(arguments[position]))
        if held_works:
            release_finished()
        try:
            is_served = backend is not None and _is_on_cpu(keys.raw_repr())
            work = method(backend, *arguments[:count]) if is_served else None
        except TopocommError as error:
            raise for_torch(error) from error
        if backend is not None and not is_served:
            backend.note_other_device()
        if work is None:
            return operator.redispatch(keys & _BELOW, *arguments)
        if work is COMPLETED:
            boxed = completed
        else:
            boxed = work.boxed()
            # Until it was boxed, another thread's call could release it.
            hold(work)
        return (arguments[0], boxed) if returns_tensors else boxed

    return kernel


def _check_cpp_objects() -> None:
    work, seen = type(COMPLETED)(), []
    was_held, boxed = cpp_objects.is_held_by_cpp(work), work.boxed()

    def record(tensors: Any, group: Any, op: Any, *_: Any) -> Any:
        if cpp_objects.kind_of(op) == dist.ReduceOp.PREMUL_SUM.value:
            seen.append(cpp_objects.factor_of(op))
        return tensors, boxed

    with torch.library._scoped_library("c10d", "IMPL") as library, torch._C._DisableTorchDispatch():
        library.impl("allreduce_", record, _KEY)
        (options := dist.AllreduceOptions()).reduceOp = dist._make_nccl_premul_sum(0.25)
        dist.ProcessGroup(0, 1).allreduce([torch.empty(0, device="cpu")], options)
    if was_held or not cpp_objects.is_held_by_cpp(work) or seen != [0.25]:
        raise ArgumentError(f"torch {torch.__version__} lays out its C++ objects in a way that is new to topocomm")


def _wrap(name: str, replacement: Callable[..., Any]) -> None:
    """In topocomm's groups, `replacement` gets the backend, the group's own method and the arguments."""
    if (original := getattr(dist.ProcessGroup, name, None)) is None:
        return

    @untraced
    @functools.wraps(original)
    def method(group: Any, *arguments: Any, **keywords: Any) -> Any:
        own, backend = functools.partial(original, group), BACKENDS.get(group)
        try:
            return own(*arguments, **keywords) if backend is None else replacement(backend, own, *arguments, **keywords)
        except TopocommError as error:
            raise for_torch(error) from error

    setattr(dist.ProcessGroup, name, method)


def _wrap_all_reduce() -> None:
    """A blocking all-reduce that nothing observes skips the dispatcher, which takes a third of a small one's time."""
    original, keys_of, thread_keys = (
        dist.ProcessGroup.allreduce,
        torch._C._dispatch_keys,
        torch._C._dispatch_tls_local_include_set,
    )
    usual = {"CPU", "ADInplaceOrView", "AutogradCPU", "AutocastCPU", "BackendSelect"}

    @functools.cache
    def is_usual(bits: int) -> bool:
        """Tracing, transforms, modes and unusual tensors each add a dispatch key."""
        keys = torch._C.DispatchKeySet.from_raw_repr(bits)
        for name in usual:
            keys = keys.remove(getattr(torch._C.DispatchKey, name))
        return bool(keys.highestPriorityTypeId() == torch._C.DispatchKey.Undefined)

    @untraced
    @functools.wraps(original)
    def method(group: Any, tensors: Any, *arguments: Any, **keywords: Any) -> Any:
        backend = BACKENDS.get(group)
        options: Any = arguments[0] if len(arguments) == 1 else None
        if backend and type(options) is dist.AllreduceOptions and type(tensors) is list and len(tensors) == 1:
            tensor = tensors[0]
            is_plain = type(tensor) is torch.Tensor and not tensor.requires_grad and not options.asyncOp
            if is_plain and not profiling.is_on() and is_usual(keys_of(tensor).raw_repr() | thread_keys().raw_repr()):
                if held_works:
                    release_finished()
                try:
                    if backend.all_reduce_directly(tensor, options.reduceOp, options.timeout.total_seconds()):
                        return COMPLETED
                except TopocommError as error:
                    raise for_torch(error) from error
        return original(group, tensors, *arguments, **keywords)

    dist.ProcessGroup.allreduce = method


def _close(backend: Backend, original: Callable[[], None], wait: bool) -> None:
    try:
        backend.close(wait)
    finally:
        # Only now, as callbacks may have made calls until then.
        del BACKENDS[backend.group]
        original()
    if not BACKENDS:
        # Worker processes often end without running their exit handlers.
        usage.summarise()


def _split(backend: Backend, original: Callable[..., Any], ranks: list[int], *arguments: Any, **keywords: Any) -> Any:
    if (part := original(ranks, *arguments, **keywords)) is not None and CPU in part._device_types:
        BACKENDS[part] = backend.for_subgroup(part, ranks)
    return part


def _wrap_ephemeral_timeouts() -> None:
    """Up to torch 2.13 these go straight to NCCL's back end."""

    def extend(backend: Backend, original: Callable[[Any], None], timeout: Any) -> None:
        backend.timeouts.extend(timeout)
        original(timeout)

    if hasattr(dist.ProcessGroup, "_add_ephemeral_timeout"):
        return _wrap("_add_ephemeral_timeout", extend)
    for_all = dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs

    @functools.wraps(for_all)
    def extend_all(timeout: Any) -> None:
        for backend in BACKENDS.values():
            backend.timeouts.extend(timeout)
        for_all(timeout)

    dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs = extend_all
    return None


def _wrap_builtin_hooks() -> None:
    """DDP's hook for float16 in C++ cannot read a future that Python has completed. Its twin in Python can."""
    ddp = torch.nn.parallel.DistributedDataParallel
    original = ddp._register_builtin_comm_hook

    @functools.wraps(original)
    def register(model: Any, kind: Any) -> None:
        if kind != dist.BuiltinCommHookType.FP16_COMPRESS or model.process_group not in BACKENDS:
            return original(model, kind)  # type: ignore[no-any-return]
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        model.register_comm_hook(model.process_group, default_hooks.fp16_compress_hook)
        return None

    ddp._register_builtin_comm_hook = register
