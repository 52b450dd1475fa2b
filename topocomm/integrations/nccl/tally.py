"""Reads how often the program has made each prepared call, in the replays of its graphs too."""

from collections import Counter

from topocomm.group import usage
from topocomm.integrations.nccl.state import ProgramState
from topocomm.runtime.executor import Prepared


class Tally:
    def __init__(self, state: ProgramState) -> None:
        self._state, self._counted = state, list[tuple[usage.Kind, Prepared, usage.Times]]()

    def count(self, kind: usage.Kind, prepared: Prepared, times: usage.Times) -> None:
        self._counted.append((kind, prepared, times))

    def add_to_summary(self) -> None:
        """Once."""
        state, counted, self._counted = self._state, self._counted, []
        lines = state.ledger.lines[: state.ledger.line_count]
        replays = {line.capture: state.ledger.replays[at] for at, line in enumerate(lines) if line.counts_replays}
        captured, replayed = Counter[tuple[int, str]](), Counter[tuple[int, str]]()
        for line in (each for each in lines if each.capture in replays):
            for name in ("calls", "bytes"):
                captured[line.prepared, name] += getattr(line, name)
                replayed[line.prepared, name] += getattr(line, name) * replays[line.capture]
        for kind, prepared, times in counted:
            if not (made := state.copy_of(prepared)):
                continue
            if not kind.path.endswith(usage.CAPTURED):
                usage.add(kind, made.calls, made.bytes, times)
                continue
            path, at = kind.path.removesuffix(usage.CAPTURED), state.place(prepared)
            in_replays = kind._replace(path=f"{path}, in replays of graphs")
            usage.add(in_replays, replayed[at, "calls"], replayed[at, "bytes"], times)
            # Only a kernel of ours can count, and some graphs have none.
            unknown = kind._replace(path=f"{kind.path} whose replays are not counted")
            usage.add(unknown, made.calls - captured[at, "calls"], made.bytes - captured[at, "bytes"], lambda: None)
