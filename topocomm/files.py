"""Internal: writes a file so that readers find the old one or the new one, whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_O_TMPFILE = 0o20000000 | os.O_DIRECTORY


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A new file, which takes the place and the permissions of `path` if the block ends without an error."""
    # Not named after the process: containers that share a folder share their process ids too.
    draft = path.with_name(f".{path.name[:200]}.{secrets.token_hex(6)}.draft")
    with ExitStack() as stack:
        stack.callback(draft.unlink, missing_ok=True)
        try:
            # Without a name, a killed process leaves nothing behind. Not every file system has such files.
            made = os.open(path.parent, _O_TMPFILE | os.O_WRONLY, mode)
        except OSError:
            made = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        file = stack.enter_context(open(made, "wb"))
        with suppress(OSError):
            os.fchmod(made, path.stat().st_mode & 0o777)
        yield file
        file.flush()
        if not draft.exists():
            # With any descriptor, Python calls linkat, which follows the link.
            os.link(f"/proc/self/fd/{made}", draft, src_dir_fd=made)
        draft.replace(path)


def replace_file(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def remove_drafts(folder: Path, name: str = "*") -> None:
    """Those that a killed writer has left. Only for whoever has the sole right to write those files."""
    for draft in folder.glob(f".{name}.*.draft"):
        with suppress(OSError):
            draft.unlink()


def flush_folder(path: Path) -> None:
    """Makes the names of its files outlast a power cut."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
