"""The Pythons of conda-forge and uv are built for an old C library, and lack what Linux has gained since."""

import ast
import re

import pytest

from tests.support.commands import ROOT

# The names that Debian's Python has and conda-forge's builds of 3.11.0, 3.12 or 3.15 lack, and others of their age.
NOT_IN_EVERY_PYTHON = {
    "os": r"memfd_create|MFD_\w+|pidfd_\w+|P_PIDFD|PIDFD_\w+|eventfd\w*|EFD_\w+|timerfd_\w+|TFD_\w+|getrandom|GRND_\w+"
    r"|copy_file_range|statx|setns|RWF_\w+|O_TMPFILE|O_PATH|SEEK_DATA|SEEK_HOLE",
    "fcntl": r"F_(ADD|GET)_SEALS|F_SEAL_\w+|F_OFD_\w+|F_[GS]ETPIPE_SZ|FICLONE\w*",
    "mmap": r"MADV_(?!(NORMAL|RANDOM|SEQUENTIAL|WILLNEED|DONTNEED|REMOVE|DONTFORK|DOFORK)$)\w+",
    "resource": r"prlimit|RLIMIT_RTTIME",
    "select": r"EPOLLEXCLUSIVE",
    "signal": r"pidfd_send_signal",
    "socket": r"TCP_(USER_TIMEOUT|FASTOPEN|NOTSENT_LOWAT)|MSG_FASTOPEN|SO_INCOMING_\w+|IP_BIND_ADDRESS_NO_PORT"
    r"|IPPROTO_MPTCP|IPV6_(DONTFRAG|PATHMTU|RECVPATHMTU)|AF_(ALG|VSOCK|QIPCRTR)",
    "time": r"CLOCK_(BOOTTIME|TAI)",
}
# What glibc 2.17 lacks, for which conda's compiler builds. `syscall` reaches them.
NOT_IN_EVERY_C_LIBRARY = (
    r"\b(memfd_create|gettid|tgkill|getrandom|getentropy|getcpu|pidfd_\w+|copy_file_range|close_range|statx|mlock2"
    r"|reallocarray|explicit_bzero|strlc(py|at)|(pthread|sem)_\w*clock(wait|lock|join_np))\(|<threads\.h>"
)
FOLDERS = ("topocomm", "tools", "bench", "examples")


def names_from_modules(source):
    """Each `module.name`, however it was imported."""
    nodes = list(ast.walk(ast.parse(source)))
    modules = {each.asname: each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, each.name) for each in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield modules.get(node.value.id, node.value.id), node.attr


@pytest.mark.parametrize("folder", FOLDERS)
def test_nothing_is_used_that_some_builds_of_python_lack(folder):
    assert [
        f"{path.relative_to(ROOT)}: {module}.{name}"
        for path in (ROOT / folder).rglob("*.py")
        for module, name in names_from_modules(path.read_text())
        if re.fullmatch(NOT_IN_EVERY_PYTHON.get(module, ""), name)
    ] == []


def test_the_core_calls_nothing_that_an_old_c_library_lacks():
    sources = sorted((ROOT / "topocomm/core").rglob("*.[ch]"))
    assert sources
    assert [
        f"{path.name}: {use[0]}" for path in sources for use in re.finditer(NOT_IN_EVERY_C_LIBRARY, path.read_text())
    ] == []
