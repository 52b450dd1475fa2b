"""The memory that the helper shares with the program, which has it at another address, and with the peers."""

import ctypes
import fcntl
import os
import struct
from typing import Any

from topocomm.bootstrap.base import Bootstrap
from topocomm.bootstrap.shared_state import SharedState
from topocomm.core.structs import c, targets_of
from topocomm.errors import DeviceError
from topocomm.integrations.nccl.program import Program

# For a rank's prepared calls. Only the pages that are used take memory.
_ARENA_BYTES = 64 << 20
_F_OFD_SETLK = 37


class ProgramState(SharedState):
    """Once it is mapped, `address` is the program's, and `in_program` is the `State` that the program's core has."""

    _is_for_another_process = True

    def __init__(self, bootstrap: Bootstrap, program: Program) -> None:
        super().__init__(bootstrap)
        self._program = program
        self._logs_offset = self.reserve(self.process_count * ctypes.sizeof(c.CallLog))
        self._free = self.reserve(self.process_count * _ARENA_BYTES) + self.process * _ARENA_BYTES
        self._end = self._free + _ARENA_BYTES
        # Each original, which is kept so that its id stays its own, and the offset of its copy.
        self._placed: dict[int, tuple[Any, int]] = {}

    def map(self) -> None:
        super().map()
        self._own_address, self.address = self.address, self._program.map(self._file, self._nbytes)
        self.logs = (c.CallLog * self.process_count).from_address(self._own_address + self._logs_offset)
        self.logs_address = self.address + self._logs_offset
        # First, as pinning takes whole pages.
        ledger = self._take(ctypes.sizeof(c.Ledger))
        self.ledger, self.ledger_address = c.Ledger.from_address(self._own_address + ledger), self.address + ledger
        self.native.live_graphs = self._own_address + self._take(ctypes.sizeof(ctypes.c_int))
        self.place(self.native)
        self.in_program = self.copy_of(self.native)
        self.in_program.locks = self._program.keep(self.native.locks)
        for name in ("shared", "statuses", "last_call", "launch_lock", "live_graphs"):
            setattr(self.in_program, name, getattr(self.native, name) - self._own_address + self.address)

    def place(self, value: Any) -> int:
        """Gives the program a copy of a ctypes object, with all that it points to. Returns its address there."""
        if id(value) not in self._placed:
            self._placed[id(value)] = value, (offset := self._take(ctypes.sizeof(value)))
            ctypes.memmove(self._own_address + offset, ctypes.addressof(value), ctypes.sizeof(value))
            for at, target in targets_of(value).items():
                pointer = ctypes.c_void_p.from_address(self._own_address + offset + at)
                pointer.value = None if target is None else self.place(target)
        return int(self.address + self._placed[id(value)][1])

    def copy_of(self, value: Any) -> Any:
        """The program's copy, as it is now. None if it has none."""
        placed = self._placed.get(id(value))
        return placed and type(value).from_address(self._own_address + placed[1])

    def _take(self, nbytes: int) -> int:
        offset, self._free = self._free, self._free + -(-nbytes // c.GRAIN_BYTES) * c.GRAIN_BYTES
        if self._free > self._end:
            raise DeviceError("The communicator has made too many kinds of call.")
        return offset

    def _hold_lock(self, files: list[int]) -> None:
        """This kind of lock belongs to one opening of the file, so a helper can hold those of several ranks."""
        files.append(os.open(f"/proc/self/fd/{self.native.locks}", os.O_RDWR))
        fcntl.fcntl(files[-1], _F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, self.process, 1, 0))
