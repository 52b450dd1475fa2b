"""The folder of tuning results and verdicts. Nothing that is wrong with it may stop a job."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import filelock

from topocomm import config
from topocomm.documents import Field
from topocomm.errors import ArgumentError
from topocomm.files import remove_drafts, replace_file
from topocomm.version import VERSION

Content = TypeVar("Content")

_MAX_FILE_BYTES = 16 << 20
_LOCK_SECONDS = 1.0

# What this process could not write, so that it does not measure the same thing again.
_unsaved: dict[Path, str] = {}
_warned: set[Path] = set()


class Entry(Generic[Content]):
    """The one file of a format that belongs to a key. `parse` raises `ArgumentError` for a document that is wrong."""

    def __init__(self, kind: str, version: int, key: Mapping[str, Any], parse: Callable[[Field], Content]) -> None:
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:20]
        self.path, self.key = config.cache_folder() / f"{kind}-{digest}.json", json.loads(json.dumps(key))
        self._format, self._version, self._parse = f"topocomm.{kind}", version, parse
        self._is_newer = False

    def read(self) -> Content | None:
        try:
            root = Field.parse(_unsaved.get(self.path) or _text_of(self.path), ArgumentError)
            self._is_newer = type(root["version"].value) is int and root["version"].value > self._version
            root.check_format(self._format, self._version)
            if root["key"].value != self.key:
                raise ArgumentError("It is of another machine or set-up.")
            return self._parse(root)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            self._warn_once("%s is ignored. %s", self.path, getattr(error, "strerror", None) or error)
            return None

    def update(self, change: Callable[[Content | None], Mapping[str, Any]]) -> str | None:
        """Replaces the file by what `change` makes of its content. Returns why that was kept in memory only, if so."""
        with _locked(self.path.parent):
            text = json.dumps(self.document(change(self.read())), indent=1) + "\n"
            try:
                if self._is_newer:
                    raise OSError(0, "a later release has written it")
                remove_drafts(self.path.parent, self.path.name)
                replace_file(self.path, text.encode())
            except OSError as error:
                _unsaved[self.path] = text
                problem = f"{self.path} cannot be written: {error.strerror}. Set TOPOCOMM_CACHE_DIR to another folder."
                self._warn_once("%s", problem)
                return problem
        _unsaved.pop(self.path, None)
        return None

    def document(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        head = {"format": self._format, "version": self._version, "origin": "measured", "topocomm": VERSION}
        return {**head, "key": self.key, **fields}

    def _warn_once(self, *message: Any) -> None:
        if self.path not in _warned:
            _warned.add(self.path)
            config.logger().warning(*message)


def stored_keys(kind: str) -> Iterator[dict[str, Any]]:
    """The key of each file of this kind, the latest first. This is for a reader that knows only a part of a key."""
    found = []
    for path in config.cache_folder().glob(f"{kind}-*.json"):
        with suppress(OSError, ValueError):
            if isinstance(key := Field.parse(_text_of(path), ArgumentError)["key"].value, dict):
                found.append((path.stat().st_mtime, key))
    return (key for _, key in sorted(found, key=lambda each: -each[0]))


def _text_of(path: Path) -> str:
    # Without blocking, in case it is a pipe.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return (file.read(_MAX_FILE_BYTES) or b"").decode("utf-8-sig")


@contextmanager
def _locked(where: Path) -> Iterator[None]:
    """Keeps writers from losing each other's results. Without the lock a file is still whole, so it is optional."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(where / "lock", _LOCK_SECONDS, mode=0o666, poll_interval=0.002))
        yield
