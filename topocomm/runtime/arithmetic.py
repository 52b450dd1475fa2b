"""The types and ops, and the arithmetic that every engine uses for each combination."""

from functools import cache
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from topocomm.config import EXACT, WIRES
from topocomm.core import _native
from topocomm.errors import ArgumentError, ArgumentTypeError
from topocomm.schedule.program import Step
from topocomm.text import listing

DType = np.dtype[Any]

Op = Literal["sum", "avg", "min", "max", "prod"]
OPS: tuple[str, ...] = get_args(Op)
_SCALARS: dict[DType, str] = {
    np.dtype(np.bool_): "bool",
    **{np.dtype(f"{kind}{size}"): f"{kind}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)},
    np.dtype(np.float16): "f16",
    np.dtype(np.float32): "f32",
    np.dtype(np.float64): "f64",
    np.dtype(np.complex64): "c64",
    np.dtype(np.complex128): "c128",
}


@cache
def bfloat16() -> DType:
    """On demand, as importing its library can take over a second."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def scalar_of(dtype: DType) -> str | None:
    """None for a type that collectives do not take."""
    return _SCALARS.get(dtype) or ("bf16" if dtype.name == "bfloat16" and dtype == bfloat16() else None)


def type_of(scalar: str) -> DType:
    return bfloat16() if scalar == "bf16" else next(dtype for dtype, name in _SCALARS.items() if name == scalar)


def named_type(name: Any) -> DType:
    dtype: DType = bfloat16() if str(name) == "bfloat16" else np.dtype(name)
    return dtype


TYPE_NAMES = (*(dtype.name for dtype in _SCALARS), "bfloat16")


class Arithmetic(NamedTuple):
    """Names a loop that both engines have: `combine` on values of type `scalar`."""

    scalar: str
    combine: str
    divides: bool = False
    # The format of what passes between ranks.
    wire: str = EXACT

    @property
    def wire_number(self) -> int:
        """As core/table.h has it."""
        return WIRES.index(self.wire)

    @property
    def loop_name(self) -> str:
        """As core/src/loops.h has it."""
        return f"{self.scalar}_{self.combine}" + f"_{self.wire}" * bool(self.wire_number)

    def slice_bytes(self, items: int, itemsize: int) -> int:
        """What so many items take on the wire."""
        return _native.slice_bytes(self.wire_number, items, itemsize)

    def weights(self, step: Step) -> list[float]:
        """A `mean` passes partial means up the tree, as a sum could overflow and dividing first could underflow."""
        return [terms / sum(step.terms) for terms in step.terms]

    def divisor(self, step: Step, ranks: int) -> int:
        return ranks if self.divides and len(step.terms) > 1 and sum(step.terms) == ranks else 1


COPYING = Arithmetic("u8", "sum")


def choose(dtype: DType, op: str, deterministic: bool) -> Arithmetic:
    if not isinstance(op, str) or op not in OPS:
        raise ArgumentError(f"op is {op!r}. Choose {listing(OPS, 'or')}.")
    scalar = scalar_of(dtype) or ""
    if op == "avg" and dtype.kind in "biu":
        raise ArgumentTypeError(f"The average of {dtype} values is not a {dtype}. Use op='sum', or convert to floats.")
    if scalar == "bool":
        return Arithmetic("u8", "max" if op in ("sum", "max") else "min")
    if dtype.kind == "i" and op in ("sum", "prod"):
        return Arithmetic(f"u{scalar[1:]}", op)
    if dtype.kind == "c" and op in ("min", "max"):
        raise ArgumentTypeError(f"{dtype} values have no order, so no {op}. Use sum, avg or prod.")
    if dtype.kind == "c" and op != "prod":
        scalar = f"f{4 * dtype.itemsize}"
    if op != "avg":
        return Arithmetic(scalar, op)
    if dtype.itemsize == 2:
        return Arithmetic(scalar, "exact_mean", divides=True) if deterministic else Arithmetic(scalar, "mean")
    return Arithmetic(scalar, "sum", divides=True)
