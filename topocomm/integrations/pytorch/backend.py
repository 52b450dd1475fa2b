"""Loads the C++ back end."""

import sys
from functools import cache
from importlib import util
from typing import Any

from topocomm import config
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


def close_all() -> None:
    """At the exit. After an exception, it waits for no call."""
    try:
        if load.cache_info().currsize:
            load().close_all(not hasattr(sys, "last_value"))
    except RuntimeError as error:
        config.logger().error("%s", error)
