"""`Served`: what the C++ back end asks of Python for one group. That is each kind of call once, and its errors."""

import ctypes
import itertools
import json

from topocomm import config
from topocomm.core.structs import point
from topocomm.errors import CollectiveTimeoutError, MismatchError, PeerLostError, TopocommError
from topocomm.group import description, usage
from topocomm.group.world import World
from topocomm.integrations.pytorch.members import GroupRanks
from topocomm.runtime import arithmetic
from topocomm.runtime.executor import CODES, CallKey, Prepared
from topocomm.text import printable

_COLLECTIVES = {code: collective for collective, code in CODES.items()}
# The words of gloo and NCCL that scripts look for.
_PREFACES: dict[type, str] = {
    CollectiveTimeoutError: "Timed out (the operation timed out, as its timeout has passed). ",
    PeerLostError: "Connection closed by peer. ",
}
_CALLBACKS = (
    "A future's callback has made a call beside the script's own, and the ranks had those in different orders. So the "
    "calls just before it may be wrong too. Wait for that future before the next call. PowerSGD needs a single bucket."
)

_numbers = itertools.count(1)
open_groups: dict[int, "Served"] = {}


def in_torchs_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {_PREFACES.get(type(error), '')}{error}"


def answer(number: int, method: str, *arguments: object) -> tuple[object, str | None]:
    """For native/communicator.h: a method's result, or its error in words."""
    try:
        return getattr(open_groups[number], method)(*arguments), None
    except Exception as error:
        return None, in_torchs_words(error).encode(errors="replace").decode()


class Served:
    def __init__(self, members: GroupRanks, world: World) -> None:
        self.number, self._members, self._world, self._group = next(_numbers), members, world, world.group
        self._kept: list[Prepared] = []
        self.warn_of_wait, self.is_in_use = self._group.warn_of_wait, True
        self.last_calls, self.set_timeout = world.state.last_calls, world.set_timeout
        open_groups[self.number] = self

    def describe(self) -> tuple[object, ...]:
        members, group = self._members, self._group
        addresses = group.dispatcher.address, ctypes.addressof(group.prepared_barrier), self._world.mailboxes
        timeout = config.Config.read().timeout if config.variable("TOPOCOMM_TIMEOUT") else 0.0
        return *addresses, members.rank, list(members.global_ranks), members.machine_count == 1, timeout

    def prepare(self, code: int, op: str, type_name: str, root: int, size_class: int) -> int:
        collective, dtype = _COLLECTIVES[code], arithmetic.named_type(type_name)
        how = (
            arithmetic.choose(dtype, op, self._world.config.deterministic) if collective.reduces else arithmetic.COPYING
        )
        key = CallKey(collective, op, root if collective.rooted else None, dtype, how, size_class)
        return ctypes.addressof(self._group.prepared_for(key, size_class))

    def raise_error(self, ticket: int, is_overtaken: bool) -> None:
        try:
            self._group.raise_error(ticket)
        except MismatchError as error:
            if is_overtaken or description.UNKNOWN_DIFFERENCE in str(error):
                raise MismatchError(f"{error} {_CALLBACKS}") from None
            raise

    def agreement(self, name: str) -> int:
        return self._keep(description.agreement({"collective": name}))

    def counter(self, name: str, peer: int, why: str, type_name: str) -> int:
        """For the sends or receives with a peer, or for the calls that gloo makes for a reason."""
        names, rank = self._members.global_ranks, self._members.rank
        fields: dict[str, object] = {"path": "gloo", "why": why} if why else {"path": "shared memory"}
        if not why:
            fields["pair"] = [names[rank], names[peer]][:: 1 if name == "send" else -1]
        if type_name:
            fields["type"] = type_name
        point(prepared := description.agreement({"collective": name}), trace_fields=json.dumps(fields)[1:-1].encode())
        usage.count(usage.Kind(names[rank], name, str(fields["path"]), why or None), prepared)
        return self._keep(prepared)

    def interrupt(self) -> None:
        self._world.leave_unfinished(self._group)

    def shut_down(self) -> None:
        self.is_in_use = False
        if not any(each.is_in_use for each in open_groups.values()):
            # Worker processes often end without running their exit handlers.
            usage.summarise()

    def close(self) -> None:
        del open_groups[self.number]
        try:
            self._world.close(wait=False)
        except TopocommError as error:
            config.logger().error("%s", printable(str(error)))

    def _keep(self, prepared: Prepared) -> int:
        self._kept.append(prepared)
        return ctypes.addressof(prepared)
