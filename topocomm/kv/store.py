"""`KVStore`: checks each call whole, before anything is changed, and gives it to the back end."""

import copy
import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from topocomm.errors import ArgumentError, ArgumentTypeError
from topocomm.kv import arguments, loading, mxnet
from topocomm.kv.arguments import Arguments, checked_metadata, file_name, key_list
from topocomm.kv.backend import Backend, Checked
from topocomm.kv.catalogue import Change
from topocomm.kv.checkpoint import Manifest
from topocomm.kv.compression import Compression
from topocomm.kv.keys import Array, Edit, Key, ModuleState, Pull, Push, Spec, checked_key, last_of_duplicates, paired
from topocomm.kv.optimizers import Optimizer
from topocomm.kv.rules import Rule, Rules, Updater
from topocomm.kv.values import ArrayReader, Like
from topocomm.text import check_choice, whole_number


class KVStore:
    """A key-value store, from `kv.create`. Values are NumPy, CuPy or PyTorch arrays. Keys are integers or strings.

    `key` may be a list, with a list of as many values. A key's value may be a list too, with an array from each device.
    In `dist_sync` and `dist_device_sync`, every worker must make every call but `pull`, with the same keys.
    """

    def __init__(self, kind: str, backend: Backend) -> None:
        self._kind, self._backend, self._lock, self._pid = kind, backend, threading.RLock(), os.getpid()
        self._likes: dict[Key, Like] = {}
        # For each table: a weak reference to what is known of the torch optimizer whose states it has.
        self._stepped_by: dict[Key, Callable[[], object]] = {}
        # The first table with each random initializer and seed.
        self._seeded: dict[tuple[str, int], Key] = {}
        self._is_closed = False

    @property
    def type(self) -> str:
        return self._kind

    @property
    def rank(self) -> int:
        return self._backend.rank

    @property
    def num_workers(self) -> int:
        return self._backend.size

    @property
    def num_pushes(self) -> int:
        """This worker's calls of `push` and `pushpull` that were applied. In `dist_async`, before a restart as well."""
        with self._lock:
            return self._backend.pushes

    @property
    def learning_rate(self) -> float | None:
        """That of the optimizer which was set without `keys`."""
        with self._call(refresh=True):
            optimizer = self._backend.catalogue.rules.default.optimizer
        return None if optimizer is None else float(optimizer.settings["learning_rate"])

    @property
    def metadata(self) -> dict[str, Any]:
        """What was saved with the checkpoint that the store has last loaded."""
        with self._call(refresh=True):
            return copy.deepcopy(self._backend.catalogue.metadata)

    def keys(self) -> list[Key]:
        with self._call(refresh=True):
            return list(self._backend.catalogue.specs)

    def is_capable(self, capability: str) -> bool:
        """MXNet's question. Its only capability is `optimizer`, which every kind has."""
        check_choice("capability", capability.lower() if isinstance(capability, str) else capability, ("optimizer",))
        return True

    def init(self, key: Any, value: Any) -> None:
        """Makes keys, each with a copy of its value. Of several workers, worker 0's is used."""
        self._init("init", key, value, None)

    def broadcast(self, key: Any, value: Any, out: Any, priority: Any = 0) -> Any:
        """`init`, and then `pull`."""
        self._init("broadcast", key, value, out)
        return out

    def init_table(
        self,
        key: Key,
        dim: int,
        initializer: str = "zeros",
        *,
        scale: float = 0.01,
        seed: int | None = None,
        dtype: Any = "float32",
    ) -> None:
        """Makes a table with a row of `dim` values for every 64-bit id, which takes memory once it is used.

        A row starts as `zeros`, `uniform` within plus and minus `scale`, or `normal` with that deviation. That depends
        only on the id and `seed`, which by default follows from the key.
        """

        def check() -> tuple[Spec, str]:
            # A table that the servers have keeps its seed.
            made = self._backend.catalogue.specs.get(name := self._new_key(key, {}))
            spec = arguments.table_spec(
                name, dim, initializer, scale, made.seed if made and seed is None else seed, dtype
            )
            return spec, str(spec)

        with self._call():
            spec = self._backend.agree("init_table", check)
            is_random = initializer != "zeros" and scale
            if (
                is_random
                and seed is not None
                and (other := self._seeded.setdefault((initializer, spec.seed), spec.key)) != spec.key
            ):
                warnings.warn(
                    f"The tables {other!r} and {spec.key!r} have the same initializer and the seed {spec.seed}, so "
                    "their rows with the same id start alike. Give each its own seed.",
                    stacklevel=2,
                )
            self._backend.add([(spec, None)])
            self._likes[spec.key] = Like()

    def push(self, key: Any, value: Any, priority: Any = 0, *, row_ids: Any = None) -> None:
        """Sums each key's values, over the devices and in a synchronous store over the workers, and applies the sum.

        It goes to the optimizer or the updater, and without one it replaces the value. For a table, `value` has a row
        for each of `row_ids`, or is one of torch's sparse gradients. Rows with the same id are summed. Keys with a
        higher `priority` go first.
        """
        with self._call() as given:
            self._backend.push(self._agree("push", lambda: given.pushes(key, value, priority, row_ids), _keys), ())

    def pull(self, key: Any, out: Any = None, priority: Any = 0, ignore_sparse: bool = True) -> Any:
        """Copies each key's value to its `out`, and returns that. Without one, it makes arrays like those of `init`."""
        with self._call() as given:
            if out is None:
                specs = map(given.dense, key if isinstance(key, list | tuple) else [key])
                made = [self._likes.get(each.key, Like()).empty(each.shape, each.dtype) for each in specs]
                out = made if isinstance(key, list | tuple) else made[0]
            self._backend.pull(given.pulls(key, out))
        return out

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: Any = 0, *, row_ids: Any = None) -> Any:
        """`push`, and then `pull`, by default into `value`. For a table it pulls the rows of `row_ids`."""

        def check() -> tuple[list[Push], list[Pull]]:
            pushes = given.pushes(key, value, priority, row_ids)
            if out is not None or row_ids is not None or given.has_sparse:
                return pushes, given.pulls(key, value if out is None else out, row_ids)
            for spec, arrays, *_ in pushes:
                given.reader.check_writable(arrays, spec)
            return pushes, [Pull(each.spec, each.values) for each in pushes]

        with self._call() as given:
            pushes, pulls = self._agree("pushpull", check, lambda found: _keys([*found[0], *_of_rows(found[1])]))
            if pushes:
                self._backend.push(pushes, pulls)
                given.fill_outputs()
        return value if out is None else out

    def row_sparse_pull(
        self, key: Any, out: Any = None, priority: Any = 0, row_ids: Any = None, *, create: bool = True
    ) -> Any:
        """A table's row for each of `row_ids`, in their order, in `out` or in new arrays like `row_ids`.

        With `create=False` nothing is stored, and a row that was never used reads as what it would start with. For
        a key from `init`, the ids are positions on its first axis.
        """
        with self._call() as given:
            pulls, results = self._agree(
                "row_sparse_pull",
                lambda: given.row_pulls(key, out, row_ids, bool(create)),
                lambda found: [(each.spec.key, bool(create)) for each in found[0]],
            )
            self._backend.pull(pulls)
            given.fill_outputs()
        return out if out is not None else results if isinstance(key, list | tuple) else results[0]

    def num_rows(self, key: Key) -> int:
        """The rows that a table has."""
        with self._call() as given:
            return self._backend.count_rows(self._agree("num_rows", lambda: given.table(key), str))

    def row_ids(self, key: Key) -> Array:
        """The ids of a table's rows, as ascending `uint64`."""
        with self._call() as given:
            return np.sort(self._backend.row_ids(self._agree("row_ids", lambda: given.table(key), str)))

    def set_rows(self, key: Key, rows: Any, *, row_ids: Any) -> None:
        """Writes rows of a table, without the optimizer, whose state stays. Of rows with one id, the last is used."""
        self._set_rows(key, rows, row_ids)

    def delete_rows(self, key: Key, *, row_ids: Any) -> int:
        """Removes rows of a table, with their optimizer's state, and returns how many there were."""
        return self._delete_rows(key, row_ids)

    def evict(self, key: Key, *, idle_pushes: int) -> int:
        """Removes the rows that were not made, set or pushed during the table's last `idle_pushes`, and counts them."""

        def edit(given: Arguments, spec: Spec) -> Edit:
            if (pushes := whole_number("idle_pushes", idle_pushes)) < 0:
                raise ArgumentError(f"idle_pushes is {idle_pushes}. It must be 0 or more.")
            return Edit("evict", spec, number=min(pushes, 2**62))

        return self._edit("evict", key, edit) or 0

    def set_optimizer(self, optimizer: Any, *, keys: Any = None, **settings: Any) -> None:
        """`sgd`, `adagrad` or `adam`, with `learning_rate` and the settings of `torch.optim`, or one of MXNet's.

        It is for these `keys`, or else for all that have none of their own. A push is then a gradient. The state is
        kept if only settings change. In a table, only the rows that are pushed move or decay.
        """

        def change() -> Change:
            name, own = (optimizer, {}) if isinstance(optimizer, str) else mxnet.settings_of(optimizer)
            return {
                "kind": "optimizer",
                "optimizer": Optimizer.of(name, own | settings).to_dict(),
                "keys": key_list(keys),
            }

        self._configure("optimizer", change)

    def set_learning_rate(self, learning_rate: float, *, keys: Any = None) -> None:
        """For these `keys`, or else for the optimizer that was set without any."""

        def change() -> Change:
            rate = Optimizer.of("sgd", {"learning_rate": learning_rate}).settings["learning_rate"]
            return {"kind": "learning_rate", "learning_rate": rate, "keys": key_list(keys)}

        self._configure("learning_rate", change)

    def set_updater(self, updater: Updater | None) -> None:
        """Instead of an optimizer: `updater(key, pushed, stored)` changes the NumPy or CuPy array `stored` in place."""

        def change() -> Change:
            if updater is not None and not callable(updater):
                raise ArgumentTypeError(
                    f"The updater is {updater!r}. Pass a function of the key, the pushed and the stored."
                )
            if updater is not None and not self._backend.runs_updaters:
                raise ArgumentError("Servers run no Python updater, as no code crosses the network. Use set_optimizer.")
            return {"kind": "optimizer", "optimizer": None}

        with self._call():
            self._configure("updater", change)
            self._backend.catalogue.set_updater(updater)

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        """`{"type": "2bit", "threshold": 0.5}`, or the type `1bit` or `none`. It is for the floats of dense keys."""

        def change() -> Change:
            compression = Compression.of(compression_params)
            return {"kind": "compression", "compression": compression and compression._asdict()}

        self._configure("compression", change)

    def barrier(self) -> None:
        """Waits for the other workers, in `dist_async` for those that live, and raises what went wrong on the GPUs."""
        with self._call():
            self._backend.barrier()

    def save(self, path: str | os.PathLike[str], *, metadata: Mapping[str, Any] | None = None) -> None:
        """Writes everything but an updater to one file, which is replaced whole or not at all.

        `metadata` is the caller's own JSON, such as the step, which `load` brings back.
        """
        with self._call():
            name, own = self._agree("save", lambda: (file_name(path), checked_metadata(metadata)))
            self._backend.save(name, lambda rules: Manifest(rules, [], own))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replaces the keys, optimizers and compression by a checkpoint's, from a store of any kind and size."""
        with self._call(), self._backend.reading(name := self._agree("load", lambda: file_name(path))) as opened:
            self._backend.load(loading.everything(*opened, name), name, opened[0])
            self._stepped_by.clear()

    def save_optimizer_states(self, fname: str | os.PathLike[str], dump_optimizer: bool = False) -> None:
        """Writes the optimizers' states without the values. With `dump_optimizer`, loading sets the optimizers too."""
        self._save_states(fname, bool(dump_optimizer))

    def load_optimizer_states(self, fname: str | os.PathLike[str]) -> None:
        """Replaces the optimizers' states by those from `save_optimizer_states` or `save`. The values stay."""
        self._load_states(fname)
        self._stepped_by.clear()

    def close(self) -> None:
        """Closing again does nothing."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._lock:
            if not self._is_closed and os.getpid() == self._pid:
                self._is_closed = True
                self._backend.close(wait=error is None)

    def __repr__(self) -> str:
        return f"<KVStore {self._kind}: worker {self.rank} of {self.num_workers}>"

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("A store cannot be copied or pickled. Use its save, and a model's state_dict.")

    # MXNet's names.
    _set_updater, _barrier = set_updater, barrier

    @contextmanager
    def _call(self, refresh: bool = False) -> Iterator[Arguments]:
        if os.getpid() != self._pid:
            raise ArgumentError("This store belongs to the parent process. A forked child must not use it.")
        with self._lock, ArrayReader() as reader:
            if self._is_closed:
                raise ArgumentError("The store is closed. Create a new one.")
            if refresh:
                self._backend.refresh()
            yield Arguments(self._backend, reader)

    def _agree(
        self, call: str, check: Callable[[], Checked], describe: Callable[[Checked], object] = lambda _: ""
    ) -> Checked:
        """Runs the check. In a synchronous store, all the workers' results must have the same description."""
        return self._backend.agree(call, lambda: (found := check(), str(describe(found))))

    def _configure(self, setting: str, change: Callable[[], Change]) -> None:
        with self._call():
            self._backend.configure(self._agree(f"setting the {setting}", change, str))

    def _edit(self, call: str, key: Key, edit: Callable[[Arguments, Spec], Edit]) -> int | None:
        with self._call() as given:
            checked = self._agree(
                call, lambda: edit(given, given.table(key)), lambda each: (each.spec.key, each.number)
            )
            return self._backend.edit(checked)

    def _set_rows(self, key: Key, rows: Any, row_ids: Any, part_of: ModuleState | None = None) -> bool:
        """False if it was skipped as a repeat."""

        def edit(given: Arguments, spec: Spec) -> Edit:
            ids, taken = last_of_duplicates(*given.rows(spec, rows, row_ids))
            return Edit("set", spec, ids, [taken], part_of=part_of)

        return self._edit("set_rows", key, edit) is not None

    def _delete_rows(self, key: Key, row_ids: Any, part_of: ModuleState | None = None) -> int:
        def edit(given: Arguments, spec: Spec) -> Edit:
            return Edit("delete", spec, np.unique(given.reader.ids(row_ids)), part_of=part_of)

        return self._edit("delete_rows", key, edit) or 0

    def _save_states(self, path: Any, sets_optimizer: bool, only: Collection[Key] | None = None) -> None:
        def new_manifest(rules: Rules) -> Manifest:
            if not (rules.default.optimizer or rules.own or rules.stepped):
                raise ArgumentError("There is no optimizer whose states could be saved. Call set_optimizer first.")
            return Manifest(rules, [], {}, has_values=False, sets_optimizer=sets_optimizer, only=only)

        with self._call():
            self._backend.save(self._agree("save_optimizer_states", lambda: file_name(path)), new_manifest)

    def _load_states(self, path: Any, only: Collection[Key] | None = None) -> None:
        with self._call(refresh=True):
            name = self._agree("load_optimizer_states", lambda: file_name(path))
            with self._backend.reading(name) as opened:
                self._backend.load(loading.states(*opened, name, self._backend.catalogue, only), name, opened[0])

    def _own_rule(self, key: Key, refresh: bool = False) -> Rule | None:
        """The optimizer or updater that the store has been given for this key."""
        with self._call(refresh):
            return rules.of(key) if (rules := self._backend.catalogue.rules).is_set(key) else None

    def _step(self, steps: Sequence["TableStep"]) -> None:
        """The step of a torch optimizer, as one push."""

        def check() -> list[Push]:
            keys, ids, rows = ([each[field] for each in steps] for field in range(3))
            found = given.pushes(keys, rows, 0, ids, is_step=True)
            return [each._replace(optimizer=by_key[each.spec.key].optimizer) for each in found]

        by_key = {each.key: each for each in steps}
        with self._call() as given:
            pushes = self._agree("step", check, lambda found: [(each.spec.key, each.optimizer) for each in found])
            for key, optimizer in ((each.spec.key, each.optimizer) for each in pushes if each.optimizer):
                known, is_new = self._backend.catalogue.rules.stepped.get(key), by_key[key].is_new
                if known is None or known.states != optimizer.states or is_new:
                    change = {"kind": "stepped", "key": key, "optimizer": optimizer.to_dict(), "is_new": is_new}
                    self._backend.configure(change)
            self._backend.push(pushes, ())

    def _init(self, call: str, key: Any, value: Any, out: Any) -> None:
        def check() -> dict[Key, tuple[Spec, Any, Like, list[Any]]]:
            made: dict[Key, tuple[Spec, Any, Like, list[Any]]] = {}
            outputs, reader = dict(paired(key, out, "out")) if call == "broadcast" else {}, given.reader
            for name, own in paired(key, value, "value"):
                if len(own) > 1:
                    raise ArgumentError(f"The key {name!r} has {len(own)} values to start from. Pass one array.")
                array = reader.take(own[0], f"The value of {name!r}")
                spec = Spec(self._new_key(name, made), array.shape, array.dtype)
                taken = reader.matching(outputs.get(name, ()), spec, spec.shape, "output")
                made[name] = spec, array, reader.like(own[0]), taken
            return made

        with self._call() as given:
            made = self._agree(call, check, lambda found: ", ".join(str(each[0]) for each in found.values())).values()
            self._backend.add([(spec, array) for spec, array, _, _ in made])
            self._likes |= {spec.key: like for spec, _, like, _ in made}
            if call == "broadcast":
                self._backend.pull([Pull(spec, outputs) for spec, _, _, outputs in made])

    def _new_key(self, key: Any, others: Mapping[Key, object]) -> Key:
        """Checks that a key is new. In `dist_async`, another worker may have made it already."""
        name = checked_key(key)
        is_own = name in self._likes or self._kind != "dist_async"
        if name in others or (is_own and name in self._backend.catalogue.specs):
            raise ArgumentError(f"The key {name!r} has been made already. To change its value, push to it.")
        return name


class TableStep(NamedTuple):
    """A table's gradient, with the torch optimizer's settings. One that `is_new` starts its states anew."""

    key: Key
    ids: Any
    rows: Any
    optimizer: Optimizer | None
    is_new: bool


def _keys(items: Sequence[Push | Pull]) -> list[Key]:
    return [each.spec.key for each in items]


def _of_rows(pulls: Sequence[Pull]) -> list[Pull]:
    return [each for each in pulls if each.ids is not None]
