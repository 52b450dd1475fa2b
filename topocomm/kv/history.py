"""The calls that have changed an asynchronous store, by which it knows a repeat. `set_up` gives them their names."""

from collections import defaultdict, deque
from itertools import chain
from typing import Any, NamedTuple

from topocomm.documents import Field
from topocomm.errors import ArgumentError

# Those of workers' set-up are kept apart, so that no number of later calls can push them out.
MOST_SET_UP_CALLS, _MOST_LATER_CALLS = 250_000, 4096


class NamedCall(NamedTuple):
    """It is remembered by its `names`, and repeats a call with one of its `matches` and a version above `after`.

    Only the calls of the last `run` that has changed a `subject` count, as that has overruled the earlier ones.
    """

    subject: str
    run: str
    names: list[str]
    matches: list[str]
    after: int

    @classmethod
    def parse(cls, field: Field) -> "NamedCall":
        names, matches = ([each.text() for each in field[name].elements(4)] for name in ("names", "matches"))
        return cls(field["subject"].text(), field["run"].text(), names, matches, field["after"].integer(0, 2**62))


_Made = tuple[int, NamedCall]


class History:
    def __init__(self) -> None:
        self._set_up, self._later = deque[_Made](), deque[_Made]()
        self._by_name, self._last = defaultdict[str, deque[_Made]](deque), dict[str, _Made]()

    def record(self, call: NamedCall, version: int) -> None:
        calls, most = (self._set_up, MOST_SET_UP_CALLS) if call.matches else (self._later, _MOST_LATER_CALLS)
        calls.append(made := (version, call))
        self._last[call.subject] = made
        for name in call.names:
            self._by_name[name].append(made)
        if len(calls) > most:
            self._forget(calls.popleft())

    def check_room(self, call: NamedCall | None) -> None:
        """Refuses a new call of a set-up that would push out one of the same run, which a restart would then repeat."""
        is_full = len(self._set_up) >= MOST_SET_UP_CALLS
        if call and call.matches and is_full and self._set_up[0][1].run == call.run and not self.repeated_by(call):
            raise ArgumentError(
                f"The workers have made {MOST_SET_UP_CALLS:,} calls before their first pushes, which is the most that "
                "a restart can skip. Set more rows in each call, or end the set-up with store.push([], [])."
            )

    def repeated_by(self, call: NamedCall | None) -> int | None:
        """The version of the call that this one repeats."""
        if call is None or call.subject not in self._last:
            return None
        run, found = self._last[call.subject][1].run, (self._by_name.get(each, ()) for each in call.matches)
        return min((at for at, made in chain(*found) if at > call.after and made.run == run), default=None)

    def to_list(self) -> list[Any]:
        ordered = sorted(chain(self._set_up, self._later), key=lambda each: each[0])
        return [{"version": version, "call": call._asdict()} for version, call in ordered]

    @classmethod
    def parse(cls, field: Field) -> "History":
        history = cls()
        for each in field.elements(MOST_SET_UP_CALLS + _MOST_LATER_CALLS):
            history.record(NamedCall.parse(each["call"]), each["version"].integer(0, 2**63))
        return history

    def _forget(self, made: _Made) -> None:
        for name in made[1].names:
            self._by_name[name].remove(made)
            if not self._by_name[name]:
                del self._by_name[name]
        if self._last.get(made[1].subject) is made:
            del self._last[made[1].subject]
