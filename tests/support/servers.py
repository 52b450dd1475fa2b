"""Real `topocomm serve` processes for the tests."""

import os
import select
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

from tests.support.commands import ROOT


class Server:
    """It comes back on the same port when it is started again."""

    def __init__(self, *flags, bind="127.0.0.1:0", env=None, prefix=(), waits=True, setup=""):
        self.flags, self.address, self._env, self._prefix = list(map(str, flags)), bind, env or {}, prefix
        self._program = f"{setup}\nfrom topocomm.cli import main; main()"
        self.start(waits)

    def start(self, waits=True):
        bind = ["--bind", self.address] if self.address else []
        command = [*self._prefix, sys.executable, "-c", self._program, "serve", *bind, *self.flags]
        self.process = subprocess.Popen(
            command, cwd=ROOT, env=os.environ | self._env, stdout=subprocess.PIPE, text=True
        )
        if waits:
            self.wait()

    def wait(self):
        assert select.select([self.process.stdout], [], [], 60)[0], "the server did not start"
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), line
        self.address = line.split()[-1]

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def restart(self, waits=True):
        self.kill()
        self.start(waits)


@contextmanager
def running(count, *flags, state=None, **keywords):
    """With `state`, each has a folder in that one."""
    servers = []
    try:
        for number in range(count):
            servers.append(
                Server(*flags, *(("--state", f"{state}/{number}") if state else ()), waits=False, **keywords)
            )
        for each in servers:
            each.wait()
        yield servers
    finally:
        for each in servers:
            each.kill()


class Relay:
    """Passes connections on to a server, and keeps what it has `seen`."""

    def __init__(self, address):
        self._door, self._sockets, self._silent, self.seen = socket.create_server(("127.0.0.1", 0)), [], set(), b""
        self.address = f"127.0.0.1:{self._door.getsockname()[1]}"
        threading.Thread(target=self._admit, args=[int(address.rpartition(":")[2])], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in (self._door, *self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def fall_silent(self):
        """On the connections so far."""
        self._silent.update(self._sockets)

    def _admit(self, port):
        with suppress(OSError):
            while True:
                self._sockets += (ends := (self._door.accept()[0], socket.create_connection(("127.0.0.1", port))))
                for each in (ends, ends[::-1]):
                    threading.Thread(target=self._carry, args=each, daemon=True).start()

    def _carry(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.seen += data
                if source not in self._silent:
                    target.sendall(data)


def addresses(servers):
    return [each.address for each in servers]


def variables(servers):
    return {"TOPOCOMM_KV_SERVERS": ",".join(addresses(servers))}
