"""Describes a call, so that ranks can compare theirs, and puts into words how the ranks' calls differ."""

import ctypes
import hashlib
import json
from collections.abc import Mapping, Sequence

from topocomm.core.structs import c, point
from topocomm.errors import MismatchError
from topocomm.runtime.executor import Prepared
from topocomm.text import listing, plural

UNCHANGED = "No array was changed."
UNKNOWN_DIFFERENCE = "The ranks made different calls."
_SPOILED = "Where it was launched already, its outputs are filled with NaN, or under NCCL are undefined."
# The field of a rank whose own arguments were bad.
REFUSED = "refused"
# The type of a call on numbers, and the field of one on structured arrays, whose shape has a last axis of bytes.
NUMBER, IN_BYTES = "number", "in bytes"
_NUMBER_RULE = (
    "If one rank passes a number, all must, and None counts as one. To receive an array, pass one of its shape and "
    "type. In a scatter, call scatter(None, out=part)."
)
_LONGEST_FIELD = 160
_PHRASES = {
    "collective": "called {}",
    "type": "passed the type {}",
    "shape": "passed the shape {}",
    "op": "passed op={}",
    "root": "passed root={}",
    "counts": "passed counts={}",
    "arguments": "passed {}",
    "captured": "made the call with captured={}",
    "plan": "made the plan {}",
}


def described(prepared: Prepared, fields: Mapping[str, object]) -> Prepared:
    """Gives the call its signature, and the text for an error. The C core adds the shape and the counts to both."""
    texts = {name: str(value) for name, value in fields.items() if value is not None and value is not False}
    prepared.signature = int.from_bytes(hashlib.blake2b(json.dumps(texts).encode(), digest_size=8).digest())
    short = {name: _shortened(text, _LONGEST_FIELD * (4 if name == REFUSED else 1)) for name, text in texts.items()}
    point(prepared, description=json.dumps(short).encode(), name=padded(short["collective"]))
    return prepared


def padded(name: str) -> bytes:
    """As the C core needs a call's name."""
    return name.encode().ljust(c.LABEL_BYTES, b"\0")


def agreement(fields: Mapping[str, object]) -> Prepared:
    """A call that moves no data."""
    return described(Prepared(c.AGREE_ONLY, itemsize=1), fields)


def mismatch(call: str, descriptions: bytes, global_ranks: Sequence[int], has_launched: bool) -> MismatchError:
    """From every rank's `Description`. With `has_launched`, some ranks may have gone on without waiting."""
    step = ctypes.sizeof(c.Description)
    fields = {name: _fields(descriptions[rank * step : (rank + 1) * step]) for rank, name in enumerate(global_ranks)}
    return MismatchError(f"{call}: {_difference(fields)} {_SPOILED if has_launched else UNCHANGED}")


def _shortened(text: str, most: int) -> str:
    """At most `most` characters that JSON need not escape. A hash keeps long texts apart."""
    text = "".join(char if " " <= char <= "~" and char not in '"\\' else "'" if char == '"' else "?" for char in text)
    return text if len(text) <= most else f"{text[: most - 16]}... ({hashlib.blake2b(text.encode()).hexdigest()[:8]})"


def _fields(data: bytes) -> dict[str, str]:
    found = c.Description.from_buffer_copy(data)
    fields = json.loads(found.text)
    shape = found.shape[: found.axes - (IN_BYTES in fields)]
    lengths = ("any" if each == c.ANY_LENGTH else str(each) for each in shape)
    counts = {"counts": str(found.counts[: found.count_count])} if found.count_count else {}
    return {"shape": f"[{', '.join(lengths)}]", **counts, **fields}


def _difference(fields: Mapping[int, Mapping[str, str]]) -> str:
    if refusals := {rank: each[REFUSED] for rank, each in fields.items() if REFUSED in each}:
        cause = next(iter(refusals.values())).removesuffix(f" {UNCHANGED}")
        return f"{plural('rank', refusals)} could not make this call. {cause}"
    for field, phrase in _PHRASES.items():
        groups: dict[str, list[int]] = {}
        for rank, each in fields.items():
            groups.setdefault(each.get(field, "False" if field == "captured" else "None"), []).append(rank)
        if len(groups) > 1:
            ordered = sorted(groups.items(), key=lambda group: (len(group[1]), -group[1][0]))
            *few, most = (f"{plural('rank', ranks)} {phrase.format(value)}" for value, ranks in ordered)
            if field == "type" and NUMBER in groups:
                return f"{listing(few)}, but {most}. {_NUMBER_RULE}"
            rule = "the same versions and settings" if field == "plan" else "to make the same call"
            return f"{listing(few)}, but {most}. Every rank needs {rule}."
    return UNKNOWN_DIFFERENCE
