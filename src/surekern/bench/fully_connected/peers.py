"""Other libraries' fully connected layers, each with its weights prepared as it likes best.

Each function takes x, the (N, K) weights of one or more layers, and a bias. It returns a job that
gives x to every layer and returns the first one's result.
"""

import os
import sys
import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np

from surekern.bench.workload import Job
from surekern.core.numbers import Array
from surekern.core.threads import get_num_threads

Peer: TypeAlias = Callable[[Array, list[Array], Array], Job]

STATIC_SCALES = 0.02, 0.01, 4.0
"""Of x, the weights and y. Each zero point is in the middle of its type."""


def for_each(layers: list[Any], x: Any) -> Job:
    (first, *others) = layers
    return (lambda: [layer(x) for layer in layers][0]) if others else lambda: first(x)  # noqa: RUF015


def _numpy(x: Array, weights: list[Array], bias: Array) -> Job:
    def layer(transposed: Array) -> Any:
        def run(x: Array) -> Array:
            y = x @ transposed
            y += bias
            return y

        return run

    return for_each([layer(w.T) for w in weights], x)


def _torch_peer(make: Callable[[Any, Any, Any, Any], Any]) -> Peer:
    def peer(x: Array, weights: list[Array], bias: Array) -> Job:
        import torch

        from surekern.core.tensors import to_tensor

        rows, added = to_tensor(x), to_tensor(bias)
        with warnings.catch_warnings():
            # Its quantised tensors are deprecated.
            warnings.simplefilter("ignore")
            return for_each([make(torch, rows, to_tensor(w), added) for w in weights], rows)

    return peer


@_torch_peer
def _pytorch(torch: Any, x: Any, weight: Any, bias: Any) -> Any:
    return lambda x: torch.nn.functional.linear(x, weight, bias)


@_torch_peer
def _onednn(torch: Any, x: Any, weight: Any, bias: Any) -> Any:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, packed, bias, "none", [], "")


@_torch_peer
def _pytorch_dynamic(torch: Any, x: Any, weight: Any, bias: Any) -> Any:
    """What `quantize_dynamic` runs. Its inputs have 7 bits, which keeps its sums exact."""
    steps = torch.quantize_per_tensor(weight, weight.abs().max().item() / 127, 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(steps, bias)
    linear = torch.ops.quantized.linear_dynamic.default
    return lambda x: linear(x, packed, True)


def quantized_model(model: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return import_module("torch.ao.quantization").quantize_dynamic(model)


def _model(x: Array, nodes: list[tuple[Any, ...]], constants: dict[str, Any]) -> bytes:
    """Return an ONNX model of (operator, inputs, output) nodes. Its outputs start with "y"."""
    from onnx import helper, numpy_helper

    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    made = [
        helper.make_node(op.removeprefix("ms."), inputs, [output], domain=domain)
        for op, inputs, output in nodes
        for domain in ["com.microsoft" * op.startswith("ms.")]
    ]
    graph = helper.make_graph(
        made,
        "layers",
        [helper.make_tensor_value_info("x", kind, x.shape)],
        [helper.make_tensor_value_info(name, kind, None) for *_, name in nodes if name[0] == "y"],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def runtime_session(model: bytes | str) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = import_module("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _in_onnx_runtime(x: Array, model: bytes) -> Job:
    session = runtime_session(model)
    names, feed = [each.name for each in session.get_outputs()], {"x": x}
    return lambda: session.run(names, feed)[0]


def _in_openvino(x: Array, model: bytes) -> Job:
    # Importing OpenVINO reports to Intel, unless this module cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    core = import_module("openvino").Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": get_num_threads(),
        # Pinning would outlast the job, and hold the other sides' threads too.
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]


def _float_model(x: Array, weights: list[Array], bias: Array) -> bytes:
    nodes = [("Gemm", ["x", f"w{i}", "b"], f"y{i}") for i in range(len(weights))]
    return _model(x, nodes, {f"w{i}": w.T for i, w in enumerate(weights)} | {"b": bias})


def _as_bytes(weights: list[Array], dtype: type) -> dict[str, Any]:
    """Return the constants w0, w1, ... as (K, N), with their scale and zero point."""
    scale, zero = np.abs(weights[0]).max() / np.float32(127), np.iinfo(dtype).min + 128
    steps = {f"w{i}": (np.rint(w.T / scale) + zero).astype(dtype) for i, w in enumerate(weights)}
    return steps | {"scale": scale, "zero": dtype(zero)}


def _dynamic_runtime(dtype: type) -> Peer:
    def peer(x: Array, weights: list[Array], bias: Array) -> Job:
        nodes = [
            ("ms.DynamicQuantizeMatMul", ["x", f"w{i}", "scale", "zero", "b"], f"y{i}")
            for i in range(len(weights))
        ]
        return _in_onnx_runtime(x, _model(x, nodes, _as_bytes(weights, dtype) | {"b": bias}))

    return peer


def _openvino_int8(x: Array, weights: list[Array], bias: Array) -> Job:
    """Its inputs' range is fixed beforehand, which saves it a pass."""
    low, high = min(x.min(), 0), max(x.max(), 0)
    step = np.float32((high - low) / 255)
    constants = {"b": bias, "step": step, "middle": np.uint8(np.rint(-low / step))}
    nodes = [
        ("QuantizeLinear", ["x", "step", "middle"], "q"),
        ("DequantizeLinear", ["q", "step", "middle"], "real"),
    ]
    for i in range(len(weights)):
        nodes += [
            ("DequantizeLinear", [f"w{i}", "scale", "zero"], f"real{i}"),
            ("MatMul", ["real", f"real{i}"], f"sums{i}"),
            ("Add", [f"sums{i}", "b"], f"y{i}"),
        ]
    return _in_openvino(x, _model(x, nodes, constants | _as_bytes(weights, np.int8)))


def _static_runtime(dtype: type) -> Peer:
    def peer(x: Array, weights: list[Array], bias: Array) -> Job:
        zero = np.iinfo(dtype).min + 128
        scales = zip(("sx", "sw", "sy"), map(np.float32, STATIC_SCALES), strict=True)
        constants: dict[str, Any] = dict(scales)
        constants |= {"w": (weights[0].T + np.int16(zero)).astype(dtype), "zw": dtype(zero)}
        node = "QLinearMatMul", ["x", "sx", "z", "w", "sw", "zw", "sy", "z"], "y"
        return _in_onnx_runtime(x, _model(x, [node], constants | {"z": np.uint8(128)}))

    return peer


def _installed(*peers: tuple[str, str, Peer]) -> dict[str, Peer]:
    return {name: peer for name, needs, peer in peers if all(map(find_spec, needs.split()))}


_RUNTIME, _OPENVINO = "onnx onnxruntime", "onnx openvino"

PYTORCH = _installed(("PyTorch", "torch", _pytorch))
UNPACKED = {"NumPy": _numpy} | PYTORCH
FLOAT32 = UNPACKED | _installed(
    ("oneDNN", "torch", _onednn),
    ("ORT", _RUNTIME, lambda x, *layers: _in_onnx_runtime(x, _float_model(x, *layers))),
    ("OpenVINO", _OPENVINO, lambda x, *layers: _in_openvino(x, _float_model(x, *layers))),
)
DYNAMIC = _installed(
    ("PyTorch", "torch", _pytorch_dynamic),
    ("ORT u8u8", _RUNTIME, _dynamic_runtime(np.uint8)),
    ("ORT u8s8", _RUNTIME, _dynamic_runtime(np.int8)),
    ("OpenVINO", _OPENVINO, _openvino_int8),
)
STATIC = _installed(
    ("ORT u8u8", _RUNTIME, _static_runtime(np.uint8)),
    ("ORT u8s8", _RUNTIME, _static_runtime(np.int8)),
)


@cache
def saturates(peer: Peer) -> bool:
    """Say whether an int8 peer's sums of the largest products are wrong on this CPU."""
    k = 256
    if peer in STATIC.values():
        x, weights = np.full((8, k), 255, np.uint8), np.full((64, k), 127, np.int8)
        expected = min(255, 128 + k * 127 * 127 * np.prod(STATIC_SCALES[:2]) / STATIC_SCALES[2])
    else:
        x, weights, expected = np.ones((8, k), np.float32), np.ones((64, k), np.float32), k
    found = peer(x, [weights], np.zeros(64, np.float32))()
    return not np.allclose(np.asarray(found), expected, rtol=0.02)
