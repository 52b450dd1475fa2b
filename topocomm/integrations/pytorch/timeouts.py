"""The time-out of each call of a process group."""

import time
from datetime import timedelta
from typing import Any

from topocomm import config


class Timeouts:
    """They are read from the original back end, since every way to change a group's time-out ends there."""

    def __init__(self, original: Any) -> None:
        self._options = original.options
        self._fixed = config.Config.read().timeout if config.variable("TOPOCOMM_TIMEOUT") else None
        self._extension, self._extended_until = 0.0, 0.0

    def seconds(self, milliseconds: int = -1) -> float:
        """`milliseconds` is the call's own time-out, if it is positive."""
        if milliseconds > 0:
            return milliseconds / 1000
        usual: float = self._fixed or self._options._timeout.total_seconds()
        if self._extension:
            self._extended_until = self._extended_until or time.monotonic() + self._extension
            if time.monotonic() > self._extended_until:
                self._extension = self._extended_until = 0
        return usual + self._extension

    def extend(self, extension: timedelta) -> None:
        """Lengthens the time-out of the next call, and of those that are made while the extension lasts."""
        self._extension, self._extended_until = self._extension + extension.total_seconds(), 0
