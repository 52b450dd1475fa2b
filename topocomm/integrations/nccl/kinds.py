"""Puts a kind of NCCL call into topocomm's terms."""

from typing import Any

import numpy as np

from topocomm.collectives import Collective
from topocomm.core.structs import c
from topocomm.runtime import arithmetic
from topocomm.runtime.arithmetic import COPYING
from topocomm.runtime.executor import CODES, CallKey

_COLLECTIVES = {code: collective for collective, code in CODES.items()}
_TRANSFERS = {c.SEND: "send", c.RECEIVE: "recv"}
# ncclDataType_t and ncclRedOp_t.
_TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16")
_EIGHT_BIT_FLOATS = ("float8_e4m3", "float8_e5m2")
_OPS = ("sum", "prod", "max", "min", "avg", "premultiplied sum")
_BYTE = np.dtype(np.uint8)


def key_of(kind: Any, deterministic: bool) -> tuple[CallKey, str | None]:
    """Of a `CallKind`. Also says why only NCCL can make it, if so. As with NCCL, data that only moves is bytes."""
    collective = _COLLECTIVES.get(kind.collective, Collective.BROADCAST)
    root = kind.root if collective.rooted else None
    key = CallKey(collective, "sum", root, _BYTE, COPYING, kind.size_class, is_captured=bool(kind.is_captured))
    if kind.collective in _TRANSFERS:
        return key._replace(own_fields=(("collective", _TRANSFERS[kind.collective]),)), "sends are NCCL's"
    if not collective.reduces:
        return key, None
    name, op = (*_TYPES, *_EIGHT_BIT_FLOATS)[kind.type], _OPS[kind.op]
    if name in _EIGHT_BIT_FLOATS or kind.op == c.PREMULTIPLIED or (op == "avg" and "int" in name):
        return key._replace(own_fields=(("type", name), ("op", op))), f"topocomm has no {op} of {name}"
    dtype = arithmetic.named_type(name)
    return key._replace(op=op, dtype=dtype, arithmetic=arithmetic.choose(dtype, op, deterministic)), None
