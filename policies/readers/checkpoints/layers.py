"""torch's layers as ONNX nodes. Weights are in torch's layout, and keep their names."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from policyrunner.policies.errors import ModelError
from policyrunner.policies.graphs import dims
from policyrunner.policies.graphs.builder import Builder
from policyrunner.tensors import Array
from policyrunner.tensors.errors import did_you_mean

OPSET = 18
BATCH = "batch"
# For each of torch's recurrent kinds: its operator, the places of ONNX's gates among torch's, and attributes.
RECURRENT_KINDS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}


class Layers(Builder):
    """A new model in float32, with a free batch axis. `weights` are looked up by a module's name."""

    def __init__(self, weights: Mapping[str, Any] | None = None) -> None:
        graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="policy")
        super().__init__(ir.Model(graph, ir_version=10, producer_name="policyrunner.checkpoints"))
        self.weights = weights or {}

    def batched(self, name: str, shape: Iterable[int], dtype: DTypeLike = np.float32) -> ir.Value:
        """A new input, with the batch ahead of this shape."""
        return self.input(name, dtype, (BATCH, *shape))

    def array(self, key: str, rank: int | None = None) -> Array:
        """One of the weights, as float32."""
        if key not in self.weights:
            raise ModelError(f"the tensor {key!r} is missing; {did_you_mean(key, self.weights)}")
        found = np.asarray(self.weights[key]).astype(np.float32, copy=False)
        if rank not in (None, found.ndim) or not found.size:
            raise ModelError(f"the tensor {key!r} has the shape {found.shape}, which its layer cannot take")
        return found

    def weight(self, key: str, rank: int | None = None) -> ir.Value:
        """One of the weights, as a constant."""
        return self.constant(self.array(key, rank), name=key)

    def optional(self, key: str, rank: int | None = None) -> ir.Value | None:
        """A weight that a layer can do without."""
        return self.weight(key, rank) if key in self.weights else None

    def linear(self, x: ir.Value, module: str) -> ir.Value:
        """`nn.Linear`, on a batch of vectors."""
        operands = x, self.weight(f"{module}.weight", 2), self.optional(f"{module}.bias", 1)
        return self.op("Gemm", *filter(None, operands), transB=1)

    def conv(self, x: ir.Value, module: str, stride: Sequence[int], padding: Sequence[int] = ()) -> ir.Value:
        """`nn.Conv1d` or `nn.Conv2d`, with a stride for each axis."""
        operands = x, self.weight(f"{module}.weight", len(stride) + 2), self.optional(f"{module}.bias", 1)
        return self.op(
            "Conv", *filter(None, operands), strides=list(stride), pads=[*(padding or [0] * len(stride))] * 2
        )

    def layer_norm(self, x: ir.Value, module: str, epsilon: float = 1e-5) -> ir.Value:
        """`nn.LayerNorm` with weights, over the last axis."""
        operands = x, self.weight(f"{module}.weight", 1), self.optional(f"{module}.bias", 1)
        return self.op("LayerNormalization", *filter(None, operands), epsilon=epsilon)

    def batch_norm(self, x: ir.Value, module: str, epsilon: float = 1e-5) -> ir.Value:
        """`nn.BatchNorm1d` or `nn.BatchNorm2d`, in evaluation mode."""
        mean, variance = (self.weight(f"{module}.running_{name}", 1) for name in ("mean", "var"))
        ones = np.ones(self.array(f"{module}.running_mean").shape, np.float32)
        scale, shift = self.optional(f"{module}.weight", 1), self.optional(f"{module}.bias", 1)
        return self.op(
            "BatchNormalization", x, scale or ones, shift or 0 * ones, mean, variance, epsilon=epsilon
        )

    def activation(self, x: ir.Value, name: str, **arguments: float) -> ir.Value:
        """An activation, named as in `torch.nn` or `torch.nn.functional`, with that one's arguments."""
        if (apply := ACTIVATIONS.get(activation_key(name))) is None:
            raise ModelError(f"the activation {name!r} is unknown; {did_you_mean(name.lower(), ACTIVATIONS)}")
        return apply(self, x, **arguments)

    def recurrent(
        self, x: ir.Value, module: str, states: Sequence[ir.Value], suffix: str = "_l{}"
    ) -> tuple[ir.Value, list[ir.Value]]:
        """One step of an `nn.LSTM` (given h and c) or an `nn.GRU` (given h), on a batch of vectors.

        States are shaped (layers, batch, hidden). Returns the last layer's result and the next states. A
        cell, whose keys have no layer's number, takes the suffix "".
        """
        op, gates, fixed = RECURRENT_KINDS["lstm" if len(states) == 2 else "gru"]
        count, _, hidden = dims(states[0]) or ()
        assert isinstance(count, int)
        first, following = np.array([0]), []

        def reordered(name: str, layer: int, rank: int) -> Array:
            key = f"{module}.{name}{suffix.format(layer)}"
            if rank == 1 and key not in self.weights:
                return np.zeros(len(self.array(key.replace("bias_", "weight_"), 2)), np.float32)
            found = self.array(key, rank)
            if len(found) % len(gates):
                raise ModelError(f"the tensor {key!r} has the shape {found.shape}, which no {op} has")
            return in_gate_order(found, gates)

        x = self.op("Unsqueeze", x, first)
        for layer in range(count):
            w, r = (
                self.constant(reordered(name, layer, 2)[None], name=f"{module}.{name}")
                for name in ("weight_ih", "weight_hh")
            )
            bias = np.concatenate([reordered(name, layer, 1) for name in ("bias_ih", "bias_hh")])[None]
            own = [
                self.op("Slice", s, first + layer, first + layer + 1, first) if count > 1 else s
                for s in states
            ]
            attributes = {"hidden_size": hidden} | fixed
            following.append(
                self.node(op, [x, w, r, bias, None, *own], attributes, 1 + len(states)).outputs[1:]
            )
            x = following[-1][0]
        joined = [
            self.op("Concat", *parts, axis=0) if count > 1 else parts[0]
            for parts in zip(*following, strict=True)
        ]
        return self.op("Squeeze", x, first), joined

    def to_proto(self, outputs: Mapping[str, ir.Value]) -> onnx.ModelProto:
        """The finished model."""
        self.finish(outputs)
        return ir.serde.serialize_model(self.model)


def in_gate_order(weights: Array, gates: list[int]) -> Array:
    """A recurrent layer's weights or biases, with their gates in ONNX's order."""
    return weights.reshape(len(gates), -1, *weights.shape[1:])[gates].reshape(weights.shape)


def activation_key(name: str) -> str:
    """The key in `ACTIVATIONS` of a name such as "LeakyReLU", "leaky_relu" or "nn.ELU"."""
    plain = name.rpartition(".")[2].lower().replace("_", "").replace("-", "")
    return {"swish": "silu", "lrelu": "leakyrelu", "none": "identity", "linear": "identity"}.get(plain, plain)


def _plain(op: str) -> Callable[..., ir.Value]:
    return lambda net, x: net.op(op, x)


def _with(op: str, argument: str, default: float) -> Callable[..., ir.Value]:
    """An operator whose `alpha` is an argument of torch's."""

    def apply(net: Layers, x: ir.Value, **given: float) -> ir.Value:
        if given.keys() - {argument}:
            raise ModelError(f"{op} takes only {argument}, not {', '.join(given)}")
        return net.op(op, x, alpha=float(given.get(argument, default)))

    return apply


def _hardtanh(net: Layers, x: ir.Value, min_val: float = -1.0, max_val: float = 1.0) -> ir.Value:
    return net.op("Clip", x, float(min_val), float(max_val))


def _gelu(net: Layers, x: ir.Value, approximate: str = "none") -> ir.Value:
    if approximate == "tanh":
        cube = net.op("Mul", net.op("Mul", x, x), x)
        inner = net.op("Mul", net.op("Add", x, net.op("Mul", cube, 0.044715)), math.sqrt(2 / math.pi))
        step = net.op("Tanh", inner)
    else:
        step = net.op("Erf", net.op("Mul", x, math.sqrt(0.5)))
    return net.op("Mul", net.op("Mul", x, 0.5), net.op("Add", step, 1.0))


def _rrelu(net: Layers, x: ir.Value, lower: float = 1 / 8, upper: float = 1 / 3) -> ir.Value:
    """Once training is over, its slope is no longer random."""
    return net.op("LeakyRelu", x, alpha=(lower + upper) / 2)


def _hardshrink(net: Layers, x: ir.Value, lambd: float = 0.5) -> ir.Value:
    return net.op("Where", net.op("LessOrEqual", net.op("Abs", x), lambd), 0.0, x)


def _softshrink(net: Layers, x: ir.Value, lambd: float = 0.5) -> ir.Value:
    return net.op("Sub", x, _hardtanh(net, x, -lambd, lambd))


def _softplus(net: Layers, x: ir.Value, beta: float = 1.0, threshold: float = 20.0) -> ir.Value:
    """Past torch's `threshold`, a softplus equals its input anyway."""
    return (
        net.op("Softplus", x)
        if beta == 1
        else net.op("Div", net.op("Softplus", net.op("Mul", x, beta)), beta)
    )


ACTIVATIONS: dict[str, Callable[..., ir.Value]] = {
    "relu": _plain("Relu"),
    "tanh": _plain("Tanh"),
    "elu": _with("Elu", "alpha", 1.0),
    "leakyrelu": _with("LeakyRelu", "negative_slope", 0.01),
    "silu": lambda net, x: net.op("Mul", x, net.op("Sigmoid", x)),
    "gelu": _gelu,
    "selu": _plain("Selu"),
    "celu": _with("Celu", "alpha", 1.0),
    "mish": _plain("Mish"),
    "sigmoid": _plain("Sigmoid"),
    "softplus": _softplus,
    "softsign": _plain("Softsign"),
    "relu6": lambda net, x: net.op("Clip", x, 0.0, 6.0),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda net, x: net.op("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "hardswish": _plain("HardSwish"),
    "logsigmoid": lambda net, x: net.op("Neg", net.op("Softplus", net.op("Neg", x))),
    "tanhshrink": lambda net, x: net.op("Sub", x, net.op("Tanh", x)),
    "softshrink": _softshrink,
    "hardshrink": _hardshrink,
    "rrelu": _rrelu,
    "softmax": lambda net, x: net.op("Softmax", x, axis=1),
    "logsoftmax": lambda net, x: net.op("LogSoftmax", x, axis=1),
    "identity": lambda net, x: x,
}
# The arguments that change an activation's result, in torch's order and with its defaults.
ARGUMENTS: dict[str, dict[str, float | str]] = {
    "elu": {"alpha": 1.0},
    "celu": {"alpha": 1.0},
    "leakyrelu": {"negative_slope": 0.01},
    "gelu": {"approximate": "none"},
    "softplus": {"beta": 1.0},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
    "softshrink": {"lambd": 0.5},
    "hardshrink": {"lambd": 0.5},
    "rrelu": {"lower": 1 / 8, "upper": 1 / 3},
}
