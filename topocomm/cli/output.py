"""Writes results to the terminal or to a file."""

import io
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from topocomm.errors import ArgumentError
from topocomm.files import replace_file

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.text import Text

_SIMPLE_LIST = re.compile(r"\[\n\s+((?:[^\[\]{}\n]+\n\s+)*?[^\[\]{}\n]+)\n\s*\]")
_FILE_WIDTH = 120


def as_json(document: dict[str, Any]) -> str:
    """Indented JSON, with each list of plain values on one line, so that a matrix looks like one."""
    text = json.dumps(document, indent=2, allow_nan=False)
    return _SIMPLE_LIST.sub(lambda match: "[" + re.sub(r"\n\s+", " ", match[1]) + "]", text) + "\n"


def table(headings: Sequence[str], rows: "Iterable[Sequence[str | Text]]", right: bool = False) -> "RenderableType":
    """A table that fits the terminal. Columns of figures are set flush right, or with `right` all but the first."""
    from topocomm.cli.drawing.tables import Blocks

    return Blocks(headings, rows, right)


def width(path: str | None = None) -> int:
    """The columns to fill: COLUMNS, or else the terminal's, or else a fixed number for a pipe or a file."""
    if path not in (None, "-") and "COLUMNS" not in os.environ:
        return _FILE_WIDTH
    return shutil.get_terminal_size((_FILE_WIDTH, 0)).columns


def show(parts: "Iterable[RenderableType]", path: str | None = None) -> None:
    write(rendered(parts, width(path), io.StringIO() if path else sys.stdout), path)


def rendered(parts: "Iterable[RenderableType]", columns: int, file: IO[str] | None = None) -> str:
    """Text and tables within so many columns, in the colours that `file` shows. Strings are never taken for markup."""
    from rich.console import Console

    # Without a height, rich gives a dumb terminal 80 columns whatever the width.
    console = Console(file=file or io.StringIO(), width=columns, height=25, markup=False, emoji=False, highlight=False)
    with console.capture() as captured:
        for part in parts:
            console.print(part)
    return "".join(line.rstrip() + "\n" for line in captured.get().splitlines())


def write(text: str, path: str | None) -> None:
    """Writes to standard output, or to a file, which appears whole or not at all."""
    if path is None or path == "-":
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_text(text, encoding="utf-8")  # A pipe or a device cannot be replaced.
        else:
            replace_file(Path(path).resolve(), text.encode())
    except OSError as error:
        raise ArgumentError(f"Cannot write {path!r}: {error.strerror}.") from None


def check_writable(path: str) -> None:
    """Raises if the file cannot be written, so that a long run fails at its start."""
    is_writable = not os.path.isdir(path) and os.access(path if os.path.exists(path) else Path(path).parent, os.W_OK)
    if path != "-" and not is_writable:
        raise ArgumentError(f"Cannot write {path!r}: it is a folder, or its folder is missing or read-only.")
