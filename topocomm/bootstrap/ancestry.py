"""What this process has inherited from those that started it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path


def environments() -> Iterator[Mapping[str, str]]:
    """The variables with which this process was started, then its parent's, and so on while they can be read."""
    folder = Path("/proc/self")
    with suppress(OSError):
        while True:
            entries = (each.partition("=") for each in os.fsdecode((folder / "environ").read_bytes()).split("\0"))
            yield {name: value.strip() for name, _, value in entries}
            folder = folder.with_name((folder / "stat").read_bytes().rpartition(b")")[2].split()[1].decode())


def is_typed_in_a_shell() -> bool:
    """An interactive shell leads its terminal's session, and gives each command a process group of its own."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return os.getpgrp() != os.getsid(0)
