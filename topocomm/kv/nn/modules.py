"""The modules: they look rows up, and save and load them as torch's do their weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch.nn import functional

from topocomm.errors import ArgumentError, ArgumentTypeError
from topocomm.kv.keys import Key, ModuleState
from topocomm.kv.nn import steps  # noqa: F401 - it hooks the optimizers' steps.
from topocomm.kv.nn.replicas import Replicas
from topocomm.kv.nn.rows import Rows
from topocomm.kv.set_up import checksum
from topocomm.kv.store import KVStore
from topocomm.text import check_choice, listing

_TABLE_OPTIONS = ("initializer", "scale", "seed", "dtype")
# Every server takes a request of this size.
_BATCH_BYTES = 900 << 10


class _Table(torch.nn.Module):  # type: ignore[misc]
    """What both modules share. `sparse` changes nothing, as only the rows that were looked up are ever updated."""

    def __init__(
        self,
        store: KVStore,
        key: Key,
        dim: int | None = None,
        *,
        padding_idx: int | None = None,
        freeze: bool = False,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
        device: Any = None,
        **table: Any,
    ) -> None:
        super().__init__()
        if not isinstance(store, KVStore):
            raise ArgumentTypeError(f"The first argument is {store!r}. Pass a store from kv.create, and then the key.")
        if unknown := [each for each in table if each not in _TABLE_OPTIONS]:
            raise ArgumentError(f"A table has no {unknown[0]}. A new one takes {listing(_TABLE_OPTIONS)}.")
        if dim is not None and (table or key not in store.keys()):  # noqa: SIM118
            store.init_table(key, dim, **{"initializer": "normal", **table})
        elif table:
            raise ArgumentError(f"{next(iter(table))} is for a new table, which needs dim.")
        store.num_rows(key)
        empty = store.row_sparse_pull(key, row_ids=torch.empty(0, dtype=torch.int64), create=False)
        if dim not in (None, empty.shape[1]):
            raise ArgumentError(f"dim is {dim}, but the table {key!r} has {empty.shape[1]}.")
        self.store, self.key, self.embedding_dim = store, key, empty.shape[1]
        self.padding_idx, self.scale_grad_by_freq = padding_idx, scale_grad_by_freq
        self.rows = Rows(store, key, empty.to(device), not freeze)
        self.rows.passes_at_last_step = Replicas.forward_passes
        # It is never trained, and is zeros unless weights are given.
        self._padding_row = empty.new_zeros(1, self.embedding_dim)

    @classmethod
    def from_pretrained(cls, store: KVStore, key: Key, embeddings: Any, freeze: bool = True, **options: Any) -> Self:
        """Row i of `embeddings` becomes that of the id i. Other ids start as in a new table."""
        if not isinstance(embeddings, torch.Tensor) or embeddings.dim() != 2 or not embeddings.is_floating_point():
            raise ArgumentTypeError("The embeddings must be a tensor of floats, with a row for each id.")
        if (options.get("padding_idx") or 0) < 0:
            options["padding_idx"] += len(embeddings)
        is_new = isinstance(store, KVStore) and key not in store.keys()  # noqa: SIM118
        table = {"dtype": embeddings.dtype} if is_new else {}
        made = cls(store, key, embeddings.shape[1], freeze=freeze, **{"device": embeddings.device, **table, **options})
        made._set_rows(torch.arange(len(embeddings)), embeddings)
        return made.to(options.get("dtype", embeddings.dtype))  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            self._refuse_weight()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._refuse_weight()
        if name == "freeze":
            raise AttributeError(f"In place of `module.freeze = {value}`, write `module.requires_grad_({not value})`.")
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.rows.is_frozen_itself = not requires_grad
        return super().requires_grad_(requires_grad)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return f"{self.key!r}, {self.embedding_dim}"

    def _refuse_weight(self) -> NoReturn:
        raise AttributeError(
            f"The rows of {self.key!r} are in the store, so the module has no weight. Read them with state_dict(), "
            "write them with load_state_dict or from_pretrained, and freeze them with requires_grad_(False)."
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _look_up(self, ids: Any) -> tuple[Any, Any, int | None]:
        """Each id's position among some rows, those rows, and the position of the padding's."""
        if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int64, torch.int32):
            raise ArgumentTypeError(
                f"The input is {getattr(ids, 'dtype', type(ids).__name__)}. Pass a tensor of int64."
            )
        if type(self.rows) is not Rows or (self.rows.store, self.rows.key) != (self.store, self.key):
            raise ArgumentError(
                f"The parameter of the table {self.key!r} has been replaced, so no step would reach the table. Leave "
                "the module out of FSDP and of the meta device."
            )
        distinct, positions = torch.unique(ids, return_inverse=True)
        distinct, padding = distinct.cpu().long(), None
        if self.padding_idx is not None and (is_padding := distinct == self.padding_idx).any():
            padding, distinct = int(is_padding.nonzero()), distinct[~is_padding]
        pulled = self.store.row_sparse_pull(self.key, row_ids=distinct, create=False)
        rows = self.rows.tracked(distinct, pulled.to(ids.device, self.rows.dtype))
        if padding is not None:
            rows = torch.cat([rows[:padding], self._padding_row.to(rows), rows[padding:]])
        return positions, rows, padding

    def _batches(self, *tensors: Any) -> Iterator[tuple[Any, ...]]:
        rows = max(1, _BATCH_BYTES // (8 + self.embedding_dim * self.rows.stored_dtype.itemsize))
        return zip(*(each.split(rows) for each in tensors), strict=True)

    def _set_rows(self, ids: Any, weight: Any, part_of: ModuleState | None = None) -> bool:
        """False if the store has skipped some as repeats."""
        weight = weight.detach().cpu()
        if self.padding_idx is not None and (is_padding := ids == self.padding_idx).any():
            self._padding_row = weight[is_padding][-1:]
        stored, batches = self.rows.stored_dtype, self._batches(ids, weight)
        return all([self.store._set_rows(self.key, rows.to(stored), own, part_of) for own, rows in batches])  # noqa: C419

    def _stored_ids(self) -> Any:
        ids = self.store.row_ids(self.key)
        if self.padding_idx is not None:
            ids = np.union1d(ids, np.array([self.padding_idx], np.int64).view(ids.dtype))
        return torch.from_numpy(ids.view(np.int64))

    @contextmanager
    def _without_rows(self) -> Iterator[None]:
        """For torch to save or load what a subclass has added."""
        rows, self._parameters["rows"] = self.rows, None
        try:
            yield
        finally:
            self._parameters["rows"] = rows

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Without `ids`, which are left out if they count from 0, it is the state of torch's module."""
        ids = self._stored_ids()
        weight = torch.empty(len(ids), self.embedding_dim, dtype=self.rows.stored_dtype)
        # Each worker of a synchronous store asks for the same rows, in as many calls.
        for own, rows in self._batches(ids, weight):
            self.store.row_sparse_pull(self.key, rows, row_ids=own, create=False)
        if self.padding_idx is not None:
            weight[ids == self.padding_idx] = self._padding_row.to(weight)
        destination[f"{prefix}weight"] = weight
        if not torch.equal(ids, torch.arange(len(ids))):
            destination[f"{prefix}ids"] = ids
        if (metadata := getattr(destination, "_metadata", {}).get(prefix[:-1])) is not None:
            metadata["saved_by"] = self.store._backend.signature
        with self._without_rows():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Rows that the state lacks go back to their starting values."""
        others = {name: each for name, each in state.items() if name not in (f"{prefix}weight", f"{prefix}ids")}
        with self._without_rows():
            super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)
        if (weight := state.get(f"{prefix}weight")) is None:
            missing.append(f"{prefix}weight")
            return
        ids = state[f"{prefix}ids"].cpu() if f"{prefix}ids" in state else torch.arange(len(weight))
        if ids.dtype != torch.int64 or weight.shape != (*ids.shape, self.embedding_dim):
            errors.append(
                f"{prefix}weight is {list(weight.shape)}, with ids of {ids.dtype}{list(ids.shape)}. The table "
                f"{self.key!r} takes a row of {self.embedding_dim} for each id of torch.int64."
            )
            return
        contents = (each.detach().cpu().contiguous().view(torch.uint8).numpy() for each in (ids, weight))
        whole, before = ModuleState("".join(map(checksum, contents)), metadata.get("saved_by")), self._stored_ids()
        if self._set_rows(ids, weight, whole):
            for rest in before[~torch.isin(before, ids)].split(_BATCH_BYTES // 8):
                self.store._delete_rows(self.key, rest, whole)


class Embedding(_Table):
    """`torch.nn.Embedding` for any 64-bit ids, whose rows are in the table `key` of a store.

    With `dim`, it makes the table if the store lacks it. Further keywords are `padding_idx`, `freeze`, and those of
    `init_table`. By default the rows start as `normal`.
    """

    def __init__(self, store: KVStore, key: Key, dim: int | None = None, **options: Any) -> None:
        super().__init__(store, key, dim, **options)

    def forward(self, input: Any) -> Any:
        positions, rows, padding = self._look_up(input)
        return functional.embedding(positions, rows, padding, scale_grad_by_freq=self.scale_grad_by_freq)


class EmbeddingBag(_Table):
    """`torch.nn.EmbeddingBag` for any 64-bit ids. The other arguments are those of `Embedding`."""

    def __init__(
        self,
        store: KVStore,
        key: Key,
        dim: int | None = None,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        check_choice("mode", mode, ("sum", "mean", "max"))
        super().__init__(store, key, dim, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        positions, rows, padding = self._look_up(input)
        return functional.embedding_bag(
            positions,
            rows,
            offsets,
            scale_grad_by_freq=self.scale_grad_by_freq,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
