"""What the tests of links and paths have found. It holds until the machine is booted again."""

import hashlib
import json
import time
from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from topocomm.config import cache_folder
from topocomm.documents import Field
from topocomm.tuning import cache
from topocomm.tuning.cache import Entry
from topocomm.version import VERSION

_FORMAT_VERSION = 1
_KEPT_SECONDS = 90 * 86400
# Not every build of Python has a name for it.
_CLOCK_BOOTTIME = 7


class Outcome(StrEnum):
    OK = "ok"
    DROPS = "drops"
    CORRUPTS = "corrupts"
    HANGS = "hangs"
    # It reported an error, which may pass, as a lack of memory does.
    FAILS = "fails"
    # The test itself could not be made.
    UNTESTED = "untested"


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str = ""

    @property
    def is_lasting(self) -> bool:
        return self.outcome not in (Outcome.FAILS, Outcome.UNTESTED)

    def __str__(self) -> str:
        phrases = {
            Outcome.OK: "works",
            Outcome.DROPS: "delivers nothing",
            Outcome.CORRUPTS: "gives wrong data",
            Outcome.UNTESTED: "could not be tested",
        }
        return phrases.get(self.outcome, self.outcome) + f" ({self.detail})" * bool(self.detail)


OK = Verdict(Outcome.OK)


def link_name(source: str, target: str) -> str:
    """The name of a link in the cache, by its bus ids."""
    return f"link {source} to {target}"


def path_name(path: str, conditions: object) -> str:
    return f"path {path} {hashlib.sha256(json.dumps(conditions, sort_keys=True).encode()).hexdigest()[:16]}"


class Verdicts:
    def __init__(self, driver: str, models: Iterable[str]) -> None:
        key = {"boot": boot(), "driver": driver, "gpus": sorted(set(models)), "topocomm": VERSION}
        self._entry = Entry("verdicts", _FORMAT_VERSION, key, _parse)
        self.known = self._entry.read() or {}

    def store(self, found: Mapping[str, Verdict], forget_paths: bool = False) -> None:
        def merged(stored: dict[str, Verdict] | None) -> dict[str, object]:
            kept = {key: each for key, each in (stored or {}).items() if not (forget_paths and key.startswith("path"))}
            self.known = {name: each for name, each in {**kept, **found}.items() if each.is_lasting}
            return {"verdicts": {name: each._asdict() for name, each in self.known.items()}}

        self._entry.update(merged)
        remove_old("verdicts")


def of_this_boot(driver: str) -> dict[str, Verdict]:
    """The latest verdicts, whichever of the machine's models of GPU the job had."""
    own = {"boot": boot(), "driver": driver, "topocomm": VERSION}
    entries = (Entry("verdicts", _FORMAT_VERSION, key, _parse) for key in cache.stored_keys("verdicts"))
    return dict(ChainMap(*(each.read() or {} for each in entries if own.items() <= each.key.items())))


def remove_old(kind: str) -> None:
    """Every boot of every machine that shares the folder leaves a file."""
    with suppress(OSError):
        for path in cache_folder().glob(f"{kind}-*.json"):
            if time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()


def _parse(root: Field) -> dict[str, Verdict]:
    fields = {name: root["verdicts"][name] for name in root["verdicts"].names()}
    return {key: Verdict(each["outcome"].choice(list(Outcome)), each["detail"].text()) for key, each in fields.items()}


def boot() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"at {(time.time() - time.clock_gettime(_CLOCK_BOOTTIME)) // 60:.0f} minutes"
