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
from topocomm.kv.history import MOST_SET_UP_CALLS, Call
from topocomm.kv.keys import Array, Edit, Key


class SetUp:
    """An `attempt` is the time for which some worker of a `run` has lived without a break."""

    def __init__(self, store: str, run: str, attempt: int, rank: int) -> None:
        self._store, self._run, self._attempt, self._rank = store, run, f"{store}/{run}/{attempt}", rank
        self.signature, self._calls_left = f"{self._attempt}/{secrets.token_hex(8)}", MOST_SET_UP_CALLS
        # The catalogue's version after this worker's last setting or load. A call can only repeat a later one.
        self.version = 0
        # Rows are written anew after any of these has changed: the load, the table's deletion, the same rows' values.
        self._last_load, self._last_deletion, self._last_values = "", dict[Key, str](), dict[str, str]()

    def end(self) -> None:
        self._calls_left = 0
        self._last_values.clear()

    def of_setting(self, change: Change) -> Call:
        """A resumed job may well go back to a setting that its schedule had passed. That is no repeat."""
        names = [_digest(change, self._run), *[_digest(change)] * bool(self._calls_left)]
        return self._call(_digest(change["kind"], change.get("keys")), names, names, self.version)

    def of_load(self, kind: str, manifest: Manifest) -> Call:
        """A checkpoint of this very store takes it back, which each attempt may do anew."""
        is_ours = (manifest.saved_by or "").startswith(f"{self._store}/")
        name = _digest(kind, manifest.checksum, self._attempt * is_ours)
        self._last_load = name if kind == "replace" else self._last_load
        return self._call(kind, [name], [name], self.version)

    def is_behind_the_job(self, manifest: Manifest) -> bool:
        """Whether it is in its set-up, and another process of the job that still runs has saved this checkpoint."""
        saved_by = manifest.saved_by or ""
        return bool(self._calls_left) and saved_by.startswith(f"{self._attempt}/") and saved_by != self.signature

    def of_edit(self, edit: Edit) -> Call | None:
        if edit.ids is None:
            return None
        key = edit.spec.key
        subject = _digest(edit.kind, key, _checksum(edit.ids))
        before = [self._last_load, self._last_values.get(subject, "")]
        if edit.kind == "delete":
            names = matches = [_digest(subject, self._run, *before)]
            self._last_deletion[key] = names[0]
        else:
            values, before = _checksum(edit.planes[0]), [*before, self._last_deletion.get(key, "")]
            # A restarted worker may have drawn other random values. Another may have skipped this one's load.
            matches = [_digest(subject, values, *before), _digest(subject, self._run, self._rank, *before)]
            names = list(dict.fromkeys([*matches, _digest(subject, values, "", "", "")]))
        if self._calls_left:
            self._last_values[subject] = names[0]
        return self._call(subject, names, matches, 0)

    def _call(self, subject: str, names: list[str], matches: list[str], after: int) -> Call:
        if not self._calls_left:
            return Call(subject, self._run, names, [], after)
        self._calls_left -= 1
        return Call(subject, self._run, names, matches, after)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def _checksum(array: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()
