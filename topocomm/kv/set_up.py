"""Names a worker's calls, so that those of its set-up can be skipped if they are repeats. docs/servers.md has the rule.

Workers run the same script. So a late, restarted or resumed one would otherwise undo the training so far.
"""

import hashlib
import json
import secrets
from typing import Any

import numpy as np

from topocomm.kv.catalogue import Change
from topocomm.kv.checkpoint import Manifest
from topocomm.kv.history import History, NamedCall
from topocomm.kv.keys import Array, Edit, Key
from topocomm.kv.loading import Contents


class SetUp:
    """An `attempt` is the time for which some worker of a `run` has lived without a break."""

    def __init__(self, store: str, run: str, attempt: int, rank: int) -> None:
        self._store, self._run, self._attempt, self._rank = store, run, f"{store}/{run}/{attempt}", rank
        self.signature, self._has_ended = f"{self._attempt}/{secrets.token_hex(8)}", False
        # The catalogue's version after this worker's last setting or load. A call can only repeat a later one.
        self.version = 0
        # Rows are written anew after any of these has changed: the load, the table's deletion, the same rows' values.
        self._last_load, self._last_deletion, self._last_values = 0, dict[Key, str](), dict[str, str]()

    def end(self) -> None:
        self._has_ended = True
        self._last_values.clear()

    def of_setting(self, change: Change) -> NamedCall:
        """A resumed job may well go back to a setting that its schedule had passed. That is no repeat."""
        names = [_digest(change, self._run), *[_digest(change)] * (not self._has_ended)]
        return self._call(_digest(change["kind"], change.get("keys")), names, names, self.version)

    def of_load(self, contents: Contents, manifest: Manifest, history: History, pushes: int) -> NamedCall:
        """`pushes` counts those of all the workers.

        An attempt skips an earlier one's load only to keep the training since. Even so, it may take the store back to
        one of its own checkpoints, or to the states of a torch optimizer.
        """
        kind, loaded_at = contents.kind, _digest(contents.kind, pushes)
        names = [_digest(kind, manifest.checksum, self._attempt), _digest(kind, manifest.checksum)]
        goes_back = (manifest.saved_by or "").startswith(f"{self._store}/") or contents.fields.get("is_partial")
        is_untrained = history.repeated_by(NamedCall(kind, self._run, [], [loaded_at], 0))
        return self._call(kind, [*names, loaded_at], names[: 1 if goes_back or is_untrained else 2], self.version)

    def has_loaded_values(self) -> None:
        self._last_load = self.version

    def is_behind_the_job(self, saved_by: str | None) -> bool:
        """Whether it is in its set-up, and that is the signature of another process of the job that still runs."""
        return bool(not self._has_ended and saved_by and saved_by.startswith(f"{self._attempt}/")) and (
            saved_by != self.signature
        )

    def of_edit(self, edit: Edit) -> NamedCall | None:
        if edit.ids is None:
            return None
        key = edit.spec.key
        subject = _digest(edit.kind, key, checksum(edit.ids))
        before = [self._last_load, self._last_values.get(subject, "")]
        if edit.part_of:
            # The rest of the model goes back to that state whenever the whole job starts again, so the table does too.
            earlier = self._last_values.get(subject := _digest(subject, "of a module"), "")
            names = matches = [_digest(subject, edit.part_of.checksum, self._attempt, self._last_load, earlier)]
        elif edit.kind == "delete":
            names = matches = [_digest(subject, self._run, *before)]
            self._last_deletion[key] = names[0]
        else:
            values, before = checksum(edit.planes[0]), [*before, self._last_deletion.get(key, "")]
            # A restarted worker may have drawn other random values. Another may have skipped this one's load.
            matches = [_digest(subject, values, *before), _digest(subject, self._run, self._rank, *before)]
            names = list(dict.fromkeys([*matches, _digest(subject, values, 0, "", "")]))
        if not self._has_ended:
            self._last_values[subject] = names[0]
        return self._call(subject, names, matches, 0)

    def _call(self, subject: str, names: list[str], matches: list[str], after: int) -> NamedCall:
        return NamedCall(subject, self._run, names, [] if self._has_ended else matches, after)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def checksum(array: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()
