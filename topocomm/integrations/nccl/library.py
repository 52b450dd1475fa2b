"""Loads the library into this process, or gives the variables that load it into any program."""

import ctypes
import os
import re
import sys
from importlib.machinery import EXTENSION_SUFFIXES

from topocomm.errors import ArgumentError

PATH = os.path.abspath(os.path.join(__file__, "../../../core", "_nccl_library" + EXTENSION_SUFFIXES[0]))


def enable() -> None:
    """Switches topocomm on for this process and those that it starts, as `TOPOCOMM=1` does.

    Call it before the program makes its first NCCL communicator or PyTorch process group.
    """
    from topocomm.config import logger

    if is_nccl_loaded() and not _loaded_copy():
        logger().warning(
            "NCCL was loaded before topocomm.enable(). That is too late for the communicators that exist, and for the "
            "functions that have been looked up by name. To reach all, call it first, or set TOPOCOMM=1."
        )
    os.environ["TOPOCOMM"] = "1"
    load()


def load_if_switched_on() -> None:
    # Python's every start comes here, and mostly need not import the configuration.
    if os.environ["TOPOCOMM"] != "1":
        from topocomm.config import switch

        switch("TOPOCOMM", False)
    load()


def load() -> None:
    if not (path := _loaded_copy()):
        os.environ["TOPOCOMM_PYTHON"], path = sys.executable, PATH
    ctypes.CDLL(path, os.RTLD_GLOBAL).topocomm_enable()


def is_nccl_loaded() -> bool:
    return _is_loaded("libnccl.so.2")


def variables() -> dict[str, str]:
    """They switch topocomm on for any program, and keep what this process has in the same variables."""
    folder, name = os.path.split(PATH)
    if re.search("[:;$]", PATH):
        raise ArgumentError(f"The loader cannot take a library from {folder}. Install topocomm in a path without : ; $")
    # The loader splits only the first of these at spaces.
    paths = {"LD_PRELOAD": name, "LD_LIBRARY_PATH": folder} if " " in PATH else {"LD_PRELOAD": PATH}
    for variable, own in paths.items():
        others = (each for each in os.environ.get(variable, "").split(":") if each not in ("", own))
        # Last, as a sanitizer's runtime must come first.
        paths[variable] = ":".join([*(each for each in others if "_nccl_library" not in each), own])
    return {"TOPOCOMM": "1", "TOPOCOMM_PYTHON": sys.executable, **paths}


def _loaded_copy() -> str | None:
    """Under `topocomm run`, it may be that of another environment."""
    preloaded = (each for each in os.environ.get("LD_PRELOAD", "").split(":") if "_nccl_library" in each)
    return next(filter(_is_loaded, (*preloaded, PATH)), None)


def _is_loaded(library: str) -> bool:
    try:
        return bool(ctypes.CDLL(library, os.RTLD_NOLOAD | os.RTLD_LAZY))
    except OSError:
        return False
