"""Pushes the tables' gradients at the step of the torch optimizer that holds them, with its rule and its settings."""

import inspect
import tempfile
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.optim import optimizer as hooks
from torch.utils.weak import WeakIdKeyDictionary

from topocomm.errors import ArgumentError
from topocomm.kv.keys import Key
from topocomm.kv.nn.replicas import Replicas
from topocomm.kv.nn.rows import Rows
from topocomm.kv.optimizers import Optimizer
from topocomm.kv.store import KVStore, TableStep

# The store's name for each, the settings that it takes from the group, and those that it adds.
_RULES: dict[Any, tuple[str, tuple[str, ...], dict[str, bool]]] = {
    torch.optim.SGD: ("sgd", ("weight_decay", "momentum", "dampening", "nesterov"), {}),
    torch.optim.Adagrad: ("adagrad", ("weight_decay", "lr_decay", "initial_accumulator_value", "eps"), {}),
    torch.optim.Adam: ("adam", ("weight_decay", "eps", "decoupled_weight_decay"), {"like_dense_adam": True}),
    torch.optim.SparseAdam: ("adam", ("eps",), {}),
}
# In a saved optimizer's group: by each table's position, a checkpoint of its states. torch would cast one in `state`.
_STATES = "table_states"


@dataclass(eq=False)
class _Trainer:
    """What is known of a torch optimizer that holds tables."""

    # The gradients that it must not see during its own step.
    hidden: list[tuple[Rows, Any]] = field(default_factory=list)
    # The tables whose states beside the rows are, or once were, its own.
    trained: set[tuple[KVStore, Key]] = field(default_factory=set)


_trainers = WeakIdKeyDictionary()


def _tables_of(optimizer: Any) -> list[tuple[Rows, dict[str, Any], int]]:
    """Each with its group, and its position in that."""
    groups = optimizer.param_groups
    return [(each, group, at) for group in groups for at, each in enumerate(group["params"]) if type(each) is Rows]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if not _tables_of(optimizer):
        return None
    if optimizer not in _trainers:
        _trainers[optimizer] = _Trainer()
        optimizer.register_state_dict_post_hook(_add_states)
        optimizer.register_load_state_dict_post_hook(lambda loaded: _trainers[loaded].trained.clear())
    # An exception may have ended the last step.
    _trainers[optimizer].hidden.clear()
    if (closure := keywords.get("closure") or next(iter(arguments[1:]), None)) is None:
        return _step(optimizer)

    def then_step() -> Any:
        _after_step(optimizer)
        loss = closure()
        _step(optimizer)
        return loss

    return (arguments, keywords | {"closure": then_step}) if len(arguments) < 2 else ((optimizer, then_step), keywords)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_step(optimizer: Any, *_: Any) -> None:
    while (trainer := _trainers.get(optimizer)) and trainer.hidden:
        table, table.grad = trainer.hidden.pop()


def _step(optimizer: Any) -> None:
    """Checks all the tables before it pushes any."""
    trainer, by_store = _trainers[optimizer], defaultdict[KVStore, list[tuple[Rows, TableStep]]](list)
    # A fused optimizer is handed these by GradScaler, and unscales and skips by itself.
    scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    tables = _tables_of(optimizer)
    for table, *_ in tables:
        table.is_held = True
    if torch._C._current_graph_task_id() >= 0:
        raise ArgumentError("A table's gradient is whole only after the backward pass. Call the step after that.")
    ready = [(table, group) for table, group, _ in tables if table.grad is not None]
    for table, group in ready:
        _check_replicas(table)
        gradient = table.grad if scale is None else table.grad / scale.to(table.device)
        rule = None if table.store._own_rule(table.key) else _rule_of(optimizer, group, table)
        gradient = (-gradient if group.get("maximize") else gradient).detach().cpu().as_subclass(torch.Tensor)
        step = TableStep(table.key, table.ids, gradient.to(table.stored_dtype), rule, _is_new(optimizer, table, rule))
        by_store[table.store].append((table, step))
    if found_inf is None or not found_inf.item():
        loaded = _load_states(tables)
        for store, steps in by_store.items():
            _push(store, [(table, step._replace(is_new=step.is_new and table not in loaded)) for table, step in steps])
            for table in (table for table, step in steps if step.optimizer):
                trainer.trained.add((store, table.key))
                store._stepped_by[table.key] = weakref.ref(trainer)
                # Its absence tells that the user has cleared the states.
                optimizer.state.setdefault(table, {})
    for table, _ in ready:
        table.passes_at_last_step, table.is_stepped = Replicas.forward_passes, True
        trainer.hidden.append((table, table.grad))
        table.grad = None


def _rule_of(optimizer: Any, group: dict[str, Any], table: Rows) -> Optimizer | None:
    """None if it cannot run beside the rows, but another worker has just given the table a rule."""
    step = inspect.unwrap(type(optimizer).step)
    known = [rule for kind, rule in _RULES.items() if isinstance(optimizer, kind) and step is inspect.unwrap(kind.step)]
    if not known or group.get("amsgrad"):
        if table.store._own_rule(table.key, refresh=True):
            return None
        raise ArgumentError(
            f"{type(optimizer).__name__}{' with amsgrad' * bool(known)} cannot run beside the rows of the table "
            f"{table.key!r}. SGD, Adagrad, Adam, AdamW and SparseAdam can. Give the module's parameters to one of "
            f'those, or give the table a rule, as with store.set_optimizer("adagrad", keys={table.key!r}).'
        )
    if any(torch.is_tensor(each) and each.dim() and len(each) for each in optimizer.state.get(table, {}).values()):
        raise ArgumentError(
            f"The optimizer has loaded the states of a torch module for the table {table.key!r}, which cannot take "
            "them. To start its states anew, write `del optimizer.state[module.rows]` after load_state_dict."
        )
    name, taken, added = known[0]
    # Adagrad takes this one from its constructor, whatever the group says.
    group = group | {each: value for each, value in optimizer.defaults.items() if each == "initial_accumulator_value"}
    settings = {each: float(group[each]) for each in ("lr", *taken)} | added
    return Optimizer.of(name, settings | ({"betas": [*map(float, group["betas"])]} if name == "adam" else {}))


def _is_new(optimizer: Any, table: Rows, rule: Optimizer | None) -> bool:
    """The first optimizer since the start or a load keeps the table's states. A later one starts anew, as in torch."""
    if rule is None or (owner := table.store._stepped_by.get(table.key)) is None:
        return False
    if (table.store, table.key) not in (trainer := _trainers[optimizer]).trained or table not in optimizer.state:
        return True
    if owner() is not trainer and rule.states:
        raise ArgumentError(
            f"Another optimizer has stepped the table {table.key!r} since this one did, and a table keeps the states "
            "of only one. Give the module's parameters to one optimizer."
        )
    return False


def _check_replicas(table: Rows) -> None:
    store, name = table.store, f"the table {table.key!r}"
    if (replicas := table.replicas()) is None:
        if Replicas.forward_passes > table.passes_at_last_step:
            raise ArgumentError(
                f"The module of {name} is outside the model that DistributedDataParallel wraps. The ranks would clip "
                "and skip by different gradients, and their replicas would drift apart. Put it inside that model."
            )
        return
    if not table.is_averaged:
        raise ArgumentError(
            f"DDP has not averaged the gradient of {name}, so the replicas would drift apart. Run the last forward "
            "and backward pass before a step through the wrapper, and outside no_sync()."
        )
    if store.num_workers not in (1, size := dist.get_world_size(replicas.group)):
        raise ArgumentError(f"DDP has {size} ranks, but the store of {name} has {store.num_workers} workers.")
    optimizer = (rule := store._own_rule(table.key)) and rule.optimizer
    if optimizer and size > 1 and optimizer.settings["rescale_grad"] != 1:
        raise ArgumentError(
            f"DDP averages the gradient of {name}, and rescale_grad would divide it again. Remove "
            "rescale_grad from the line store.set_optimizer(...), and put any factor but 1 / world_size in the loss."
        )


def _push(store: KVStore, steps: list[tuple[Rows, TableStep]]) -> None:
    """Under DDP all the workers have the same gradient, which must count once."""
    own, groups, workers = [], [], store.num_workers
    for table, step in steps:
        if workers == 1 or (replicas := table.replicas()) is None:
            own.append(step)
        elif store.type != "dist_async":
            own.append(step._replace(ids=step.ids[store.rank :: workers], rows=step.rows[store.rank :: workers]))
        else:
            own += [step] * (store.rank == 0)
            groups.append((replicas.group, table.device))
    store._step(own)
    for group, device in dict.fromkeys(groups):
        # So that every rank's next pass has the new rows.
        dist.all_reduce(done := torch.zeros(1, device=device), group=group)
        done.item()


def _add_states(optimizer: Any, saved: dict[str, Any]) -> None:
    """In a synchronous store only worker 0 gets the states, and only its file is loaded."""
    for table, group, position in _tables_of(optimizer):
        store, (listed,) = (
            table.store,
            (to for to, each in zip(saved["param_groups"], optimizer.param_groups, strict=True) if each is group),
        )
        if (store, table.key) in _trainers[optimizer].trained and not store._own_rule(table.key):
            with tempfile.TemporaryDirectory() as folder:
                store._save_states(path := Path(folder, "states"), sets_optimizer=True, only=[table.key])
                states = np.fromfile(path, np.uint8) if path.exists() else np.empty(0, np.uint8)
            listed[_STATES] = listed.get(_STATES, {}) | {position: torch.from_numpy(states)}


def _load_states(tables: list[tuple[Rows, dict[str, Any], int]]) -> set[Rows]:
    """A new optimizer has no hook of ours when it loads, so that is finished at its next step."""
    loaded = set()
    for table, group, position in (each for each in tables if each[2] in each[1].get(_STATES, ())):
        with tempfile.TemporaryDirectory() as folder:
            group[_STATES][position].cpu().numpy().tofile(path := Path(folder, "states"))
            table.store._load_states(path, only=[table.key])
        del group[_STATES][position]
        loaded.add(table)
    return loaded


hooks.register_optimizer_step_pre_hook(_before_step)
hooks.register_optimizer_step_post_hook(_after_step)
