"""Takes a rank through the two steps around NCCL's making of its communicator: signing in, and joining."""

import hashlib
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from typing import Any

from topocomm import config
from topocomm.bootstrap.unix import UnixBootstrap
from topocomm.config import Config, logger
from topocomm.errors import DeviceError, PeerLostError, TopocommError
from topocomm.integrations.nccl.program import Program
from topocomm.integrations.nccl.roster import Roster
from topocomm.setup import behind_nccl
from topocomm.setup.behind_nccl import Findings, Place
from topocomm.tuning import nccl_settings

_LEAST_SET_UP_SECONDS = 120.0
# NCCL has no deadline, and programs count on that: one rank may save a model or evaluate for hours.
_USUAL_TIMEOUT_SECONDS = 24 * 3600.0
_ELSEWHERE = "some rank is on another machine, or runs without topocomm"


class Start(ExitStack):
    """It signs in, and gives the program NCCL's settings if this is its first communicator."""

    def __init__(self, program: Program, question: Any) -> None:
        super().__init__()
        key = hashlib.sha256(bytes(question.id) + question.lineage.to_bytes(8)).hexdigest()
        self._roster = self.enter_context(Roster(f"nccl/{key}", question.rank, question.size))
        self._place = Place(question.device, question.bus_id.decode())
        self._has_own_context = question.has_own_context
        self._early: Findings | None = None
        self._problem: TopocommError | None = None
        if nccl_settings.in_force() is None:
            self._choose_settings(question)
        self._roster.settle()
        for name, value in config.marked_as_own(config.own_nccl_variables()).items():
            if (name, value) not in _exported:
                program.set_variable(name, value)
                _exported.add((name, value))

    def join(self, question: Any, stack: ExitStack) -> tuple[UnixBootstrap, Findings] | str:
        """The ranks' bootstrap, which the stack then has, and what they have found. Or why NCCL must make all calls."""
        if question.size == 1:
            return "the communicator has one rank"
        if not self._roster.has_all(question.size):
            if behind_nccl.is_job_on_one_machine():
                warn_of_fall_back("Some rank runs without topocomm. Give every rank the same variables.", question.rank)
            return _ELSEWHERE
        if self._problem:
            raise self._problem
        is_joining = True

        def check_roster() -> None:
            if is_joining and not self._roster.has_all(question.size):
                raise PeerLostError("Setting up: a rank has ended.")

        bootstrap = UnixBootstrap(self._roster.key, question.rank, question.size, _set_up_seconds(), None, check_roster)
        stack.enter_context(bootstrap)
        is_joining = False
        if self._has_own_context or question.device != self._place.ordinal:
            raise DeviceError("The program uses a CUDA context other than the primary one of its current device.")
        return bootstrap, behind_nccl.after_nccl(bootstrap, self._place, read_config(), self._early)

    def _choose_settings(self, question: Any) -> None:
        seconds = behind_nccl.patience(question.size, may_wait=question.may_wait)
        try:
            if seconds and self._roster.all_come_early(seconds, _set_up_seconds()):
                key = f"{self._roster.key}/before"
                with UnixBootstrap(key, question.rank, question.size, _set_up_seconds()) as bootstrap:
                    self._early = behind_nccl.before_nccl(bootstrap, self._place, read_config())
        except TopocommError as error:
            self._problem = error
        nccl_settings.apply(self._early.nccl if self._early else behind_nccl.safe_settings())


# The variables that the program has been given.
_exported: set[tuple[str, str]] = set()


def read_config() -> Config:
    timeout = None if config.variable("TOPOCOMM_TIMEOUT") else _USUAL_TIMEOUT_SECONDS
    return replace(Config.read(timeout=timeout), inherits_verdicts=True)


def read_config_leniently() -> Config:
    """For when every call goes to NCCL, maybe since a variable is wrong. A wish for determinism still stands."""
    with suppress(TopocommError):
        return read_config()
    is_deterministic = (config.variable("TOPOCOMM_DETERMINISTIC") or "0").lower() not in config.FALSE
    return Config("auto", "auto", is_deterministic, _USUAL_TIMEOUT_SECONDS, False, 0, True, None, {})


@cache
def refuse(text: str) -> None:
    logger().error("%s", text)


def warn_of_fall_back(problem: str, rank: int) -> None:
    """One rank speaks for all, and once in a job."""
    if rank == 0:
        _warn_once(problem)


@cache
def _warn_once(problem: str) -> None:
    logger().warning("warning: NCCL makes the calls. %s", problem)


@cache
def announce(text: str) -> None:
    if (config.variable("TOPOCOMM_LOG") or "").lower() != "warning":
        print(text, file=sys.stderr, flush=True)


def _set_up_seconds() -> float:
    with suppress(TopocommError):
        return max(_LEAST_SET_UP_SECONDS, Config.read().timeout)
    return _LEAST_SET_UP_SECONDS
