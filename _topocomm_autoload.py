"""What Python's start and torch's import run in every process, where an error would break them for the environment.

It is outside the package, so that it imports nothing of that unless it is wanted.
"""

import functools
import os
import sys


def at_start() -> None:
    if _is_on():
        _start()


@functools.cache
def _start() -> None:
    try:
        from topocomm.integrations.nccl import library

        library.load_if_switched_on()
    except Exception as error:
        _warn(f"NCCL keeps its calls, as topocomm does not load: {error}")


def autoload() -> None:
    # The script may have set the variable since Python started.
    at_start()
    try:
        if _is_on() or "topocomm" in sys.modules:
            from topocomm.integrations.pytorch import hook

            hook.install()
    except Exception as error:
        _warn(f"PyTorch keeps its own back ends, as topocomm does not load: {error!r}")


def _is_on() -> bool:
    return os.environ.get("TOPOCOMM", "").strip().lower() not in ("", "0", "false", "no", "off")


def _warn(text: str) -> None:
    if sys.stderr is not None:
        print(f"topocomm: {text}", file=sys.stderr)
