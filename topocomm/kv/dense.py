"""The dense keys of a synchronous store.

Every holder has a copy of each value, so that a pull needs nobody else, and owns a part of the updates and their state.
A push is a reduce-scatter, an update at the owners, and an all-gather.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from topocomm.kv import values
from topocomm.kv.compression import Compression
from topocomm.kv.holders import Holders, HostSums
from topocomm.kv.keys import Array, Key, Push, Spec
from topocomm.kv.rules import Rule, Rules

# A smaller value has one owner, and travels in a bucket with others.
SPLIT_BYTES, BUCKET_BYTES = 1 << 20, 16 << 20
_GRAIN = 32


@dataclass
class Value:
    spec: Spec
    # The elements that each rank owns, in the order of the ranks.
    counts: list[int]
    # These have an entry for each member.
    copies: list[Any]
    states: list[list[Any]] = field(default_factory=list)
    # By member, or with one holder by the place in the list of values.
    residuals: dict[int, Any] = field(default_factory=dict)
    step: int = 0
    epoch: int = 0

    @property
    def is_split(self) -> bool:
        return self.spec.size * self.spec.dtype.itemsize >= SPLIT_BYTES

    def owned(self, rank: int) -> slice:
        return slice(sum(self.counts[:rank]), sum(self.counts[: rank + 1]))


class Dense:
    def __init__(self, holders: Holders, sums: HostSums) -> None:
        self.holders, self._sums = holders, sums
        self.values: dict[Key, Value] = {}
        self._load = [0] * holders.size

    def add(self, spec: Spec, whole: Any, states: Sequence[Any] = (), step: int = 0) -> Value:
        """Stores a value and its optimizer's states, from whole arrays on any device."""
        holders, size = self.holders, spec.size
        copies = [values.copied(whole, holders.devices[0])]
        copies += [values.empty(size, spec.dtype, each) for each in holders.devices[1:]]
        if len(copies) > 1:
            holders.call("broadcast", copies, copies)
        value = Value(spec, [0] * holders.size, copies)
        if value.is_split:
            cuts = [min(size, -(-size * rank // holders.size // _GRAIN) * _GRAIN) for rank in range(holders.size + 1)]
            value.counts = np.diff(cuts).tolist()
        else:
            value.counts[owner := self._load.index(min(self._load))] = size
            self._load[owner] += size
        value.states, value.step = self.owned_states(value, states), step
        self.values[spec.key] = value
        return value

    def owned_states(self, value: Value, states: Sequence[Any]) -> list[list[Any]]:
        """Each member's part of whole states."""
        places = self.holders.places.items() if states else ()
        return [[values.copied(each[value.owned(rank)], device) for each in states] for rank, device in places]

    def following(self, key: Key, rules: Rules) -> Value:
        """A key's value. Its optimizer's states are dropped if it has been given an optimizer that cannot use them."""
        if (value := self.values[key]).epoch != (epoch := rules.of(key).epoch):
            value.states, value.step, value.epoch = [], 0, epoch
        return value

    def adopt_residuals(self, value: Value, residuals: Iterator[Any]) -> None:
        """Shares out the residuals of an earlier set of holders, so that nothing that was pushed is lost."""
        holders = self.holders
        for slot, residual in enumerate(residuals):
            if holders.size == 1:
                value.residuals[slot] = residual
            elif (rank := slot % holders.size) in holders.members:
                parts = [residual, *([value.residuals[rank]] if rank in value.residuals else ())]
                value.residuals[rank] = self._sums.total(parts, holders.places[rank])

    def whole_state(self, value: Value, number: int) -> Array:
        holders, wide = self.holders, value.spec.wide
        if not value.states or not value.spec.size:
            return np.zeros(value.spec.size, wide)
        out = [values.empty(value.spec.size, wide, each) for each in holders.devices]
        holders.call("all_gather", [each[number] for each in value.states], out, value.counts)
        whole: Array = values.placed(out[0], None)
        return whole

    def pull(self, value: Value, outputs: Sequence[Any]) -> None:
        devices = self.holders.devices
        for out in outputs:
            device = values.device_of(out)
            values.copy(out, value.copies[devices.index(device) if device in devices else 0])

    def push(self, pushes: Sequence[Push], rules: Rules) -> None:
        for bucket in self._buckets([each for each in pushes if each.spec.size], rules):
            if self.holders.size == 1:
                self._push_alone(bucket[0], rules)
            else:
                self._push_together(bucket, rules)

    def _buckets(self, pushes: Sequence[Push], rules: Rules) -> Iterator[list[Push]]:
        """Groups the pushes by the order of the keys alone, so that the buckets are the same on every worker."""
        bucket, nbytes = list[Push](), 0

        def kind_of(spec: Spec) -> object:
            return spec.dtype, bool(rules.of(spec.key).optimizer)

        for push in pushes:
            spec = push.spec
            if self.holders.size == 1 or self.values[spec.key].is_split:
                yield [push]
                continue
            if bucket and (kind_of(spec) != kind_of(bucket[0].spec) or nbytes >= BUCKET_BYTES):
                yield bucket
                bucket, nbytes = [], 0
            bucket.append(push)
            nbytes += spec.size * spec.dtype.itemsize
        if bucket:
            yield bucket

    def _push_alone(self, push: Push, rules: Rules) -> None:
        (spec, given, *_), (device,) = push, self.holders.devices
        value, rule = self.following(spec.key, rules), rules.of(spec.key)
        if compression := rules.compression_of(spec):
            # Those of devices or workers that push no more.
            for slot in sorted(each for each in value.residuals if each >= len(given)):
                parts = [value.residuals.pop(each) for each in (slot, slot % len(given)) if each in value.residuals]
                value.residuals[slot % len(given)] = self._sums.total(parts, device)
            codes = (self._encode(value, slot, values.flat(each), compression) for slot, each in enumerate(given))
            packed = [compression.pack(each) for each in codes]
            gradient = self._decode(spec, [values.placed(each, device) for each in packed], spec.size, compression)
        else:
            gradient = self._sums.total(given, device)
        if rule.updater and len(given) == 1:
            gradient = values.copied(gradient, device)
        rule.apply(spec, value.copies[0], gradient, self._states(value, rule)[0], value.step + 1)
        value.step += 1

    def _push_together(self, bucket: list[Push], rules: Rules) -> None:
        holders, spec = self.holders, bucket[0].spec
        # By owner, so that each rank's part of the bucket is in one piece.
        bucket = sorted(bucket, key=lambda each: [not count for count in self.values[each.spec.key].counts])
        stored, rule = [self.following(each.spec.key, rules) for each in bucket], rules.of(spec.key)
        counts = [sum(each) for each in zip(*(value.counts for value in stored), strict=True)]
        starts = list(accumulate((each.spec.size for each in bucket), initial=0))
        owned = [slice(sum(counts[:rank]), sum(counts[: rank + 1])) for rank in holders.members]
        gradients = list(zip(*map(self._by_member, bucket), strict=True))
        is_in_place = len(bucket) == 1 and not rule.updater
        whole = stored[0].copies if is_in_place else [values.empty(starts[-1], spec.dtype, d) for d in holders.devices]
        compression = rules.compression_of(spec)
        if not compression and not rule.optimizer:
            holders.call("all_reduce", list(map(_joined, gradients)), whole)
        else:
            if compression:
                sums = self._exchange_codes(stored, gradients, counts, compression)
            else:
                sums = [values.empty(counts[rank], spec.dtype, device) for rank, device in holders.places.items()]
                holders.call("reduce_scatter", list(map(_joined, gradients)), sums, counts)
            for member, total in enumerate(sums):
                self._update_owned(stored, member, total, whole[member][owned[member]], rules, is_in_place)
            holders.call("all_gather", [each[part] for each, part in zip(whole, owned, strict=True)], whole, counts)
        for value, place in zip(stored, map(slice, starts, starts[1:]), strict=True):
            if rule.updater:
                # Once in each process, as it may count its calls.
                rule.apply(value.spec, value.copies[0], whole[0][place], (), 0)
                if len(value.copies) > 1:
                    holders.call("broadcast", value.copies, value.copies)
            elif not is_in_place:
                for own, each in zip(value.copies, whole, strict=True):
                    values.copy(own, each[place])
            value.step += 1

    def _update_owned(
        self, stored: Sequence[Value], member: int, total: Any, result: Any, rules: Rules, is_in_place: bool
    ) -> None:
        if not rules.of(stored[0].spec.key).optimizer:
            values.copy(result, total)
            return
        start = 0
        for value in stored:
            own = value.copies[member][value.owned(self.holders.members[member])]
            rule = rules.of(value.spec.key)
            rule.apply(value.spec, own, total[start:][: len(own)], self._states(value, rule)[member], value.step + 1)
            if not is_in_place:
                values.copy(result[start:][: len(own)], own)
            start += len(own)

    def _by_member(self, push: Push) -> list[Any]:
        """Each member's sum. A value goes to a member on its own device if it can, and one with none adds zeros."""
        devices, dealt = self.holders.devices, [list[Any]() for _ in self.holders.devices]
        for each in push.values:
            near = [member for member, device in enumerate(devices) if device == values.device_of(each)]
            dealt[min(near or range(len(devices)), key=lambda member: len(dealt[member]))].append(each)
        return [
            self._sums.total(own, device) if own else values.zeros(push.spec.size, push.spec.dtype, device)
            for own, device in zip(dealt, devices, strict=True)
        ]

    def _states(self, value: Value, rule: Rule) -> list[list[Any]]:
        if not rule.states:
            return [[]] * len(value.copies)
        if not value.states:
            value.states = [
                [values.zeros(value.counts[rank], value.spec.wide, device) for _ in rule.states]
                for rank, device in self.holders.places.items()
            ]
        return value.states

    def _exchange_codes(
        self, stored: list[Value], gradients: Sequence[Sequence[Any]], counts: list[int], compression: Compression
    ) -> list[Any]:
        """A reduce-scatter of compressed gradients. Returns each member's part of the sum."""
        holders, lengths, sent = self.holders, list(map(compression.packed_length, counts)), []
        for rank, own in zip(holders.members, gradients, strict=True):
            encoded = [self._encode(value, rank, each, compression) for value, each in zip(stored, own, strict=True)]
            codes = _joined(encoded)
            parts = zip(accumulate(counts, initial=0), counts, strict=False)
            sent.append(_joined([compression.pack(codes[start:][:count]) for start, count in parts]))
        got = [values.empty(holders.size * lengths[rank], sent[0].dtype, d) for rank, d in holders.places.items()]
        holders.call("all_to_all", sent, got, lengths)
        return [
            self._decode(stored[0].spec, list(each.reshape(holders.size, lengths[rank])), counts[rank], compression)
            for rank, each in zip(holders.members, got, strict=True)
        ]

    def _encode(self, value: Value, slot: int, gradient: Any, compression: Compression) -> Any:
        device = values.device_of(gradient)
        if slot not in value.residuals:
            value.residuals[slot] = values.zeros(len(gradient), value.spec.wide, device)
        value.residuals[slot] = values.placed(value.residuals[slot], device)
        return compression.encode(value.spec.key, gradient, value.residuals[slot])

    def _decode(self, spec: Spec, packed: Sequence[Any], count: int, compression: Compression) -> Any:
        device = values.device_of(packed[0])
        total = values.zeros(count, spec.wide, device)
        with values.on(device):
            for each in packed:
                total += compression.decode(compression.unpack(each, count), spec.wide)
            return total.astype(spec.dtype, copy=False)


def _joined(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    whole, start = values.empty(sum(map(len, parts)), parts[0].dtype, values.device_of(parts[0])), 0
    for each in parts:
        values.copy(whole[start : (start := start + len(each))], each)
    return whole
