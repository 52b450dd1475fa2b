"""Internal: the one place that reads the environment."""

import logging
import math
import os

from topocomm.errors import ArgumentError

DEFAULT_TIMEOUT_SECONDS = 600.0

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")
_LOG_LEVELS = {"warning": logging.WARNING, "info": logging.INFO, "debug": logging.DEBUG}


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def algorithm() -> str:
    return variable("TOPOCOMM_ALGORITHM") or "auto"


def engine() -> str:
    return variable("TOPOCOMM_ENGINE") or "auto"


def trace_folder() -> str | None:
    return variable("TOPOCOMM_TRACE")


def topology() -> str | None:
    return variable("TOPOCOMM_TOPOLOGY")


def deterministic() -> bool:
    value = variable("TOPOCOMM_DETERMINISTIC") or "0"
    if value.lower() not in _TRUE + _FALSE:
        raise ArgumentError(f"TOPOCOMM_DETERMINISTIC is {value!r}. Set it to 1 or 0.")
    return value.lower() in _TRUE


def timeout() -> float:
    value = variable("TOPOCOMM_TIMEOUT")
    try:
        seconds = DEFAULT_TIMEOUT_SECONDS if value is None else float(value)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ArgumentError(f"TOPOCOMM_TIMEOUT is {value!r}. Set it to a positive number of seconds.")
    return seconds


def peer_access_disabled() -> bool:
    """NCCL's switch, which it reads as an integer."""
    value = variable("NCCL_P2P_DISABLE") or "0"
    return value.isdecimal() and int(value) != 0


def hides_gpus() -> bool:
    """Whether CUDA may show this process other GPUs than NVML does. Only CUDA can say which."""
    return "CUDA_VISIBLE_DEVICES" in os.environ


def logger() -> logging.Logger:
    """The package's logger. TOPOCOMM_LOG sends it to standard error; otherwise the application's set-up rules."""
    log = logging.getLogger("topocomm")
    if (value := variable("TOPOCOMM_LOG")) is None:
        return log
    if value.lower() not in _LOG_LEVELS:
        raise ArgumentError(f"TOPOCOMM_LOG is {value!r}. Set it to warning, info or debug.")
    log.setLevel(_LOG_LEVELS[value.lower()])
    if not log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("topocomm: %(message)s"))
        log.addHandler(handler)
        log.propagate = False
    return log
