"""The helper's two sockets to one rank of the program, whose messages core/helper.h describes."""

import ctypes
import select
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from topocomm.config import logger
from topocomm.core.structs import c
from topocomm.errors import DeviceError, PeerLostError
from topocomm.runtime.cuda.resources import Resources

_LONG_SECONDS, _LONGEST_SECONDS = 30.0, 1800.0


class ProgramLeftError(PeerLostError):
    """The program has ended, or has given the communicator up."""

    # The class by which the other ranks know it.
    kind = PeerLostError.__name__


class Program:
    """`resources` are taken in the program's process."""

    def __init__(self, questions: int, orders: int) -> None:
        self._questions, self._orders = socket.socket(fileno=questions), socket.socket(fileno=orders)
        self._ordering, self.resources = threading.Lock(), Resources(self._carry_out)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._questions.close()
        self._orders.close()

    def wait(self, seconds: float, others: Sequence[socket.socket]) -> tuple[bool, bool]:
        """Whether the program has asked something, and whether one of the other sockets is readable."""
        watcher = select.poll()
        for each in (self._questions, *others):
            watcher.register(each, select.POLLIN)
        ready = {number for number, _ in watcher.poll(seconds * 1e3)}
        return self._questions.fileno() in ready, bool(ready - {self._questions.fileno()})

    def question(self) -> Any:
        """It waits for as long as the program lives, since NCCL's own start has no deadline."""
        return c.Question.from_buffer_copy(self.data(ctypes.sizeof(c.Question)))

    def data(self, nbytes: int) -> bytes:
        return _exactly(self._questions, nbytes)

    def answer(self, text: str = "", **fields: int | None) -> None:
        encoded = text.encode(errors="replace")[: c.ANSWER_BYTES - 1]
        with suppress(OSError):
            self._questions.sendall(c.Answer(text=encoded, **fields), socket.MSG_NOSIGNAL)

    def map(self, file: int, nbytes: int) -> int:
        """Returns the address at which the program has mapped it."""
        return self._with_file(c.Order(c.SHARE_FILE, bytes=nbytes), file)

    def keep(self, file: int) -> int:
        """Returns the program's descriptor of it."""
        return self._with_file(c.Order(c.KEEP_FILE), file) - 1

    def drop_files(self) -> None:
        self._carry_out(c.Order(c.ALLOW_UNMAP), b"")

    def set_variable(self, name: str, value: str) -> None:
        self._carry_out(c.Order(c.SET_VARIABLE), f"{name}={value}".encode())

    def _with_file(self, order: Any, file: int) -> int:
        self._carry_out(order, b"", [file])
        if not order.result:
            raise DeviceError("The program cannot map shared memory. Raise `ulimit -n` and `-v`.")
        return int(order.result)

    def _carry_out(self, order: Any, data: bytes, files: Sequence[int] = ()) -> None:
        with self._ordering:
            try:
                socket.send_fds(self._orders, [bytes(c.SentOrder(order, len(data)))], files, socket.MSG_NOSIGNAL)
                self._orders.sendall(data, socket.MSG_NOSIGNAL)
            except OSError:
                raise ProgramLeftError("The program has ended.") from None
            self._await_order(order)
            done = _exactly(self._orders, ctypes.sizeof(c.SentOrder))
        ctypes.memmove(ctypes.addressof(order), done, ctypes.sizeof(order))

    def _await_order(self, order: Any) -> None:
        (watcher := select.poll()).register(self._orders, select.POLLIN)
        if watcher.poll(_LONG_SECONDS * 1e3):
            return
        if order.action in (c.LOAD_MODULE, c.GET_FUNCTION):
            logger().warning(
                "Loading a kernel has waited %g s for the earlier work on cuda:%d. If that is a receive whose sender "
                "waits for this call, make one such call before the receive.",
                _LONG_SECONDS,
                order.device,
            )
        if not watcher.poll(_LONGEST_SECONDS * 1e3):
            self._orders.shutdown(socket.SHUT_RDWR)
            raise DeviceError(f"CUDA has not answered on cuda:{order.device} within {_LONGEST_SECONDS:g} s.")


def _exactly(link: socket.socket, nbytes: int) -> bytes:
    with suppress(OSError):
        if len(data := link.recv(nbytes, socket.MSG_WAITALL)) == nbytes:
            return data
    raise ProgramLeftError("The program has ended.")
