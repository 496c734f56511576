"""Activation functions. Those that are missing here (Gelu, Mish, Swish...) are expanded from the standard."""

import math
from collections.abc import Callable

import numpy as np

from policyrunner.policies.ops.reductions import total
from policyrunner.policies.ops.registry import op
from policyrunner.tensors import Array


@op("Relu")
def relu(x: Array) -> Array:
    return np.maximum(x, 0)


@op("LeakyRelu", widens=True)
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return np.where(x < 0, x * alpha, x)


@op("PRelu")
def prelu(x: Array, slope: Array) -> Array:
    return np.where(x < 0, x * np.broadcast_to(slope, x.shape), x)


@op("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@op("Elu", widens=True)
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@op("Selu", widens=True)
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return gamma * elu(x, alpha=alpha)


@op("Sigmoid", widens=True)
def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


@op("HardSigmoid", widens=True)
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


@op("Softplus", widens=True)
def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@op("Softsign", widens=True)
def softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


@op("Softmax", since=13)
def softmax(x: Array, *, axis: int = -1) -> Array:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / total(weights, (axis,))


@op("LogSoftmax", since=13, widens=True)
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    """The largest weight is 1 exactly; leaving it out of the sum keeps log-probabilities near 0 precise."""
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    others = np.exp(shifted) - hardmax(x, axis=axis)
    return shifted - np.log1p(total(others, (axis,)))


@op("Hardmax", since=13)
def hardmax(x: Array, *, axis: int = -1) -> Array:
    chosen = np.zeros_like(x)
    if x.size:
        np.put_along_axis(chosen, x.argmax(axis, keepdims=True), 1, axis)
    return chosen


def _flattening(function: Callable[[Array], Array]) -> Callable[..., Array]:
    """Before opset 13, the dimensions from `axis` onward are treated as one."""

    def flattened(x: Array, *, axis: int = 1) -> Array:
        return function(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))).reshape(x.shape)

    return flattened


op("Softmax")(_flattening(softmax))
op("LogSoftmax", widens=True)(_flattening(log_softmax))
op("Hardmax")(_flattening(hardmax))
