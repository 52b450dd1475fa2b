"""Loads the C++ back end."""

import sys
from functools import cache
from importlib import util
from typing import Any

from topocomm.core import _native
from topocomm.integrations.pytorch import builder, served


@cache
def load() -> Any:
    """The module of native/module.cpp."""
    spec: Any = util.spec_from_file_location("topocomm_backend", path := builder.library())
    try:
        spec.loader.exec_module(module := util.module_from_spec(spec))
    except ImportError as error:
        raise builder.BuildError(
            f"The back end does not load: {error}. Delete {path}, to have it built again."
        ) from None
    module.connect(_native.INTERFACE, served.answer)
    return module


def finish_calls() -> None:
    """At the exit. After an exception it waits only briefly."""
    if load.cache_info().currsize:
        load().finish_all(not hasattr(sys, "last_value"), served.open_groups)
