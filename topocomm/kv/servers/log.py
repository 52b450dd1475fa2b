"""A store's state on a server's disk: one file with a snapshot, and then every request that has changed something.

Both are made of records that the server replays. docs/formats.md has the format.
"""

import hashlib
import mmap
import os
import shlex
import struct
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import filelock
import numpy as np
import xxhash

from topocomm import config, files
from topocomm.documents import Field
from topocomm.errors import CheckpointError
from topocomm.kv.cluster import DEFAULT_NAMESPACE
from topocomm.kv.servers import messages
from topocomm.kv.servers.messages import Message
from topocomm.text import format_size

FORMAT, VERSION = "topocomm.server-log", 2
_LENGTHS, _CHECKSUM = struct.Struct("<QQ"), struct.Struct("<Q")
_END_OF_SNAPSHOT = {"end_of_snapshot": True}
# Replaying a record takes about as long as replaying so many bytes. The log is rewritten when replay gets slow.
_RECORD_COST, LEAST_COST_TO_REWRITE = 64 << 10, 1 << 30
_REPAIR_SECONDS = 10.0


class Folder:
    """The `--state` of one server."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            made = [each for each in (path.absolute(), *path.absolute().parents) if not each.exists()]
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            for each in made:
                files.flush_folder(each.parent)
            self._lock = filelock.FileLock(path / "lock", timeout=2, thread_local=False)
            self._lock.acquire()
            files.remove_drafts(path)
        except filelock.Timeout:
            raise CheckpointError(f"Another server is using {str(path)!r}. Give each server its own folder.") from None
        except OSError as error:
            raise CheckpointError(f"Cannot use {str(path)!r} for the state: {error.strerror}.") from None

    def logs(self) -> list["Log"]:
        return [Log(each) for name in ("log", "log-" + "[0-9a-f]" * 16) for each in sorted(self._path.glob(name))]

    def new_log(self, namespace: str) -> "Log":
        """Its file is made with the first record."""
        name = "log" if namespace == DEFAULT_NAMESPACE else f"log-{hashlib.sha256(namespace.encode()).hexdigest()[:16]}"
        return Log(self._path / name, namespace)


class Log:
    """One thread at a time may use it, but any number may `flush` meanwhile. `written` counts the records so far."""

    def __init__(self, path: Path, namespace: str = DEFAULT_NAMESPACE) -> None:
        self._path, self.namespace, self.version = path, namespace, VERSION
        self._file, self._end, self._cost, self._cost_to_rewrite = -1, 0, 0, LEAST_COST_TO_REWRITE
        self.written, self._flushed, self._flushing = 0, 0, threading.Lock()
        # Records that a full disk has not taken yet, and why it has not.
        self._backlog, self._why_behind = deque[Message](), ""
        # After a flush has failed, nobody knows what the file holds, and only a new one helps.
        self._failure, self._next_repair = "", 0.0

    @property
    def is_due_for_rewrite(self) -> bool:
        return time.monotonic() > self._next_repair if self._failure else self._cost > self._cost_to_rewrite

    def replay(self) -> Iterator[Message]:
        """Every record. From the first on, `namespace` and `version` are the file's."""
        has_snapshot = False
        try:
            with self._path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                while message := _read(file, size):
                    is_first, self._cost = not self._end, self._cost + file.tell() - self._end + _RECORD_COST
                    self._end = file.tell()
                    if is_first:
                        self.version = Field(message.header, "", CheckpointError).check_format(FORMAT, VERSION)
                        self.namespace = message.header.get("namespace", DEFAULT_NAMESPACE)
                    elif message.header == _END_OF_SNAPSHOT:
                        has_snapshot, self._cost_to_rewrite = True, LEAST_COST_TO_REWRITE + 3 * self._cost
                    else:
                        yield message
                if not has_snapshot or (self._end < size and not _is_torn(file, self._end, size)):
                    raise self._damage(has_snapshot)
            if self._end < size:
                text = "The last record of %r is cut short, as by a crash while it was written. Its %s are dropped."
                config.logger().warning(text, str(self._path), format_size(size - self._end))
            self._file = os.open(self._path, os.O_WRONLY)
            os.ftruncate(self._file, self._end)
            # A killed server may have left records that it had not flushed, and workers will now rely on them.
            os.fdatasync(self._file)
        except OSError as error:
            raise CheckpointError(f"Cannot use {str(self._path)!r}: {error.strerror}.") from None

    def append(self, message: Message, may_wait: bool) -> None:
        """Writes a record, which then outlasts this process. On a full disk, one that `may_wait` is kept for later."""
        try:
            if self._file < 0:
                may_wait = False
                self.rewrite(())
            while self._backlog:
                self._append(self._backlog[0])
                self._backlog.popleft()
            self._append(message)
        except OSError as error:
            self._why_behind = f"Cannot write {str(self._path)!r}: {error.strerror}."
            if not may_wait:
                raise CheckpointError(f"{self._why_behind} Nothing was changed.") from None
            self._backlog.append(message)

    def flush(self, written: int) -> str | None:
        """Makes the first so many records outlast a power cut. Returns why not all have, if so.

        Whoever comes while the disk is busy waits, and the next flush serves them all.
        """
        with self._flushing:
            if self._flushed < written and self._file >= 0 and not self._failure:
                try:
                    written = self.written
                    os.fdatasync(self._file)
                    self._flushed = written
                except OSError as error:
                    self._failure = error.strerror or "it failed"
            if self._failure:
                return f"Cannot flush {str(self._path)!r}: {self._failure}."
        return self._why_behind if self._backlog else None

    def rewrite(self, snapshot: Iterable[Message]) -> None:
        """Replaces the log, whole or not at all."""
        end, cost = 0, 0
        # If it fails, the next try waits.
        self._cost_to_rewrite, self._next_repair = (
            self._cost + LEAST_COST_TO_REWRITE,
            time.monotonic() + _REPAIR_SECONDS,
        )
        first = Message({"format": FORMAT, "version": VERSION, "namespace": self.namespace})
        with ExitStack() as stack:
            with files.replacing(self._path, 0o600) as file:
                stack.callback(os.close, draft := os.dup(file.fileno()))
                for message in chain([first], snapshot, [Message(_END_OF_SNAPSHOT)]):
                    end, cost = _write(draft, end, message), cost + _RECORD_COST
                os.fdatasync(draft)
                stack.enter_context(self._flushing)
            self._failure = "its folder was not flushed"
            self._file = os.dup(draft) if self._file < 0 else os.dup2(draft, self._file, inheritable=False)
            self._end, self._cost, self.version = end, cost + end, VERSION
            self._cost_to_rewrite = LEAST_COST_TO_REWRITE + 3 * self._cost
            self._backlog.clear()
            files.flush_folder(self._path.parent)
            self._flushed, self._failure = self.written, ""

    def remove(self) -> None:
        try:
            self._path.unlink(missing_ok=True)
        except OSError as error:
            raise CheckpointError(f"Cannot remove {str(self._path)!r}: {error.strerror}.") from None
        with self._flushing:
            if self._file >= 0:
                os.close(self._file)
            self._file, self._cost, self._failure = -1, 0, ""
        self._backlog.clear()
        with suppress(OSError):
            files.flush_folder(self._path.parent)

    def _append(self, message: Message) -> None:
        if self._failure:
            raise OSError(0, self._failure)
        try:
            end = _write(self._file, self._end, message)
        except BaseException:
            try:
                os.ftruncate(self._file, self._end)
            except OSError as error:
                self._failure = error.strerror or "it failed"
            raise
        self._end, self._cost, self.written = end, self._cost + end - self._end + _RECORD_COST, self.written + 1

    def _damage(self, has_snapshot: bool) -> CheckpointError:
        path = shlex.quote(str(self._path))
        cut = f" If the store has no other server, `truncate -s {self._end} {path}` keeps all before the damage."
        return CheckpointError(
            f"{path}, which has the store {self.namespace!r}, is damaged at byte {self._end:,}. Move that file away, "
            f"start the server again, and load a checkpoint in a job with resume=False.{cut * has_snapshot}"
        )


def _length(file: BinaryIO) -> tuple[int, int, int]:
    """Of the record at the file's position: the bytes of its envelope and its data, and its end."""
    envelope_bytes, data_bytes = _LENGTHS.unpack(file.read(_LENGTHS.size).ljust(_LENGTHS.size, b"\xff"))
    return envelope_bytes, data_bytes, file.tell() + envelope_bytes + data_bytes + _CHECKSUM.size


def _read(file: BinaryIO, size: int) -> Message | None:
    """None if there is no whole record here."""
    envelope_bytes, data_bytes, end = _length(file)
    if end > size:
        return None
    envelope, data = file.read(envelope_bytes), np.frombuffer(file.read(data_bytes), np.uint8)
    digest = xxhash.xxh3_64(envelope)
    digest.update(data.data)
    if _CHECKSUM.pack(digest.intdigest()) != file.read(_CHECKSUM.size):
        return None
    header, arrays = messages.unpack(envelope, iter([data]))
    return Message(header, list(arrays))


def _is_torn(file: BinaryIO, start: int, size: int) -> bool:
    """Whether the bad record at `start` is the last, and its end was never written."""
    with mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) as contents:
        file.seek(start)
        envelope_bytes, _, end = _length(file)
        if (end <= size and contents[end - 1]) or (end < size and envelope_bytes):
            return False
        # Its lengths may be what is damaged, so they do not tell where the next one starts.
        found = start + _LENGTHS.size
        while (found := contents.find(messages.ENVELOPE_START, found + 1)) >= 0:
            file.seek(found - _LENGTHS.size)
            if _read(file, size):
                return False
    return True


def _write(file: int, start: int, message: Message) -> int:
    """Writes a record there, and returns its end."""
    envelope, pieces = messages.pack(message)
    padded = [each for piece in pieces for each in (piece.data, bytes(-len(piece) % 8)) if len(each)]
    digest = xxhash.xxh3_64(envelope)

    def parts() -> Iterator[bytes | memoryview]:
        yield _LENGTHS.pack(len(envelope), sum(map(len, padded))) + envelope
        for each in padded:
            digest.update(each)
            yield each
        yield _CHECKSUM.pack(digest.intdigest())

    for part in (memoryview(each) for each in parts()):
        while part:
            written = os.pwrite(file, part, start)
            part, start = part[written:], start + written
    return start
