"""Turns a choice into the call that the C core makes: with what the ranks compare, and what is counted and traced."""

import json
from collections.abc import Callable, Sequence
from functools import partial

from topocomm.config import EXACT
from topocomm.core.structs import c, point
from topocomm.group import description, usage
from topocomm.runtime.executor import CallKey, Prepared
from topocomm.tuning.candidates import Candidate
from topocomm.tuning.selector import Selector


class Preparer:
    """For the group of these ranks in the job. `pair_name` is what its calls are named, if they are sends.

    `count` is told of each call that the summary is to have.
    """

    def __init__(
        self,
        selector: Selector,
        global_ranks: Sequence[int],
        rank: int,
        pair_name: str | None = None,
        count: Callable[[usage.Kind, Prepared, usage.Times], None] = usage.count,
    ) -> None:
        self.selector, self._global_ranks, self._rank = selector, global_ranks, rank
        self._pair_name, self._count = pair_name, count
        # Graphs and calls in flight refer to these, so they stay for the life of the group.
        self._prepared: dict[object, Prepared] = {}

    def prepare(self, key: CallKey, candidate: Candidate, reason: str = "") -> Prepared:
        if (found := self._prepared.get((key, candidate, self.selector.programs))) is None:
            prepared, plan = self.selector.prepare(key, candidate)
            # Every rank plans for itself, so that no call waits for a plan to be sent. This makes sure that they agree.
            found = description.described(prepared, self.fields(key, plan))
            times = partial(self.selector.times_beside_nccl, key, candidate)
            self.followed(found, key.collective, str(candidate), key, reason if candidate.is_nccl else None, times)
            if candidate.wire != EXACT and key.size_class == c.LEAST_NARROW_BYTES:
                # This size class reaches below the least narrow message.
                point(found, exact=self.prepare(key, candidate._replace(wire=EXACT)))
            self._prepared[key, candidate, self.selector.programs] = found
        return found

    def followed(
        self,
        prepared: Prepared,
        name: str,
        path: str,
        key: CallKey | None = None,
        why: str | None = None,
        times: usage.Times = lambda: None,
    ) -> Prepared:
        """Has a call counted and traced. `why` is the reason for leaving it to NCCL."""
        fields = dict[str, object]()
        if key:
            fields = {"type": key.dtype.name} | ({"op": key.op} if key.collective.reduces else {})
            own_fields = dict(key.own_fields)
            fields |= {field: own_fields[field] for field in ("type", "op") if own_fields.get(field)}
            name = str(own_fields.get("collective", name))
            path += usage.CAPTURED * key.is_captured
        if self._pair_name:
            fields["pair"] = list(self._global_ranks)
        point(prepared, trace_fields=json.dumps({"path": path, **fields})[1:-1].encode())
        self._count(
            usage.Kind(self._global_ranks[self._rank], self._pair_name or str(name), path, why), prepared, times
        )
        return prepared

    def fields(self, key: CallKey, plan: str | None = None) -> dict[str, object]:
        named = {"collective": key.collective, "root": key.root}
        return {
            **({"collective": "send and recv"} if self._pair_name else named),
            "type": key.dtype,
            "op": key.collective.reduces and key.op,
            "captured": key.is_captured,
            "plan": plan,
            **dict(key.own_fields),
        }
