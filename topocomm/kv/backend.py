"""The interface between `KVStore` and each kind of store. The arguments have been checked."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from topocomm.kv.catalogue import Catalogue, Change
from topocomm.kv.checkpoint import Fetch, Manifest
from topocomm.kv.keys import Array, Edit, Pull, Push, Spec
from topocomm.kv.loading import Contents
from topocomm.kv.rules import Rules

Checked = TypeVar("Checked")
# Gives a manifest with no keys yet, for a store that has these rules.
NewManifest = Callable[[Rules], Manifest]


class Backend(Protocol):
    rank: int
    size: int
    runs_updaters: bool
    # Marks what this process saves, if its job may go on without it.
    signature: str | None

    @property
    def catalogue(self) -> Catalogue:
        """It may lack other workers' latest changes, until `refresh`."""

    @property
    def pushes(self) -> int: ...

    def agree(self, call: str, check: Callable[[], tuple[Checked, str]]) -> Checked:
        """Runs the check, and makes sure that every worker's has passed and described the same call."""

    def edit(self, edit: Edit) -> int | None:
        """Returns how many rows it has removed, or None if it was skipped as a repeat."""

    def load(self, contents: Contents, path: str, manifest: Manifest) -> None:
        """Takes in all of the contents, or none. The other two say where they are from."""

    def reading(self, path: str) -> AbstractContextManager[tuple[Manifest, Fetch]]:
        """Opens a checkpoint."""

    def refresh(self) -> None: ...
    def configure(self, change: Change) -> None: ...
    def add(self, made: Sequence[tuple[Spec, Any]]) -> None: ...
    def push(self, pushes: Sequence[Push], pulls: Sequence[Pull]) -> None: ...
    def pull(self, pulls: Sequence[Pull]) -> None: ...
    def row_ids(self, spec: Spec) -> Array: ...
    def count_rows(self, spec: Spec) -> int: ...
    def save(self, path: str, new_manifest: NewManifest) -> None: ...
    def barrier(self) -> None: ...
    def close(self, wait: bool) -> None: ...
