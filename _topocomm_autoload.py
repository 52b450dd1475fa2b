"""What Python's start and torch's import run in every process, where an error would break them for the environment.

It is outside the package, so that it imports nothing of that unless it is wanted.
"""

import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_C10D = "torch.distributed.distributed_c10d"


def at_start() -> None:
    """Both run it, as the script may set the variable in between."""
    if _is_on():
        _load_library()
    hook_torch()


def hook_torch() -> None:
    """Wraps the function that makes torch's process groups, now or when it is imported. That is our only patch."""
    if (c10d := sys.modules.get(_C10D)) is not None:
        _wrap(c10d)
    elif _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    """For a torch whose autoloading is switched off."""

    @classmethod
    def find_spec(cls, name: str, path: "Any", target: "Any" = None) -> "Any":
        if name != _C10D:
            return None
        from importlib.util import find_spec

        sys.meta_path.remove(cls)
        spec: Any = find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_wrap(module: "Any") -> None:
            execute(module)
            if module.__name__ == _C10D:
                _wrap(module)

        spec.loader.exec_module = execute_and_wrap
        return spec


def _wrap(c10d: "Any") -> None:
    if (make := getattr(c10d, "_new_process_group_helper", None)) is None:
        return
    # Not by register_backend: in torch 2.13 any plug-in changes how "cpu:gloo" is understood.
    if _is_wanted() and "topocomm" not in c10d.Backend.backend_list:
        c10d.Backend.TOPOCOMM = "topocomm"
        c10d.Backend.backend_list.append("topocomm")
        c10d.Backend.backend_capability["topocomm"] = ["cpu", "cuda"]
    if hasattr(make, "is_topocomms"):
        return

    @functools.wraps(make)
    def make_group(*arguments: "Any", **keywords: "Any") -> "Any":
        hook = _hook() if _is_wanted() else None
        return hook.make_group(make, arguments, keywords) if hook else make(*arguments, **keywords)

    make_group.is_topocomms = True  # type: ignore[attr-defined]
    c10d._new_process_group_helper = make_group
    import atexit

    # Early, so that it comes after the script's own handlers, which may make calls.
    atexit.register(_finish_calls)


@functools.cache
def _hook() -> "Any":
    try:
        from topocomm.integrations.pytorch import hook

        hook.check_version()
    except Exception as error:
        return _warn(f"PyTorch keeps its own back ends, as topocomm does not load: {error}")
    return hook


def _finish_calls() -> None:
    if backend := sys.modules.get("topocomm.integrations.pytorch.backend"):
        backend.finish_calls()


@functools.cache
def _load_library() -> None:
    try:
        from topocomm.integrations.nccl import library

        library.load_if_switched_on()
    except Exception as error:
        _warn(f"NCCL keeps its calls, as topocomm does not load: {error}")


def _is_on() -> bool:
    return os.environ.get("TOPOCOMM", "").strip().lower() not in ("", "0", "false", "no", "off")


def _is_wanted() -> bool:
    return _is_on() or "topocomm" in sys.modules


def _warn(text: str) -> None:
    if sys.stderr is not None:
        print(f"topocomm: {text}", file=sys.stderr)
