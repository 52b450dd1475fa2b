"""Several machines on one: network namespaces, each with a cable to one switch. Each calls its cable `wire`."""

import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pytest

from tests.support.commands import ROOT


def _ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Machine(NamedTuple):
    name: str
    address: str

    @property
    def prefix(self):
        return ("ip", "netns", "exec", self.name)

    def start(self, command, **variables):
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        return subprocess.Popen([*self.prefix, *map(str, command)], env=environment, cwd=ROOT, stdout=subprocess.PIPE)

    def set_cable(self, state):
        _ip("-n", self.name, "link", "set", "wire", state)

    def bytes_sent(self):
        return int(_ip(*self.prefix[1:], "cat", "/sys/class/net/wire/statistics/tx_bytes"))


@contextmanager
def machines(count):
    switch, *names = (f"topocomm-{secrets.token_hex(4)}" for _ in range(1 + count))
    found = [Machine(name, f"10.213.0.{number}") for number, name in enumerate(names, 1)]
    with ExitStack() as undo:
        try:
            for name in (switch, *names):
                _ip("netns", "add", name)
                undo.callback(_ip, "netns", "delete", name)
            _ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for number, (name, address) in enumerate(found):
            _ip("-n", switch, "link", "add", port := f"port{number}", "type", "veth", "peer", "wire", "netns", name)
            _ip("-n", switch, "link", "set", port, "master", "switch", "up")
            _ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                _ip("-n", name, "link", "set", link, "up")
        yield found
