"""Loads a checkpoint, or only its optimizers' states, into any kind of store.

A back end first puts the new contents beside the old. One change of the catalogue then switches to them all.
"""

import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

from topocomm.errors import CheckpointError
from topocomm.kv import checkpoint
from topocomm.kv.catalogue import Catalogue, Change, listed_keys
from topocomm.kv.checkpoint import Fetch, Manifest, Saved
from topocomm.kv.keys import STATES, Array, Key
from topocomm.kv.table import Table


class Contents(NamedTuple):
    """Keys that are made or loaded, or their states. `kind` is that of the change, which has the other `fields`."""

    kind: Literal["add", "replace", "states"]
    keys: Sequence[Saved]
    fetch: Fetch
    fields: dict[str, Any]

    @property
    def epoch(self) -> int:
        return int(self.fields.get("epoch", 0))

    def change(self, places: Iterable[int]) -> Change:
        """`places` are where the keys have been put. New states stay with their keys."""
        return {"kind": self.kind, "keys": listed_keys((each.spec for each in self.keys), places), **self.fields}

    def fill(self, table: Table, saved: Saved, select: Callable[[Array], Any] = lambda ids: slice(None)) -> Table:
        """Puts a key into an empty table. `select` picks the rows that belong there."""
        table.header.step, table.header.pushes, table.header.epoch = saved.step, saved.pushes, self.epoch
        for ids, planes in checkpoint.batches(saved, self.fetch):
            own = slice(None) if ids is None else select(ids)
            table.put(None if ids is None else ids[own], {number: each[own] for number, each in planes.items()})
        return table


def everything(manifest: Manifest, fetch: Fetch, path: str) -> Contents:
    if not manifest.has_values:
        raise CheckpointError(f"{path!r} has only an optimizer's states. Use load_optimizer_states.")
    return Contents("replace", manifest.keys, fetch, {**manifest.rules.to_dict(), "metadata": manifest.metadata})


def states(manifest: Manifest, fetch: Fetch, path: str, catalogue: Catalogue, only: Collection[Key] | None) -> Contents:
    """With `only`, the states of all other keys stay. Without, those that the file lacks start anew."""
    keys = []
    for saved in manifest.keys:
        own, spec = catalogue.specs.get(saved.spec.key), saved.spec
        if own is None or (own.shape, own.dtype, own.is_table) != (spec.shape, spec.dtype, spec.is_table):
            _refuse(path, f"it is for {spec}, and the store has {own or 'no such key'}")
        if not manifest.sets_optimizer and catalogue.rules.of(spec.key).states != manifest.rules.of(spec.key).states:
            _refuse(path, f"the optimizer of {spec.key!r} is not of the kind that was saved. Call set_optimizer first")
        planes = {plane: name for plane, name in saved.planes.items() if plane in STATES}
        keys.append(Saved(own, planes, saved.step, saved.rows * bool(planes)))
    fields = {
        "keys": listed_keys((each.spec for each in keys), (catalogue.places[each.spec.key] for each in keys)),
        "rules": manifest.rules.to_dict() if manifest.sets_optimizer else None,
        "is_partial": only is not None,
        # Random, so that states whose change was never made cannot pass for those of a later one.
        "epoch": 2**61 + secrets.randbits(61),
    }
    return Contents("states", keys, fetch, fields)


def _refuse(path: str, problem: str) -> NoReturn:
    raise CheckpointError(f"Cannot load {path!r}: {problem}. The store is unchanged.")
