"""The parameter that stands for a table, and carries the gradient of the rows that were looked up."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.hooks import RemovableHandle

from topocomm.errors import ArgumentError
from topocomm.kv.keys import Key
from topocomm.kv.store import KVStore

if TYPE_CHECKING:
    from topocomm.kv.nn.replicas import Replicas

# Distinct ids on the host, and a row for each.
Part = tuple[Any, Any]

_NO_OPTIMIZER = """The table {key!r} would not be trained. It is updated at the step of the torch optimizer that holds \
the module's parameters, and none does. The store's optimizer stays the rule. Write:
    optimizer = torch.optim.SGD(model.parameters())  # With the module among them
    ...
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
To leave the table as it is, call the module's requires_grad_(False)."""
_NOT_CLEARED = """The gradient of the table {key!r} was not cleared after its step, so the store's optimizer would \
apply it again. Write:
    optimizer.step()
    optimizer.zero_grad()"""
_NO_VALUES = """The loss depends on the parameter of the table {key!r}, which is empty, so that term would not reach \
the rows. Compute it from the module's output, or use the optimizer's weight_decay."""


class Rows(torch.nn.Parameter):  # type: ignore[misc]
    """It has no elements, so torch's optimizers and DDP have nothing to do for it.

    To Python, its `grad` has a row for each of `ids`. Autograd and DDP see another, which is empty too.
    """

    def __new__(cls, store: KVStore, key: Key, empty: Any, requires_grad: bool) -> Any:
        return torch.Tensor._make_subclass(cls, empty, requires_grad)

    def __init__(self, store: KVStore, key: Key, empty: Any, requires_grad: bool) -> None:
        self.store, self.key, self.stored_dtype = store, key, empty.dtype
        self.ids, self._gradient = torch.empty(0, dtype=torch.int64), None
        # A weak reference, once DDP wraps it.
        self.replicas: Callable[[], Replicas | None] = lambda: None
        # `Replicas.forward_passes` when it was made, or at its last step.
        self.passes_at_last_step = 0
        # Whether an optimizer is known to hold it, and whether DDP has averaged all of its gradient.
        self.is_held = self.is_averaged = False
        # Whether its module was frozen, and not only a model around that, and whether its gradient has had its step.
        self.is_frozen_itself, self.is_stepped = not requires_grad, False
        # By the backward pass. They count only if that goes on to accumulate, which `autograd.grad` does not.
        self._arrived: dict[int, list[Part]] = {}
        self._has_hook = self._was_only_computed = False
        self._hooks = OrderedDict[int, Callable[[Any], Any]]()

    @property
    def grad(self) -> Any:
        return self._gradient

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if gradient is not None and gradient.shape != (len(self.ids), self.shape[1]):
            raise ArgumentError(
                f"The gradient of the table {self.key!r} has a row for each of the {len(self.ids)} ids that were "
                f"looked up. It cannot be replaced by one of the shape {list(gradient.shape)}."
            )
        if gradient is not None and self._was_only_computed and not len(gradient):
            raise ArgumentError(f"torch.autograd.grad does not give the gradient of {self.key!r}. Call backward.")
        is_shared = gradient is not None and self.store.num_workers > 1
        self._gradient = gradient.as_subclass(_OwnRows) if is_shared else gradient

    def register_hook(self, hook: Callable[[Any], Any]) -> Any:
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **(keywords or {}))
            if isinstance(result, torch.Tensor) and result.grad_fn:
                key = next((each.key for each in arguments if isinstance(each, cls)), None)
                result.register_hook(partial(_refuse, _NO_VALUES.format(key=key)))
            return result

    def tracked(self, ids: Any, rows: Any) -> Any:
        """The same rows, whose gradient will be added to this parameter's."""
        if not torch.is_grad_enabled() or (not self.requires_grad and (self.is_frozen_itself or self.is_held)):
            return rows
        if not self.requires_grad:
            # Its backward pass trained such a table in 0.2.0.
            if self._lacks_optimizer():
                rows.requires_grad_().register_hook(partial(_refuse, _NO_OPTIMIZER.format(key=self.key)))
            return rows
        if not self._has_hook:
            self._has_hook = True
            self.register_post_accumulate_grad_hook(Rows._accumulate)
        return _LookUp.apply(self, ids, rows)

    def set_sum(self, parts: Iterable[Part]) -> None:
        """No id repeats in a part, so the bits do not depend on the order of a GPU's atomic additions."""
        ids, rows = zip(*parts, strict=True)
        self.ids, positions = torch.unique(torch.cat(ids), return_inverse=True)
        total = self.new_zeros(len(self.ids), self.shape[1])
        for own, each in zip(positions.split([len(each) for each in ids]), rows, strict=True):
            total.index_add_(0, own.to(total.device), each.detach().to(total))
        self.grad = total

    def _accumulate(self) -> None:
        if not (parts := self._arrived.pop(torch._C._current_graph_task_id(), None)):
            return
        if not self.is_held and self._lacks_optimizer():
            raise ArgumentError(_NO_OPTIMIZER.format(key=self.key))
        # After zero_grad(set_to_none=False), the old ids would pile up.
        earlier = [(self.ids, self.grad)] if self.grad is not None and self.grad.any() else []
        if earlier and self.is_stepped and self.store._own_rule(self.key):
            raise ArgumentError(_NOT_CLEARED.format(key=self.key))
        self.is_averaged = self.is_stepped = self._was_only_computed = False
        for hook in list(self._hooks.values()):
            self.set_sum(parts)
            parts = [(self.ids, self.grad if (changed := hook(self.grad)) is None else changed)]
        self.set_sum([*earlier, *parts])
        if replicas := self.replicas():
            replicas.average_at_the_end()

    def end_pass(self, number: int) -> None:
        self._was_only_computed |= bool(self._arrived.pop(number, None))

    def _lacks_optimizer(self) -> bool:
        """A program that has given the store an optimizer means to train. Optimizers register nowhere, so it looks."""
        if not self.store._own_rule(self.key, refresh=True):
            return False
        self.is_held = self._is_among(gc.get_objects())
        if not self.is_held and gc.get_freeze_count():
            gc.unfreeze()
            self.is_held = self._is_among(gc.get_objects())
            gc.freeze()
        return not self.is_held

    def _is_among(self, objects: Iterable[Any]) -> bool:
        optimizers = (each for each in objects if issubclass(type(each), torch.optim.Optimizer))
        groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
        return any(each is self for group in groups for each in group["params"])

    def __repr__(self) -> str:
        return f"<The rows of the table {self.key!r}>"

    def __deepcopy__(self, memo: Any) -> Any:
        return self.store.__reduce__()

    __reduce_ex__ = __deepcopy__


def _refuse(text: str, gradient: Any) -> None:
    raise ArgumentError(text)


class _LookUp(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, parameter: Rows, ids: Any, rows: Any) -> Any:
        context.parameter, context.ids = parameter, ids
        return rows.view_as(rows)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        arrived, this_pass = context.parameter._arrived, torch._C._current_graph_task_id()
        if this_pass not in arrived:
            torch.autograd.Variable._execution_engine.queue_callback(partial(context.parameter.end_pass, this_pass))
        arrived.setdefault(this_pass, []).append((context.ids, gradient))
        return torch.zeros_like(context.parameter), None, None


class _OwnRows(torch.Tensor):  # type: ignore[misc]
    """A gradient whose rows are those of other ids on other workers, so that no collective may combine them."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if (getattr(function, "__module__", None) or "").startswith("torch.distributed"):
            raise ArgumentError(
                "A table's gradient has rows for this worker's own ids, so a collective would mix those of different "
                "ids. The store sums it at the step. Leave it out of the loop, or use DistributedDataParallel."
            )
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **(keywords or {}))
            is_alias = function is torch.Tensor.detach or function == torch.Tensor.data.__get__
            return result.as_subclass(cls) if is_alias else result
