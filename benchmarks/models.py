"""The networks that the benchmarks time, and onnxruntime as their peer."""

import functools
import itertools
import math
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from benchmarks.timing import Call, Skip
from policyrunner.policies.policy import Policy
from policyrunner.tensors import Array

DENSE = {
    "small": ((4, 64, 64, 2), "Tanh"),
    "medium": ((17, 256, 256, 6), "Relu"),
    "large": ((48, 512, 256, 128, 12), "Relu"),
}


def normal(*shape: int, scale: float = 1.0) -> Array:
    return (scale * np.random.default_rng(shape).standard_normal(shape)).astype(np.float32)


def _layer(name: str, outputs: int, *inputs: int) -> dict[str, Array]:
    weights = normal(outputs, *inputs, scale=math.prod(inputs) ** -0.5)
    return {f"w{name}": weights, f"b{name}": normal(outputs, scale=0.1)}


def _model(signature: str, lines: list[str], weights: dict[str, Array]) -> onnx.ModelProto:
    body = "\n".join(lines)
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> net {signature} {{ {body} }}')
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights.values(), weights))
    return model


def dense(size: str) -> onnx.ModelProto:
    """One of `DENSE`, from `obs` to `out`."""
    return layers(*DENSE[size])


def layers(widths: tuple[int, ...], activation: str) -> onnx.ModelProto:
    """A dense network of these widths, from `obs` to `out`."""
    lines, weights, x = [], {}, "obs"
    for i, (fan_in, fan_out) in enumerate(itertools.pairwise(widths)):
        weights |= _layer(str(i), fan_out, fan_in)
        if i == len(widths) - 2:
            lines.append(f"out = Gemm<transB=1>({x}, w{i}, b{i})")
        else:
            lines.append(f"z{i} = Gemm<transB=1>({x}, w{i}, b{i}) h{i} = {activation}(z{i})")
            x = f"h{i}"
    return _model(f"(float[N, {widths[0]}] obs) => (float[N, {widths[-1]}] out)", lines, weights)


class _Stack:
    """A convolutional network under construction, from `obs` to `out`."""

    def __init__(self, channels: int, side: int) -> None:
        self.signature = f"float[N, {channels}, {side}, {side}] obs"
        self.channels, self.side, self.x = channels, side, "obs"
        self.lines: list[str] = []
        self.weights: dict[str, Array] = {}

    def add(self, operator: str, *more: str) -> str:
        self.lines.append(f"x{len(self.lines)} = {operator}({', '.join([self.x, *more])})")
        self.x = f"x{len(self.lines) - 1}"
        return self.x

    def _layer(self, operator: str, *shape: int) -> None:
        self.weights |= (weights := _layer(str(len(self.lines)), *shape))
        self.add(operator, *weights)

    def conv(self, channels: int, kernel: int, stride: int = 1, pad: int = 0) -> None:
        self._layer(
            f"Conv<strides={[stride] * 2}, pads={[pad] * 4}>", channels, self.channels, kernel, kernel
        )
        self.channels, self.side = channels, (self.side + 2 * pad - kernel) // stride + 1

    def head(self, hidden: int, actions: int) -> onnx.ModelProto:
        self.add("Flatten")
        self._layer("Gemm<transB=1>", hidden, self.channels * self.side**2)
        self.add("Relu")
        self._layer("Gemm<transB=1>", actions, hidden)
        self.lines[-1] = self.lines[-1].replace(self.x, "out", 1)
        return _model(f"({self.signature}) => (float[N, {actions}] out)", self.lines, self.weights)


def _plain_cnn(stack: _Stack, convolutions: list[tuple[int, int, int]], *head: int) -> onnx.ModelProto:
    for layer in convolutions:
        stack.conv(*layer)
        stack.add("Relu")
    return stack.head(*head)


def _impala() -> onnx.ModelProto:
    stack = _Stack(3, 64)
    for channels in (16, 32, 32):
        stack.conv(channels, 3, pad=1)
        stack.add("MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>")
        stack.side //= 2
        for _ in range(2):
            skipped = stack.x
            for _ in range(2):
                stack.add("Relu")
                stack.conv(channels, 3, pad=1)
            stack.add("Add", skipped)
    stack.add("Relu")
    return stack.head(256, 15)


CONVOLUTIONAL = {
    "grid": lambda: _plain_cnn(_Stack(3, 7), [(16, 2, 1), (32, 2, 1), (64, 2, 1)], 128, 7),
    "nature": lambda: _plain_cnn(_Stack(4, 84), [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512, 6),
    "impala": _impala,
}


def network(name: str) -> onnx.ModelProto:
    """One of `DENSE` or of `CONVOLUTIONAL`."""
    return dense(name) if name in DENSE else CONVOLUTIONAL[name]()


def lstm(inputs: int = 48, hidden: int = 256, actions: int = 12) -> onnx.ModelProto:
    """One step of an LSTM under a dense head, as robot policies are exported."""
    weights = _layer("1", 128, hidden) | _layer("2", actions, 128) | {"first": np.array([0])}
    weights["w"] = normal(1, 4 * hidden, inputs, scale=inputs**-0.5)
    weights["r"] = normal(1, 4 * hidden, hidden, scale=hidden**-0.5)
    weights["b"] = normal(1, 8 * hidden, scale=0.1)
    lines = [
        "steps = Unsqueeze(obs, first)",
        f'y, h_out, c_out = LSTM<hidden_size={hidden}>(steps, w, r, b, "", h_in, c_in)',
        "last = Squeeze(h_out, first) z = Gemm<transB=1>(last, w1, b1) h = Relu(z)",
        "out = Gemm<transB=1>(h, w2, b2)",
    ]
    state = f"float[1, N, {hidden}]"
    takes = f"float[N, {inputs}] obs, {state} h_in, {state} c_in"
    return _model(f"({takes}) => (float[N, {actions}] out, {state} h_out, {state} c_out)", lines, weights)


def chain(nodes: int) -> onnx.ModelProto:
    """That many nodes, each of which reads the one before."""
    lines = [f"x{i + 1} = Tanh(x{i})" if i % 2 else f"x{i + 1} = Add(x{i}, b)" for i in range(nodes)]
    return _model(f"(float[N, 8] x0) => (float[N, 8] x{nodes})", lines, {"b": normal(8)})


def corpus() -> list[Path]:
    """The real policies that lie beside the checkout, or where `POLICYRUNNER_CORPUS` says."""
    root = Path(os.environ.get("POLICYRUNNER_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))
    if not (files := sorted(root.glob("*/*.onnx"))):
        raise Skip("the corpus is absent")
    return files


def feeds_for(policy: Policy, batch: int) -> dict[str, Array]:
    """Inputs from 0 to 1, which suit observations, masks and indices alike."""
    rng = np.random.default_rng(0)
    return {spec.name: rng.uniform(0.1, 1, spec.at(batch)).astype(spec.dtype) for spec in policy.inputs}


def bound(policy: Policy, batch: int) -> Call:
    """`Binding.run`, ready to call."""
    binding = policy.bind(batch)
    for name, array in feeds_for(policy, batch).items():
        binding.inputs[name].data[...] = array
    return binding.run


def session_of(model: onnx.ModelProto | Path) -> onnxruntime.InferenceSession:
    """onnxruntime on one thread, with all of its optimisations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    source = model if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def session_run(session: onnxruntime.InferenceSession, feeds: dict[str, Array]) -> Call:
    """`InferenceSession.run`, with nothing built during the call."""
    return functools.partial(session.run, [output.name for output in session.get_outputs()], feeds)


def io_binding(session: onnxruntime.InferenceSession, feeds: dict[str, Array]) -> Call:
    """`run_with_iobinding` over preallocated inputs and outputs."""
    binding = session.io_binding()
    results = dict(zip([out.name for out in session.get_outputs()], session.run(None, feeds), strict=True))
    for bind, arrays in [(binding.bind_ortvalue_input, feeds), (binding.bind_ortvalue_output, results)]:
        for name, array in arrays.items():
            bind(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
    call = functools.partial(session.run_with_iobinding, binding)
    call.arrays = feeds, results  # the binding only borrows their memory
    return call


def openvino(model: onnx.ModelProto, feeds: dict[str, Array]) -> Call:
    """OpenVINO at its quickest: in float32 on one thread, compiled for these shapes, and copying nothing."""
    sys.modules["openvino.tools"] = None  # its converter sends telemetry
    try:
        import openvino as ov
    except ImportError:
        raise Skip("it needs `pip install --no-deps openvino`") from None
    core = ov.Core()
    graph = core.read_model(model.SerializeToString())
    graph.reshape({name: list(array.shape) for name, array in feeds.items()})
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    request = core.compile_model(graph, "CPU", options).create_infer_request()
    for result, expected in zip(
        request.infer(feeds).values(), session_of(model).run(None, feeds), strict=True
    ):
        np.testing.assert_allclose(result, expected, atol=1e-4)
    return functools.partial(ov._pyopenvino.InferRequest.infer, request, {}, True, False)
