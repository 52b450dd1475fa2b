"""SGD, Adagrad and Adam, as `torch.optim` or MXNet defines them, on NumPy or CuPy arrays."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from topocomm.documents import Field
from topocomm.errors import ArgumentError
from topocomm.kv import values
from topocomm.kv.keys import Spec
from topocomm.text import check_choice, listing

_COMMON = {"weight_decay": 0.0, "rescale_grad": 1.0, "clip_gradient": 0.0, "like_mxnet": False}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"learning_rate": 1e-3, "momentum": 0.0, "dampening": 0.0, "nesterov": False},
    "adagrad": {"learning_rate": 1e-2, "lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-10},
    "adam": {"learning_rate": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "decoupled_weight_decay": False}
    | {"like_dense_adam": False},
}
_ALIASES = {"lr": "learning_rate", "wd": "weight_decay", "epsilon": "eps"}
# On the host an update goes by blocks, so that its several passes stay in the cache.
_BLOCK = 1 << 15


class Optimizer(NamedTuple):
    name: str
    settings: dict[str, Any]

    @classmethod
    def of(cls, name: str, given: Mapping[str, Any]) -> "Optimizer":
        check_choice("optimizer", name := name.lower() if isinstance(name, str) else name, tuple(_DEFAULTS))
        settings = _DEFAULTS[name] | _COMMON
        given = {_ALIASES.get(each, each): value for each, value in given.items()}
        if name == "adam" and isinstance(given.get("betas"), list | tuple) and len(given["betas"]) == 2:
            given["beta1"], given["beta2"] = given.pop("betas")
        for setting, value in given.items():
            if setting not in settings:
                raise ArgumentError(f"{name} has no setting {setting!r}. It has {listing(settings)}.")
            limit = 1 if setting.startswith("beta") else math.inf
            if not isinstance(value, numbers.Real | np.bool_) or not 0 <= float(value) < limit:
                bounds = "from 0 to below 1" if limit == 1 else "from 0"
                raise ArgumentError(f"{setting} is {value!r}. It must be a number {bounds}.")
            settings[setting] = type(settings[setting])(value)
        if settings.get("nesterov") and (not settings["momentum"] or settings["dampening"]):
            raise ArgumentError("nesterov needs a momentum, and no dampening.")
        return cls(name, settings)

    @classmethod
    def parse(cls, field: Field) -> "Optimizer":
        return cls.of(field["name"].text(), {name: field.value[name] for name in field.names() if name != "name"})

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, **self.settings}

    @property
    def states(self) -> tuple[str, ...]:
        """The names of its states, which start as zeros. Optimizers with the same can take over from each other."""
        if self.name == "sgd":
            # MXNet's holds steps, which the learning rate has scaled, where torch's holds gradients.
            name = "velocity" if self.settings["like_mxnet"] else "momentum_buffer"
            return (name,) if self.settings["momentum"] else ()
        return ("sum",) if self.name == "adagrad" else ("exp_avg", "exp_avg_sq")

    def update(self, spec: Spec, weights: Any, gradient: Any, states: Sequence[Any], step: int) -> None:
        """Updates flat weights in place, and leaves the gradient as it is. The first `step` is 1."""
        device = values.device_of(weights)
        block, rule = _BLOCK if device is None else max(1, len(weights)), getattr(self, f"_{self.name}")
        decay, rescale, clip = (self.settings[each] for each in ("weight_decay", "rescale_grad", "clip_gradient"))
        is_mxnets_adagrad = self.name == "adagrad" and self.settings["like_mxnet"]
        is_decoupled, xp = self.settings.get("decoupled_weight_decay") or is_mxnets_adagrad, values.library_on(device)
        # As in MXNet, Adam clips the gradient with its decay, and the others before it.
        clip_before, clip_after = (0, clip) if self.name == "adam" else (clip, 0)
        with values.on(device), np.errstate(all="ignore"):
            for part in (slice(first, first + block) for first in range(0, len(weights), block)):
                stored = weights[part]
                wide, slope = stored.astype(spec.wide, copy=False), gradient[part].astype(spec.wide, copy=False)
                if rescale != 1:
                    slope = slope * rescale
                if clip_before:
                    slope = xp.clip(slope, -clip, clip)
                if decay and is_decoupled:
                    wide *= 1 - self.settings["learning_rate"] * decay
                elif decay:
                    slope = slope + decay * wide
                if clip_after:
                    slope = xp.clip(slope, -clip, clip)
                wide -= rule(xp, slope, step, spec.is_table, *(each[part] for each in states))
                if wide is not stored:
                    stored[...] = wide

    def _sgd(self, xp: Any, slope: Any, step: int, is_sparse: bool, buffer: Any = None) -> Any:
        rate = self.settings["learning_rate"]
        if buffer is not None:
            if self.settings["like_mxnet"]:
                slope, rate = rate * slope, 1
            momentum, dampening = self.settings["momentum"], self.settings["dampening"] * (step > 1)
            buffer *= momentum
            buffer += (1 - dampening) * slope if dampening else slope
            slope = slope + momentum * buffer if self.settings["nesterov"] else buffer
        return rate * slope

    def _adagrad(self, xp: Any, slope: Any, step: int, is_sparse: bool, total: Any) -> Any:
        total += slope * slope
        rate = self.settings["learning_rate"] / (1 + (step - 1) * self.settings["lr_decay"])
        return rate * (slope / (xp.sqrt(total + self.settings["initial_accumulator_value"]) + self.settings["eps"]))

    def _adam(self, xp: Any, slope: Any, step: int, is_sparse: bool, mean: Any, square: Any) -> Any:
        beta1, beta2, eps = (self.settings[each] for each in ("beta1", "beta2", "eps"))
        mean += (1 - beta1) * (slope - mean)
        square += (1 - beta2) * (slope * slope - square)
        root = math.sqrt(1 - beta2**step)
        rate = self.settings["learning_rate"] * root / (1 - beta1**step)
        # SparseAdam and MXNet add eps before the correction of the bias, and torch's Adam after it.
        is_before = (is_sparse and not self.settings["like_dense_adam"]) or self.settings["like_mxnet"]
        return rate * (mean / (xp.sqrt(square) + eps * (1 if is_before else root)))
