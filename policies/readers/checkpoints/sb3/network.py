"""The modules that the trainer's policies are made of, rebuilt from the names of their weights."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from policyrunner.policies.errors import ModelError
from policyrunner.policies.graphs import dims
from policyrunner.policies.limits import Limits
from policyrunner.policies.readers.checkpoints.layers import ACTIVATIONS, ARGUMENTS, Layers, activation_key
from policyrunner.policies.readers.checkpoints.sb3.saved import Saved, name_of
from policyrunner.policies.readers.checkpoints.sb3.spaces import EXPORT, Leaf
from policyrunner.policies.support.archives import AGAIN
from policyrunner.policies.support.pickles import Instance
from policyrunner.tensors import Array

_TORCH = re.compile(r"torch\.nn\.modules\.(activation|linear(?=\.Identity))\.(\w+)")
_NATURE_STRIDES = {"cnn.0": 4, "cnn.2": 2, "cnn.4": 1}


class Network(Layers):
    """A policy's graph in the making. It notes which weights it has used, and what its inputs are fed."""

    def __init__(self, weights: Mapping[str, Any], saved: Saved, limits: Limits) -> None:
        super().__init__(weights)
        self.saved, self.limits = saved, limits
        self.used: set[str] = set()
        self.fed: dict[str, dict[str, Any]] = {}  # the contract's `inputs`
        self._observed: dict[str, ir.Value] = {}  # each entry after preprocessing, for all extractors
        default = "Tanh" if saved.family.endswith("PPO") else "ReLU"
        self.hidden = _activation(
            saved.arguments.get("activation_fn", f"torch.nn.modules.activation.{default}")
        )

    def array(self, key: str, rank: int | None = None) -> Array:
        self.used.add(key)
        return super().array(key, rank)

    def has(self, module: str) -> bool:
        """Whether there is a layer of this name."""
        return f"{module}.weight" in self.weights

    def sized(self, key: str, *sizes: int | None) -> tuple[int, ...]:
        """The shape of a weight, which must have these sizes where they are given."""
        shape = tuple(self.weights[key].shape) if key in self.weights else self.array(key).shape
        if len(shape) != len(sizes) or any(
            size not in (None, n) for size, n in zip(sizes, shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in sizes)
            raise ModelError(
                f"the tensor {key!r} has the shape {shape}, where its spaces and other layers call for "
                f"({wanted}); if the network was changed by hand, {EXPORT}"
            )
        return shape

    def dense(self, x: ir.Value, module: str, outputs: int | None = None) -> ir.Value:
        """A linear layer that fits `x`."""
        outputs, _ = self.sized(f"{module}.weight", outputs, width(x))
        if f"{module}.bias" in self.weights:
            self.sized(f"{module}.bias", outputs)
        return self.linear(x, module)

    def mlp(self, x: ir.Value, module: str, has_head: bool = False) -> ir.Value:
        """A `Sequential` of linear layers, each with an activation unless it is the head. It may be empty."""
        index = 0
        while True:
            if f"{module}.{index}.ra_mean" in self.weights:
                x, index = self._renormalised(x, f"{module}.{index}"), index + 1
            if not self.has(f"{module}.{index}") and (index or not has_head):
                return x
            x = self.dense(x, f"{module}.{index}")
            if not has_head or self.has(f"{module}.{index + 2}"):
                x = self._activated(x, f"{module}.{index + 1}")
            index += 2

    def _activated(self, x: ir.Value, module: str) -> ir.Value:
        name, arguments = self.hidden
        if name != "prelu":
            return self.activation(x, name, **arguments)
        if self.sized(f"{module}.weight", None) != (1,):
            self.sized(f"{module}.weight", width(x))
        return self.op("PRelu", x, self.weight(f"{module}.weight"))

    def _renormalised(self, x: ir.Value, module: str) -> ir.Value:
        """CrossQ's batch renormalisation, which is a batch norm once training is over."""
        keys = [f"{module}.{name}" for name in ("scale", "bias", "ra_mean", "ra_var")]
        for key in keys:
            self.sized(key, width(x))
        self.used.add(f"{module}.steps")
        epsilon = self.saved.number("batch_norm_eps", 0.001)
        return self.op("BatchNormalization", x, *map(self.weight, keys), epsilon=epsilon)

    def features(self, extractor: str) -> ir.Value:
        """An input for each entry of the observation, through the trainer's preprocessing and extractor."""
        parts, choices = [], sum(sum(leaf.choices) for leaf in self.saved.observed.values())
        if choices > max(weight.size for weight in self.weights.values()):
            raise ModelError(f"no layer takes the {choices:,} choices of its observation; {AGAIN}")
        self.limits.check("tensor_bytes", 8 * choices, "the choices of its observation")
        for key, leaf in self.saved.observed.items():
            if key not in self._observed:
                self._observed[key] = self._preprocessed(key, leaf)
            x, module = self._observed[key], f"{extractor}.extractors.{key}" if key else extractor
            is_convolved = not leaf.choices and self.has(f"{module}.cnn.0")
            parts.append(self._nature(x, module) if is_convolved else self.flat(x))
        return self.op("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]

    def _preprocessed(self, key: str, leaf: Leaf) -> ir.Value:
        name = input_name(key)
        self.fed[name] = {"role": "observation"} | ({"keys": [key]} if key else {})
        if leaf.choices:
            return self._one_hot(name, leaf)
        x = self.batched(name, leaf.shape or (1,))
        return self.op("Div", x, 255.0) if leaf.is_image and self.saved.flag("normalize_images", True) else x

    def flat(self, x: ir.Value) -> ir.Value:
        """A batch of vectors."""
        return x if len(_row(x)) == 1 else self.op("Flatten", x)

    def _one_hot(self, name: str, leaf: Leaf) -> ir.Value:
        """The trainer takes each number for its own place, wherever the space starts."""
        self.fed[name] |= {"one_hot": False, "from_zero": False}
        x = self.batched(name, (leaf.size,), np.int64)
        if leaf.size > 1:
            x = self.op("Gather", x, np.repeat(np.arange(leaf.size, dtype=np.int64), leaf.choices), axis=1)
        places = np.concatenate([np.arange(count, dtype=np.int64) for count in leaf.choices])
        hot = self.cast(self.op("Equal", x, places), np.float32)
        if leaf.from_zero is None:
            return hot
        # Some members have no place then. The trainer fails on those, and so do we, by way of 0 / 0.
        found = self.op("ReduceSum", hot, np.array([1], np.int64))
        return self.op("Div", hot, self.cast(self.op("Equal", found, leaf.size), np.float32))

    def _nature(self, x: ir.Value, module: str) -> ir.Value:
        for layer, stride in _NATURE_STRIDES.items():
            channels, *sides = _row(x)
            filters, _, *kernel = self.sized(f"{module}.{layer}.weight", None, channels, None, None)
            self.sized(f"{module}.{layer}.bias", filters)
            if len(sides) != 2 or any(side < size for side, size in zip(sides, kernel, strict=True)):
                raise ModelError(
                    f"its observation is no image that the layer {module}.{layer} can take; {AGAIN}"
                )
            x = self.op("Relu", self.conv(x, f"{module}.{layer}", (stride, stride)))
        return self.op("Relu", self.dense(self.flat(x), f"{module}.linear.0"))

    def lstm(self, x: ir.Value, module: str, prefix: str = "") -> tuple[ir.Value, dict[str, ir.Value]]:
        """One step, with an input for each state. Also returns the outputs that are the next states."""
        _, hidden = self.sized(f"{module}.weight_hh_l0", None, None)
        count = next(n for n in itertools.count() if f"{module}.weight_hh_l{n}" not in self.weights)
        for layer in range(count):
            self.sized(f"{module}.weight_ih_l{layer}", 4 * hidden, hidden if layer else width(x))
            self.sized(f"{module}.weight_hh_l{layer}", 4 * hidden, hidden)
            for key in sorted(self.weights.keys() & {f"{module}.bias_{of}_l{layer}" for of in ("ih", "hh")}):
                self.sized(key, 4 * hidden)
        pairs = {f"{prefix}{name}_in": f"{prefix}{name}_out" for name in "hc"}
        states = [self.input(name, np.float32, (count, "batch", hidden)) for name in pairs]
        self.fed |= {name: {"role": "memory", "output": output} for name, output in pairs.items()}
        x, following = self.recurrent(x, module, states)
        return x, dict(zip(pairs.values(), following, strict=True))


def input_name(key: str) -> str:
    """The input for an entry of the observation."""
    return f"obs.{key}" if key else "obs"


def width(x: ir.Value) -> int:
    """The length of each vector of a batch."""
    return _row(x)[-1]


def _row(x: ir.Value) -> list[int]:
    return [size for size in (dims(x) or ())[1:] if isinstance(size, int)]


def _activation(given: object) -> tuple[str, dict[str, Any]]:
    """The name and the arguments of a class of torch's, or of a `functools.partial` of one."""
    positional: list[Any] = []
    named: dict[str, Any] = {}
    match given:
        case Instance(kind="functools.partial", state=[inner, list(positional), dict(named), *_]):
            given = inner
    found = _TORCH.fullmatch(given) if isinstance(given, str) else None
    name = activation_key(found[2]) if found else ""
    if name not in (*ACTIVATIONS, "prelu"):
        raise ModelError(f"it has an activation that we do not know, {name_of(given)}; {EXPORT}")
    if name == "prelu":  # its weights say all
        return name, {}
    known = ARGUMENTS.get(name, {})
    arguments = dict(zip([*known, "inplace"], positional, strict=False)) | named
    if isinstance(arguments.get("inplace"), bool):  # else it is Softplus's threshold
        del arguments["inplace"]
    for key, value in arguments.items():
        is_number = isinstance(value, int | float) and abs(value) < 1e30
        if key not in known or not (str(value) in ("none", "tanh") if name == "gelu" else is_number):
            raise ModelError(f"its activation {given} has an argument that we cannot follow, {key}; {EXPORT}")
    return name, arguments
