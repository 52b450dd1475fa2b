"""A checkpoint: one safetensors file, replaced atomically, with a checksum. docs/formats.md has the format.

It is written here and not by the safetensors library, which needs every tensor in memory at once.
"""

import hashlib
import json
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from topocomm import files
from topocomm.documents import Field
from topocomm.errors import CheckpointError, TopocommError
from topocomm.kv.keys import ID, LAST_PUSH, MOST_KEYS, RESIDUALS, STATES, VALUES, Array, Key, Spec
from topocomm.kv.rules import Rules
from topocomm.runtime.arithmetic import DType

FORMAT, VERSION = "topocomm.checkpoint", 3
CHUNK_BYTES = 16 << 20
# The plane that stands for a table's ids.
IDS = -1
_START = b'{"__metadata__": {"sha256": "'
# The safetensors library reads no longer header.
_DIGITS, _MOST_HEADER_BYTES = 64, 100_000_000
_ALIGNMENT = 64
# Not every build of Python has a name for it.


class Saved(NamedTuple):
    """A key in a checkpoint. `planes` has the name of each plane that is saved, apart from the residuals."""

    spec: Spec
    planes: dict[int, str]
    step: int = 0
    rows: int = 0
    pushes: int = 0
    residuals: int = 0

    @property
    def parts(self) -> dict[int, str]:
        """The name of each of its tensors."""
        residuals = {RESIDUALS + slot: f"residual{slot}" for slot in range(self.residuals)}
        return {**({IDS: "ids"} if self.spec.is_table else {}), **self.planes, **residuals}

    def name(self, part: str) -> str:
        key = self.spec.key
        return f"{'#' * (isinstance(key, int) or key.startswith('#'))}{key}/{part}"

    def type_and_shape(self, plane: int) -> tuple[DType, tuple[int, ...]]:
        spec = self.spec
        if plane in (IDS, LAST_PUSH):
            return ID, (self.rows,)
        return spec.row_of(plane)[0], (self.rows, *spec.shape) if spec.is_table else spec.shape


class Manifest(NamedTuple):
    """What a file has. One without values holds only the optimizer's states, and with `sets_optimizer` its settings."""

    rules: Rules
    keys: list[Saved]
    metadata: dict[str, Any]
    has_values: bool = True
    sets_optimizer: bool = True
    # The `dist_async` worker that has written it, and the checksum of a file that has been read.
    saved_by: str | None = None
    checksum: str = ""
    version: int = VERSION
    # While it is being made: the only keys that it takes.
    only: Collection[Key] | None = None

    @classmethod
    def parse(cls, text: str) -> "Manifest":
        root = Field.parse(text, CheckpointError)
        version, rules = root.check_format(FORMAT, VERSION), Rules.parse(root)
        has_values, sets_optimizer = (version == 1 or root[name].flag() for name in ("has_values", "sets_optimizer"))
        metadata, saved_by = dict(root["metadata"].value or {}), root["saved_by"].optional(Field.text)
        manifest = cls(rules, [], metadata, has_values, sets_optimizer, saved_by, version=version)
        for each in root["keys"].elements(MOST_KEYS):
            planes = manifest.planes_of(spec := Spec.parse(each["spec"]))
            if version == 1:
                planes.pop(LAST_PUSH, None)
            counts = (each[name].optional(lambda count: count.integer(0, 2**62)) or 0 for name in Saved._fields[2:])
            manifest.keys.append(Saved(spec, planes, *counts))
        return manifest

    def planes_of(self, spec: Spec) -> dict[int, str]:
        states = dict(zip(STATES, self.rules.of(spec.key).states * spec.is_float, strict=False))
        return (
            {VALUES: "value", **states, **({LAST_PUSH: "last_push"} if spec.is_table else {})}
            if self.has_values
            else states
        )

    def add(self, spec: Spec, step: int, rows: int = 0, pushes: int = 0, residuals: int = 0) -> None:
        rows, pushes = (rows, pushes) if spec.is_table else (0, 0)
        if self.only is None or spec.key in self.only:
            self.keys.append(Saved(spec, self.planes_of(spec), step, rows, pushes, residuals * self.has_values))

    def tensors(self) -> list[tuple[Saved, int]]:
        """Each key with each plane, in the file's order. safetensors allows no gaps, so wide types first align all."""
        found = [(saved, plane) for saved in self.keys for plane in saved.parts]
        return (
            found if self.version < 3 else sorted(found, key=lambda each: -each[0].type_and_shape(each[1])[0].itemsize)
        )

    def text(self) -> str:
        keys = [
            {
                "spec": each.spec.to_dict(),
                **{name: count for name, count in zip(Saved._fields[2:], each[2:], strict=True) if count},
            }
            for each in self.keys
        ]
        flags = {"has_values": self.has_values, "sets_optimizer": self.sets_optimizer, "saved_by": self.saved_by}
        found = {"format": FORMAT, "version": VERSION, **flags, **self.rules.to_dict(), "metadata": self.metadata}
        return json.dumps(found | {"keys": keys}, separators=(",", ":"))


def _tensors(manifest: Manifest) -> dict[str, Any]:
    """The header's entry for each tensor. safetensors has no complex128, so complex numbers have one more axis."""
    found, end = {}, 0
    for saved, plane in manifest.tensors():
        dtype, shape = saved.type_and_shape(plane)
        halves = 2 if dtype.kind == "c" else 1
        sized = f"{dtype.kind.replace('c', 'f').upper()}{8 * dtype.itemsize // halves}"
        entry = {"dtype": {"b": "BOOL", "V": "BF16"}.get(dtype.kind, sized), "shape": [*shape, *[2] * (halves - 1)]}
        offsets = [end, end := end + math.prod(shape) * dtype.itemsize]
        found[saved.name(saved.parts[plane])] = entry | {"data_offsets": offsets}
    return found


def contents(manifest: Manifest, chunks_of: Callable[[Saved, int], Iterable[Array]]) -> Iterator[Any]:
    """The bytes of the file, with zeros for its checksum. It raises at once if no reader would take the file."""
    try:
        text, tensors = (
            json.dumps(manifest.text()),
            json.dumps(_tensors(manifest), separators=(",", ":"), ensure_ascii=False),
        )
        rest = f'{"0" * _DIGITS}", "topocomm": {text}}}{"," * (tensors != "{}")}{tensors[1:]}'.encode()
    except ValueError as error:
        raise CheckpointError(f"A key cannot be written to a checkpoint: {error}. Nothing was written.") from None
    header = _START + rest + b" " * (-(len(_START) + len(rest) + 8) % _ALIGNMENT)
    if len(header) > _MOST_HEADER_BYTES:
        raise CheckpointError(
            f"The list of {len(manifest.keys):,} keys would take {len(header):,} bytes, and safetensors reads at most "
            f"{_MOST_HEADER_BYTES:,}. Use fewer keys or shorter names. Nothing was written."
        )
    chunks = (each for tensor in manifest.tensors() for each in chunks_of(*tensor))
    data = (np.ascontiguousarray(each).reshape(-1).view(np.uint8) for each in chunks)
    return chain([len(header).to_bytes(8, "little") + header], data)


def write(path: str, chunks: Iterator[Any]) -> None:
    target = Path(path).resolve()
    digest = hashlib.sha256()
    try:
        if target.exists() and not target.is_file():
            raise CheckpointError(f"Cannot write {path!r}: it is not a file.")
        with files.replacing(target) as file:
            for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
            file.seek(8 + len(_START))
            file.write(digest.hexdigest().encode())
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            files.flush_folder(target.parent)
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {path!r}: {error.strerror}. Any earlier checkpoint there is whole."
        ) from None


class Reader:
    """A checkpoint that is open for reading. Opening it checks all of the file."""

    def __init__(self, path: str) -> None:
        self._path = path
        with ExitStack() as stack:
            try:
                if Path(path).exists() and not Path(path).is_file():
                    raise CheckpointError("It is not a file.")
                self._file = stack.enter_context(open(path, "rb"))
                self._check()
            except (OSError, TopocommError) as error:
                why = f"{error.strerror}." if isinstance(error, OSError) and error.strerror else error
                raise CheckpointError(f"Cannot load {path!r}: {why} The store is unchanged.") from None
            stack.pop_all()

    def fetch(self, saved: Saved, plane: int, first: int, count: int) -> Array:
        """So many elements of a tensor, from the element `first`."""
        out, name = np.empty(count, saved.type_and_shape(plane)[0]), saved.name(saved.parts[plane])
        self._file.seek(self._data + self._tensors[name]["data_offsets"][0] + first * out.itemsize)
        if self._file.readinto(out.view(np.uint8).data) != out.nbytes:
            raise CheckpointError(f"Cannot load {self._path!r}: it was cut short while it was being read.")
        return out

    def close(self) -> None:
        self._file.close()

    def _check(self) -> None:
        file = self._file
        length = file.read(8)
        # Version 1 was written with headers of any length.
        header = file.read(min(int.from_bytes(length, "little"), os.fstat(file.fileno()).st_size, 1 << 30))
        if not header.startswith(_START):
            raise CheckpointError("It is damaged, or not a checkpoint of topocomm's.")
        checksum = header[len(_START) :][:_DIGITS].decode(errors="replace")
        digest = hashlib.sha256(length + _START + b"0" * _DIGITS + header[len(_START) + _DIGITS :])
        if hashlib.file_digest(file, lambda: digest).hexdigest() != checksum:
            raise CheckpointError("It is damaged or cut short: its checksum does not match.")
        root = Field.parse(header.decode(errors="replace"), CheckpointError)
        self.text, self._data = root["__metadata__"]["topocomm"].text(), 8 + len(header)
        self.manifest = Manifest.parse(self.text)._replace(checksum=checksum)
        self._tensors = _tensors(self.manifest)
        end = self._data + max((each["data_offsets"][1] for each in self._tensors.values()), default=0)
        if any(root[name].value != each for name, each in self._tensors.items()) or end != file.tell():
            raise CheckpointError("Its tensors are not those that it lists.")


# Takes a key, one of its planes, and the first element and the number of them.
Fetch = Callable[[Saved, int, int, int], Array]


def batches(saved: Saved, fetch: Fetch, most_rows: int = 2**62) -> Iterator[tuple[Array | None, dict[int, Array]]]:
    """A saved key's planes, without its residuals: a dense key's at once, and a table's in batches, with their ids."""
    spec = saved.spec
    if not spec.is_table:
        yield None, {plane: fetch(saved, plane, 0, spec.size) for plane in saved.planes}
    for first in range(0, saved.rows, step := min(most_rows, rows_per_chunk(spec))):
        rows, widths = min(step, saved.rows - first), {plane: spec.row_of(plane)[1] for plane in saved.planes}
        planes = {
            plane: fetch(saved, plane, first * width, rows * width).reshape(rows, width)
            for plane, width in widths.items()
        }
        yield fetch(saved, IDS, first, rows), planes


def residuals(saved: Saved, fetch: Fetch) -> Iterator[Array]:
    return (fetch(saved, RESIDUALS + slot, 0, saved.spec.size) for slot in range(saved.residuals))


def rows_per_chunk(spec: Spec) -> int:
    return 1 + CHUNK_BYTES // (8 * max(1, spec.size))
