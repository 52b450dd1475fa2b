"""What a push does to each key."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from topocomm.documents import Field
from topocomm.kv import values
from topocomm.kv.compression import Compression
from topocomm.kv.keys import MOST_KEYS, Key, Spec, key_in
from topocomm.kv.optimizers import Optimizer

Updater = Callable[[Key, Any, Any], object]


class Rule(NamedTuple):
    """How a key is updated. With neither an optimizer nor an updater, the sum replaces the stored value.

    `epoch` changes when the optimizer's states must start anew.
    """

    optimizer: Optimizer | None = None
    epoch: int = 0
    updater: Updater | None = None

    @property
    def states(self) -> tuple[str, ...]:
        return self.optimizer.states if self.optimizer else ()

    @property
    def planes(self) -> range:
        """Those that a push changes."""
        return range(1 + len(self.states))

    def with_optimizer(self, optimizer: Optimizer | None, epoch: int) -> "Rule":
        """`epoch` is used only if the new optimizer cannot go on from this one's states."""
        new = Rule(optimizer, self.epoch, None if optimizer else self.updater)
        keeps_states = (new.states, bool(optimizer)) == (self.states, bool(self.optimizer))
        return new if keeps_states else new._replace(epoch=epoch)

    def apply(self, spec: Spec, stored: Any, gradient: Any, states: Sequence[Any], step: int) -> None:
        """Applies a summed push to flat arrays. An updater needs the whole of a value, or whole rows."""
        if self.optimizer:
            self.optimizer.update(spec, stored, gradient, states, step)
        elif self.updater:
            shape = (len(stored) // spec.size, *spec.shape) if spec.is_table else spec.shape
            with values.on(values.device_of(stored)):
                self.updater(spec.key, gradient.reshape(shape), stored.reshape(shape))
        else:
            values.copy(stored, gradient)


class Rules:
    """A store's compression, the rules of the keys that have their `own`, and the `default` for all the others.

    A table that gets no rule from either may be `stepped` by a torch optimizer, whose settings come with each push.
    """

    def __init__(self) -> None:
        self.default, self.own, self.stepped = Rule(), dict[Key, Rule](), dict[Key, Rule]()
        self.compression: Compression | None = None

    @property
    def only_sum(self) -> bool:
        return not (self.default.optimizer or self.default.updater or self.own or self.compression)

    def of(self, key: Key) -> Rule:
        return self.stepped[key] if self.is_stepped(key) else self.own.get(key, self.default)

    def is_set(self, key: Key) -> bool:
        """Whether the store has been given an optimizer or an updater for this key."""
        return bool((rule := self.own.get(key, self.default)).optimizer or rule.updater)

    def is_stepped(self, key: Key) -> bool:
        return key in self.stepped and not self.is_set(key)

    def for_push(self, key: Key, optimizer: Optimizer | None) -> Rule:
        """Another worker may just have changed the kind of optimizer, and the states are then that one's."""
        rule = self.of(key)
        if optimizer is None or self.is_set(key) or (rule.optimizer and rule.states != optimizer.states):
            return rule
        return rule._replace(optimizer=optimizer)

    def compression_of(self, spec: Spec) -> Compression | None:
        return self.compression if spec.is_float and not spec.is_table else None

    def to_dict(self, with_epochs: bool = False) -> dict[str, Any]:
        """An updater is code, and is left out. So are the epochs, which mean nothing in another store."""

        def listed(rule: Rule) -> dict[str, Any]:
            return {
                "optimizer": rule.optimizer and rule.optimizer.to_dict(),
                **({"epoch": rule.epoch} if with_epochs else {}),
            }

        groups: dict[str, dict[str, Any]] = {}
        for key, rule in self.own.items():
            entry = listed(rule)
            groups.setdefault(json.dumps(entry), entry | {"keys": []})["keys"].append(key)
        compression = self.compression and self.compression._asdict()
        stepped = [
            listed(rule) | {"key": key} for key, rule in self.stepped.items() if with_epochs or self.is_stepped(key)
        ]
        return {
            **listed(self.default),
            "optimizers": [*groups.values()],
            "stepped": stepped,
            "compression": compression,
        }

    @classmethod
    def parse(cls, field: Field) -> "Rules":
        def rule_in(entry: Field) -> Rule:
            epoch = entry["epoch"].optional(lambda each: each.integer(0, 2**62))
            return Rule(entry["optimizer"].optional(Optimizer.parse), epoch or 0)

        rules = cls()
        rules.default, rules.compression = rule_in(field), compression_in(field["compression"])
        for group in field["optimizers"].elements(MOST_KEYS):
            rules.own |= dict.fromkeys(keys_in(group["keys"]), rule_in(group))
        rules.stepped = {key_in(each["key"]): rule_in(each) for each in field["stepped"].elements(MOST_KEYS)}
        return rules


def compression_in(field: Field) -> Compression | None:
    return field.optional(lambda each: Compression.of(each.value))


def keys_in(field: Field) -> Iterable[Key]:
    return map(key_in, field.elements(MOST_KEYS))
