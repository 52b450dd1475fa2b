"""What PTX's names and operands become in C++.

Every register is a local `u64` that holds its value's bits, and every expression has that type too.
"""

import re
import struct
from dataclasses import dataclass, field

from ..errors import VgpuError

_SPECIAL_REGISTERS = {
    **{f"%{name}.{axis}": f"thread.{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"},
    "%laneid": "thread.index % 32",
    "%warpid": "thread.index / 32",
    "%lanemask_lt": "(1u << thread.index % 32) - 1",
    "%globaltimer": "thread.nanoseconds()",
    "%clock64": "thread.nanoseconds()",
    "%clock": "thread.nanoseconds()",
    "WARP_SZ": "32",
}


@dataclass
class Frame:
    """What translating one function has found out about it."""

    registers: set[str] = field(default_factory=set)
    arrays: list[str] = field(default_factory=list)
    scopes: int = 0


@dataclass
class Scope:
    """One pair of braces. Inline assembly reuses names, so those of each scope get its number."""

    frame: Frame
    parent: "Scope | None" = None
    registers: set[str] = field(default_factory=set)
    labels: set[str] = field(default_factory=set)
    addresses: dict[str, str] = field(default_factory=dict)
    number: int = 0

    def nested(self) -> "Scope":
        self.frame.scopes += 1
        return Scope(self.frame, self, number=self.frame.scopes)

    def identifier(self, name: str) -> str:
        return f"s{self.number}_{name.replace('%', '$')}"

    def label(self, name: str) -> str:
        if name in self.labels:
            return self.identifier(name)
        return self._outer(name).label(name)

    def name(self, name: str) -> str:
        """A register, or the address of a variable."""
        if name in self.addresses:
            return self.addresses[name]
        if name in self.registers or re.sub(r"\d+$", "<>", name) in self.registers:
            self.frame.registers.add(self.identifier(name))
            return self.identifier(name)
        return self._outer(name).name(name)

    def is_variable(self, name: str) -> bool:
        return name in self.addresses or (self.parent is not None and self.parent.is_variable(name))

    def value(self, operand: str, kind: str = "") -> str:
        if (bits := literal_bits(operand, kind)) is not None:
            return f"{bits:#x}ul"
        if operand in _SPECIAL_REGISTERS:
            return f"u64({_SPECIAL_REGISTERS[operand]})"
        if operand.startswith("!"):
            return f"u64(!{self.name(operand[1:])})"
        base, _, offset = operand.partition("+")
        return f"({self.name(base)} + {self.value(offset)})" if offset else self.name(base)

    def assign(self, operand: str, expression: str) -> str:
        return f"{expression};" if operand == "_" else f"{self.name(operand)} = {expression};"

    def _outer(self, name: str) -> "Scope":
        if self.parent is None:
            raise VgpuError(f"{name} is not modelled")
        return self.parent


def literal_bits(text: str, kind: str = "") -> int | None:
    """The bits of a constant that is used as type `kind`, or None if the text is not a constant."""
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0|[1-9]\d*)U?", text):
        return int(text.rstrip("U"), 0) % 2**64
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        written = "f32" if text[1] in "fF" else "f64"
        if kind not in ("f32", "f64") or kind == written:
            return int(text[2:], 16)
        (number,) = struct.unpack(">f" if written == "f32" else ">d", bytes.fromhex(text[2:]))
    elif re.fullmatch(r"-?\d+\.\d*([eE]-?\d+)?", text):
        number = float(text)
    else:
        return None
    return int.from_bytes(struct.pack(">d" if kind == "f64" else ">f", number))
