"""Internal: the configuration of a communicator, and the one place that reads the environment."""

import ctypes
import logging
import math
import operator
import os
import string
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import SupportsIndex, cast

from topocomm.errors import ArgumentError
from topocomm.text import check_choice

ALGORITHMS = ("auto", "tree", "kl", "backtrack", "packing", "ring", "direct", "ps", "nccl")
ENGINES = ("auto", "fused", "copy")
EXACT = "exact"
WIRES = (EXACT, "bf16", "int8")
PROTOCOLS = ("auto", "push", "low-latency", "pull", "one-peer")
# NCCL's names for how far apart two GPUs are, from the nearest.
P2P_LEVELS = ("LOC", "NVL", "PIX", "PXB", "PHB", "SYS")

_DEFAULT_TIMEOUT_SECONDS, _DEFAULT_TUNE_BUDGET_SECONDS = 600.0, 10.0
_TRUE = ("1", "true", "yes", "on")
FALSE = ("0", "false", "no", "off")
_NCCL_WITHOUT_EFFECT = ("NCCL_DEBUG", "NCCL_SOCKET", "NCCL_IB", "NCCL_ASYNC", "NCCL_HOME", "NCCL_VERSION")
_LOG_LEVELS = {"warning": logging.WARNING, "info": logging.INFO, "debug": logging.DEBUG}
# Lists the variables that are topocomm's, not the user's. With this prefix, launchers pass it on along with them.
OWN_NCCL_SETTINGS = "NCCL_SET_BY_TOPOCOMM"
# For the NCCL library's helper and its children: the path of the NCCL that the program has loaded.
PROGRAMS_NCCL = "TOPOCOMM_PROGRAMS_NCCL"
_OTHER_LEVELS = {"NVB": "NVL", "C2C": "NVL", "P2C": "PXB", "PXN": "PXB"}
_LEVELS_BY_NUMBER = ("LOC", "PIX", "PXB", "PHB", "SYS")


class Reach(StrEnum):
    """Which of a job's ranks a group has. NCCL's settings are for a whole process, so not every group may set them."""

    SOME_RANKS = "some ranks"
    MACHINE = "all on this machine"
    JOB = "all"


@dataclass(frozen=True)
class TreeSearch:
    """MXNet's settings for the algorithms `kl` and `backtrack`. None means topocomm's own."""

    penalty: float | None = None
    # A smaller message takes one tree for each segment, and any other a tree for each root.
    one_tree_below_bytes: int | None = None
    prints_trees: bool = False


@dataclass(frozen=True)
class Config:
    """A communicator's arguments and variables, read once when it is created."""

    algorithm: str
    engine: str
    deterministic: bool
    timeout: float
    probes: bool
    tune_budget: float
    peer_access: bool
    trace_folder: str | None
    # For each choice that is not the default: how it was set, such as TOPOCOMM_ENGINE=copy.
    origins: Mapping[str, str]
    protocol: str = "auto"
    max_blocks: int | None = None
    wire: str = EXACT
    # Only NCCL makes the group's calls, so it needs next to no scratch.
    only_nccl: bool = False
    search: TreeSearch = TreeSearch()
    # What errors and traces call the group.
    label: str = ""
    reach: Reach = Reach.JOB
    # On the host: memory for the sends of core/src/mailbox.h.
    has_mailboxes: bool = False
    # The links and paths that an earlier group of these processes has tested are not tested again.
    inherits_verdicts: bool = False
    # Whether graphs get the nodes that order their replays with all other calls.
    orders_replays: bool = True

    @classmethod
    def read(
        cls,
        *,
        algorithm: str | None = None,
        deterministic: bool | None = None,
        timeout: float | None = None,
        engine: str | None = None,
        max_blocks: int | None = None,
        wire: str | None = None,
    ) -> "Config":
        """An argument that is None comes from its variable."""
        logger()
        given = {
            "algorithm": algorithm,
            "engine": engine,
            "deterministic": deterministic,
            "max_blocks": max_blocks,
            "wire": wire,
        }
        wire = variable("TOPOCOMM_WIRE") or EXACT if wire is None else wire
        protocol, max_blocks = variable("TOPOCOMM_PROTOCOL") or "auto", _checked_blocks(max_blocks)
        algorithm = variable("TOPOCOMM_ALGORITHM") or "auto" if algorithm is None else algorithm
        engine = variable("TOPOCOMM_ENGINE") or "auto" if engine is None else engine
        deterministic = switch("TOPOCOMM_DETERMINISTIC", False) if deterministic is None else bool(deterministic)
        check_choice("algorithm", algorithm, ALGORITHMS)
        check_choice("engine", engine, ENGINES)
        check_choice("protocol", protocol, PROTOCOLS)
        check_order_of_adding(algorithm, deterministic)
        check_wire(wire, deterministic, "TOPOCOMM_WIRE" if given["wire"] is None else None)
        if wire != EXACT and algorithm == "nccl":
            raise ArgumentError(f"NCCL has no wire format {wire}. Choose another algorithm, or the exact wire.")
        if wire != EXACT and protocol == "low-latency":
            raise ArgumentError(f"The low-latency protocol has no wire format {wire}. Unset TOPOCOMM_PROTOCOL.")
        if engine == "copy" and protocol != "auto":
            raise ArgumentError(f"TOPOCOMM_PROTOCOL={protocol} is for the fused engine, and not for the copy engine.")
        if algorithm == "nccl" and max_blocks:
            raise ArgumentError(
                "NCCL would not keep to max_blocks. Choose another algorithm, or set NCCL_MAX_CTAS instead."
            )
        chosen = {"algorithm": algorithm, "engine": engine, "deterministic": deterministic}
        origins = {
            name: f"TOPOCOMM_{name.upper()}={1 if value is True else value}"
            if given.get(name) is None
            else f"{name}={value}"
            for name, value in {**chosen, "protocol": protocol, "max_blocks": max_blocks, "wire": wire}.items()
            if value not in ("auto", EXACT, False, None)
        }
        if algorithm == "nccl" and engine == "copy":
            raise ArgumentError(
                f"{origins['algorithm']} asks for NCCL, and {origins['engine']} for topocomm's copy engine alone. "
                "Leave out one of the two."
            )
        return cls(
            algorithm,
            engine,
            deterministic,
            _seconds("TOPOCOMM_TIMEOUT", _DEFAULT_TIMEOUT_SECONDS) if timeout is None else checked_timeout(timeout),
            switch("TOPOCOMM_PROBE", True),
            _seconds("TOPOCOMM_TUNE_BUDGET", _DEFAULT_TUNE_BUDGET_SECONDS, may_be_zero=True),
            True,
            variable("TOPOCOMM_TRACE"),
            origins,
            protocol,
            max_blocks,
            wire,
            orders_replays=variable("NCCL_GRAPH_MIXING_SUPPORT") != "0",
        )

    def for_split(self, timeout: float) -> "Config":
        return replace(self, timeout=timeout, reach=Reach.SOME_RANKS, inherits_verdicts=True)

    def overrides(self, on_gpus: bool) -> tuple[str, ...]:
        """What narrows the choice of paths, in words. On the host, the settings for GPUs have no effect."""
        found = [
            text for name, text in self.origins.items() if on_gpus or name in ("algorithm", "deterministic", "wire")
        ]
        if on_gpus:
            found += ["TOPOCOMM_PROBE=0"] * (not self.probes) + ["NCCL_P2P_DISABLE=1"] * peer_access_disabled()
            found += [f"NCCL_P2P_LEVEL={level}" for level in [p2p_level()] if level]
        return tuple(f"{each} is in force." for each in found)


def check_order_of_adding(algorithm: str, deterministic: bool) -> None:
    if deterministic and algorithm == "nccl":
        raise ArgumentError("NCCL does not add the ranks from left to right. Choose another algorithm.")


def check_wire(wire: str, deterministic: bool, from_variable: str | None = None) -> None:
    check_choice(from_variable or "wire format", wire, WIRES)
    if deterministic and wire != EXACT:
        given = f"{from_variable}={wire}" if from_variable else f"The wire format {wire}"
        raise ArgumentError(f"{given} is lossy, so it cannot be deterministic. Leave out one of the two.")


def _checked_blocks(given: int | None) -> int | None:
    name, value = "max_blocks", cast(object, given)
    if given is None and (text := variable(name := "TOPOCOMM_MAX_BLOCKS")):
        value = int(text) if text.isdecimal() and len(text) < 19 else text
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or operator.index(value) < 1:
        raise ArgumentError(f"{name} is {value!r}. Give a whole number of blocks, 1 or more.")
    return operator.index(value)


def checked_timeout(seconds: float) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ArgumentError(f"timeout is {seconds!r}. Give a positive number of seconds.")
    return float(seconds)


def cache_folder() -> Path:
    import platformdirs

    try:
        return Path(variable("TOPOCOMM_CACHE_DIR") or platformdirs.user_cache_dir("topocomm")).expanduser()
    except RuntimeError:
        # A container's user may have no home. Nothing can be written below this.
        return Path(os.devnull, "no home")


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def topology() -> str | None:
    return variable("TOPOCOMM_TOPOLOGY")


def switch(name: str, default: bool) -> bool:
    value = variable(name) or str(default)
    if value.lower() not in _TRUE + FALSE:
        raise ArgumentError(f"{name} is {value!r}. Set it to 1 or 0.")
    return value.lower() in _TRUE


def _seconds(name: str, default: float, may_be_zero: bool = False) -> float:
    value = variable(name)
    try:
        seconds = default if value is None else float(value)
    except ValueError:
        seconds = math.nan
    if not (0 < seconds < math.inf or (may_be_zero and seconds == 0)):
        raise ArgumentError(f"{name} is {value!r}. Set it to a positive number of seconds{', or 0' * may_be_zero}.")
    return seconds


def launches_block() -> bool:
    """Whether CUDA makes each launch wait for its kernel."""
    return variable("CUDA_LAUNCH_BLOCKING") == "1"


def has_one_work_queue() -> bool:
    """Whether all the streams of a GPU share a queue, in which work that cannot start holds up all behind it."""
    return variable("CUDA_DEVICE_MAX_CONNECTIONS") == "1"


def nccl_variables() -> dict[str, str]:
    """Those of the user's that may change what NCCL does on one machine."""
    given = {**_nccl_files(variable("NCCL_CONF_FILE") or "~/.nccl.conf"), **for_child({})}
    return {
        name: value
        for name, value in sorted(given.items())
        if name.startswith("NCCL_") and not name.startswith(_NCCL_WITHOUT_EFFECT)
    }


@cache
def _nccl_files(own: str) -> dict[str, str]:
    """The variables that NCCL takes from its files, unless the environment has them."""
    lines: list[str] = []
    for path in ("/etc/nccl.conf", own):
        with suppress(OSError):
            lines += Path(os.path.expanduser(path)).read_text(errors="replace").splitlines()
    return {name: value for name, equals, value in (line.partition("=") for line in lines) if equals}


def own_nccl_variables() -> dict[str, str]:
    """Those that topocomm has set, in this process or for it, and that the user has not changed since."""
    listed = (each.partition("=") for each in os.environ.get(OWN_NCCL_SETTINGS, "").split())
    return {name: value for name, _, value in listed if os.environ.get(name) == value}


def marked_as_own(variables: Mapping[str, str]) -> dict[str, str]:
    return {**variables, OWN_NCCL_SETTINGS: " ".join(map("=".join, variables.items()))} if variables else {}


def set_nccl_variables(variables: Mapping[str, str]) -> None:
    os.environ.update(marked_as_own(variables))


@contextmanager
def gloo_on_loopback(wanted: bool) -> Iterator[None]:
    """Keeps the groups made in this block off the machine's network.

    gloo reads its variable for each group. NCCL reads its own once in a process, so that one must never be set.
    """
    name = "GLOO_SOCKET_IFNAME"
    if not wanted or name in os.environ:
        yield
        return
    os.environ[name] = "lo"
    try:
        yield
    finally:
        os.environ.pop(name, None)


def for_child(changes: Mapping[str, str | None]) -> dict[str, str]:
    """This process's environment as the user has set it. None unsets a variable."""
    unset = dict.fromkeys([OWN_NCCL_SETTINGS, *own_nccl_variables()])
    return {name: value for name, value in {**os.environ, **unset, **changes}.items() if value is not None}


def peer_access_disabled() -> bool:
    return _as_in_c(nccl_variables().get("NCCL_P2P_DISABLE", "")) == 1


def p2p_level() -> str | None:
    """NCCL_P2P_LEVEL, as one of `P2P_LEVELS`. Like NCCL, this takes the old numbers too, and ignores anything else."""
    value = nccl_variables().get("NCCL_P2P_LEVEL", "")
    if value.startswith(tuple(string.digits)):
        return _LEVELS_BY_NUMBER[min(max(0, _as_in_c(value)), len(_LEVELS_BY_NUMBER) - 1)]
    return value if value in P2P_LEVELS else _OTHER_LEVELS.get(value)


def ignored_by_nccl() -> Iterator[str]:
    """Warnings. Whoever has set such a value believes that it keeps NCCL off some links."""
    given = nccl_variables()
    if (value := given.get("NCCL_P2P_DISABLE", "")) not in ("", "0") and not peer_access_disabled():
        yield f"NCCL ignores NCCL_P2P_DISABLE={value!r}, and so does topocomm. Only 1 switches peer access off."
    if (value := given.get("NCCL_P2P_LEVEL", "")) and not p2p_level():
        yield f"NCCL ignores NCCL_P2P_LEVEL={value!r}, and so does topocomm. The levels are {', '.join(P2P_LEVELS)}."


def _as_in_c(text: str) -> int:
    """As NCCL reads a number."""
    return int(ctypes.CDLL(None).strtol(os.fsencode(text), None, 0))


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
