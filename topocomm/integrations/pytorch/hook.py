"""Puts topocomm between a script and the back end that it names.

Every process group is made by one function of torch's. This lets that make the group with its original back end, which
stays as the fall-back, and then has topocomm take the calls on CPU tensors. Nothing heavy is imported until then.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from topocomm import config
from topocomm.errors import ArgumentError
from topocomm.integrations.nccl import library

NAME = "topocomm"
_OLDEST_TORCH = "2.8"


def check_version() -> None:
    if torch.__version__ < _OLDEST_TORCH:
        raise ArgumentError(f"topocomm needs torch {_OLDEST_TORCH} or later, and this is {torch.__version__}.")
    needed = {"group_size", "group_rank", "global_ranks_in_group", "backend", "store"}
    if missing := needed - inspect.signature(dist.distributed_c10d._new_process_group_helper).parameters.keys():
        raise ArgumentError(f"This version of torch makes its groups without {sorted(missing)}.")


def make_group(make: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    given = inspect.signature(make).bind(*arguments, **keywords).arguments
    asked = str(given["backend"]).lower()
    original, takes_cpu = _translate(asked)
    # Such a group's ranks may change.
    takes_cpu &= not given.get("enable_reconfigure")
    if "nccl" in original and (NAME in asked or _is_switched_on()):
        _stand_in_front_of_nccl()
    if not takes_cpu and NAME not in asked:
        return make(*arguments, **keywords)
    given["backend"] = dist.Backend(original)
    if takes_cpu:
        from topocomm.integrations.pytorch import start

        made = start.make_group(make, given, NAME if asked == NAME else "gloo")
    else:
        made = make(**given)
    if NAME in asked and made[0] in (known := dist.distributed_c10d._world.pg_map):
        # Scripts compare this with the name that they gave, and subgroups inherit it.
        known[made[0]] = dist.Backend(asked), known[made[0]][1]
    return made


def _translate(asked: str) -> tuple[str, bool]:
    """The back end to make beneath, and whether topocomm takes the CPU tensors from it."""
    has_nccl = dist.is_nccl_available() and torch.cuda.is_available()
    usual = {"cpu": "gloo", "cuda": "nccl" if has_nccl else "gloo"}
    if asked == NAME:
        return "cpu:gloo,cuda:nccl" if has_nccl else "gloo", True
    taken = (NAME, "gloo") if _is_switched_on() else (NAME,)
    if ":" not in asked:
        return asked, asked in taken or (asked == "undefined" and _is_switched_on())
    pairs = [each.partition(":")[::2] for each in asked.split(",")]
    original = ",".join(f"{device}:{usual.get(device, name) if name == NAME else name}" for device, name in pairs)
    return original, any(device == "cpu" and name in taken for device, name in pairs)


@functools.cache
def _stand_in_front_of_nccl() -> None:
    """CUDA tensors stay with torch's own back end, whose calls of NCCL the library then gets."""
    library.load()
    if not library.is_nccl_loaded():
        _warn("CUDA tensors are not reached, as this build of torch has NCCL linked in statically.")


def _is_switched_on() -> bool:
    try:
        return config.switch("TOPOCOMM", False)
    except ArgumentError as error:
        _warn(f"PyTorch keeps its own back ends. {error}")
        return False


@functools.cache
def _warn(text: str) -> None:
    print(f"topocomm: {text}", file=sys.stderr)
