"""The arguments that both kinds of communicator take, with their defaults from the environment."""

from typing import Any, NamedTuple

import numpy as np

from topocomm import settings
from topocomm.communicator.work import checked_timeout
from topocomm.errors import ArgumentError, ArgumentTypeError
from topocomm.prediction.chooser import ALGORITHMS
from topocomm.runtime.arithmetic import BFLOAT16, SCALARS, DType
from topocomm.text import check_choice, whole_number


class Options(NamedTuple):
    algorithm: str
    deterministic: bool
    timeout: float

    @classmethod
    def of(cls, algorithm: str | None, deterministic: bool | None, timeout: float | None) -> "Options":
        settings.logger()
        algorithm = settings.algorithm() if algorithm is None else algorithm
        check_choice("algorithm", algorithm, ALGORITHMS)
        return cls(
            algorithm,
            settings.deterministic() if deterministic is None else bool(deterministic),
            settings.timeout() if timeout is None else checked_timeout(timeout),
        )


def shape_and_type(shape: Any, dtype: Any) -> tuple[tuple[int, ...], DType]:
    """The arguments of `empty`."""
    lengths = tuple(whole_number("A length", each) for each in (shape if hasattr(shape, "__iter__") else [shape]))
    if min(lengths, default=0) < 0:
        raise ArgumentError(f"The shape {lengths} has a negative length.")
    try:
        kind = BFLOAT16 if str(dtype) == "bfloat16" else np.dtype(dtype)
    except TypeError:
        kind = None
    if kind is None or kind not in SCALARS:
        raise ArgumentTypeError(f"dtype is {dtype!r}. Pass a NumPy type that collectives take, or its name.")
    return lengths, kind
