"""What a store holds, apart from the values: its keys, their rules and the user's metadata.

It changes only by `Change`s, which are JSON, so that every worker and server can keep a copy by applying the same ones.
"""

from collections import deque
from collections.abc import Callable, Container, Iterable
from itertools import islice
from typing import Any

from topocomm.documents import Field
from topocomm.errors import ArgumentError, UnknownKeyError
from topocomm.kv.history import History, NamedCall
from topocomm.kv.keys import MOST_KEYS, Key, Spec, key_in
from topocomm.kv.optimizers import Optimizer
from topocomm.kv.rules import Rule, Rules, Updater, compression_in, keys_in

# Its `kind` names a method of `Catalogue`, and its `version` is the one that it leads to. `call` is for `History`.
Change = dict[str, Any]
_KINDS = ("add", "optimizer", "learning_rate", "compression", "stepped", "states", "replace", "note")
_RECENT_CHANGES = 1024
_Step = Callable[[], None]


class Catalogue:
    """A key's place is where an asynchronous store keeps its values. A key that is loaded anew gets a new one."""

    def __init__(self) -> None:
        self.version, self.rules, self.history = 0, Rules(), History()
        self.specs: dict[Key, Spec] = {}
        self.places: dict[Key, int] = {}
        self.metadata: dict[str, Any] = {}
        self._recent = deque[Change](maxlen=_RECENT_CHANGES)

    def next(self, change: Change) -> Change:
        """The change, with the next version. It raises if the change cannot be made."""
        self.check(numbered := change | {"version": self.version + 1})
        return numbered

    def check(self, change: Change) -> None:
        self._checked(change)

    def apply(self, change: Change) -> None:
        """Applies a numbered change, wholly or not at all. One that it has had already is ignored."""
        if Field(change, "", ArgumentError)["version"].integer(0, 2**62) > self.version:
            self._checked(change)()

    def can_follow(self, change: Change) -> bool:
        """False if changes before this one are missing."""
        field = Field(change, "", ArgumentError)
        return field["version"].integer(0, 2**62) <= self.version + 1 or field["history"].value is not None

    def changes_since(self, version: int) -> list[Change]:
        if (count := self.version - version) > len(self._recent):
            return [self.snapshot()]
        return list(islice(reversed(self._recent), max(0, count)))[::-1]

    def snapshot(self) -> Change:
        """The one change that makes any catalogue equal to this one."""
        keys = listed_keys(self.specs.values(), self.places.values())
        whole = {"keys": keys, **self.rules.to_dict(with_epochs=True), "metadata": self.metadata}
        return {"kind": "replace", "version": self.version, "history": self.history.to_list(), **whole}

    def set_updater(self, updater: Updater | None) -> None:
        """For this process alone. It lasts until the default optimizer is set."""
        if not self.rules.default.optimizer:
            self.rules.default = self.rules.default._replace(updater=updater)

    def _checked(self, change: Change) -> _Step:
        field = Field(change, "", ArgumentError)
        step, version = getattr(self, f"_{field['kind'].choice(_KINDS)}")(field), field["version"].integer(0, 2**62)
        call, history = field["call"].optional(NamedCall.parse), field["history"].optional(History.parse)

        def apply() -> None:
            step()
            if history:
                self.history = history
                self._recent.clear()
            else:
                self._recent.append(change)
            if call:
                self.history.record(call, version)
            self.version = version

        return apply

    def _add(self, change: Field) -> _Step:
        specs, places = _keys_in(change)
        if made := [key for key in specs if key in self.specs]:
            raise ArgumentError(f"The key {made[0]!r} has been made already.")
        check_key_count(len(self.specs) + len(specs))

        def step() -> None:
            self.specs |= specs
            self.places |= places

        return step

    def _optimizer(self, change: Field) -> _Step:
        optimizer = change["optimizer"].optional(Optimizer.parse)
        return self._for_keys(change, lambda rule: rule.with_optimizer(optimizer, change["version"].value))

    def _learning_rate(self, change: Field) -> _Step:
        def changed(rule: Rule) -> Rule:
            if rule.optimizer is None:
                advice = "Name the keys with keys=" if self.rules.own else "Call set_optimizer first"
                raise ArgumentError(f"There is no optimizer whose learning rate could be set. {advice}.")
            settings = rule.optimizer.settings | {"learning_rate": change["learning_rate"].value}
            return rule._replace(optimizer=Optimizer.of(rule.optimizer.name, settings))

        return self._for_keys(change, changed)

    def _compression(self, change: Field) -> _Step:
        compression = compression_in(change["compression"])
        return lambda: setattr(self.rules, "compression", compression)

    def _stepped(self, change: Field) -> _Step:
        """A torch optimizer begins to train a table. If it `is_new`, it does not go on from another's states."""
        if (key := key_in(change["key"])) not in self.specs:
            raise UnknownKeyError.of(key)
        before = Rule() if change["is_new"].flag() else self.rules.stepped.get(key, Rule())
        rule = before.with_optimizer(Optimizer.parse(change["optimizer"]), change["version"].value)
        return lambda: self.rules.stepped.update({key: rule})

    def _states(self, change: Field) -> _Step:
        """The states begin an `epoch`, with what has been put beside the `keys`. With `rules`, it sets those too.

        One that `is_partial` is only for those keys, which a torch optimizer trains.
        """
        rules, (_, places), epoch = self.rules, _keys_in(change), change["epoch"].integer(0, 2**62)
        if any(self.places.get(key) != place for key, place in places.items()):
            raise ArgumentError("Another worker has just loaded a checkpoint. The states were not loaded.")
        source = change["rules"].optional(Rules.parse) or rules

        def begun(of_keys: dict[Key, Rule], among: Container[Key]) -> dict[Key, Rule]:
            return {key: rule._replace(epoch=epoch) for key, rule in of_keys.items() if key in among}

        def step() -> None:
            rules.default = rules.default.with_optimizer(source.default.optimizer, 0)._replace(epoch=epoch)
            rules.own, rules.stepped = begun(source.own, self.specs), begun(source.stepped, self.specs)

        return (lambda: rules.stepped.update(begun(source.stepped, places))) if change["is_partial"].value else step

    def _note(self, change: Field) -> _Step:
        """It only adds its call to the history."""
        return lambda: None

    def _replace(self, change: Field) -> _Step:
        (specs, places), rules = _keys_in(change), Rules.parse(change)
        metadata = {name: change["metadata"].value[name] for name in change["metadata"].names()}

        def step() -> None:
            updater = self.rules.default.updater
            self.specs, self.places, self.rules, self.metadata = specs, places, rules, metadata
            self.set_updater(updater)

        return step

    def _for_keys(self, change: Field, changed: Callable[[Rule], Rule]) -> _Step:
        """Changes the rules of the keys that the change names, or else the default."""
        if change["keys"].value is None:
            default = changed(self.rules.default)
            return lambda: setattr(self.rules, "default", default)
        own = {}
        for key in keys_in(change["keys"]):
            if key not in self.specs:
                raise UnknownKeyError.of(key)
            own[key] = changed(self.rules.of(key))
        return lambda: self.rules.own.update(own)


def listed_keys(specs: Iterable[Spec], places: Iterable[int]) -> list[dict[str, Any]]:
    """The `keys` of a change that adds or replaces them."""
    return [spec.to_dict() | {"place": place} for spec, place in zip(specs, places, strict=False)]


def check_key_count(count: int) -> None:
    if count > MOST_KEYS:
        raise ArgumentError(f"The store would have {count:,} keys, and holds at most {MOST_KEYS:,}. Use a table.")


def _keys_in(change: Field) -> tuple[dict[Key, Spec], dict[Key, int]]:
    found = [(Spec.parse(each), each["place"].integer(0, 2**63)) for each in change["keys"].elements(MOST_KEYS)]
    return {spec.key: spec for spec, _ in found}, {spec.key: place for spec, place in found}
