"""Record what PaddlePaddle, Caffe2 and PyTorch compute, as the fixtures in ``recorded/``.

Each peer needs an environment of its own, and none needs JAX or jaxops. All three run on the CPU,
so the fixtures describe the peers' CPU kernels. From the repository root::

    uv venv --python 3.8 paddle-env
    uv pip install --python paddle-env paddlepaddle==2.6.2 setuptools
    paddle-env/bin/python tests/peers/record.py paddle

    uv venv --python 3.8 caffe2-env
    uv pip install --python caffe2-env torch==1.8.1 "numpy<1.24" "protobuf<3.21" future six
    caffe2-env/bin/python tests/peers/record.py caffe2

    uv venv --python 3.12 pytorch-env
    uv pip install --python pytorch-env torch==2.13.0 numpy
    pytorch-env/bin/python tests/peers/record.py pytorch
    uv pip install --python pytorch-env torch==2.14.1
    pytorch-env/bin/python tests/peers/record.py pytorch-2.14

A fixture spells each call the way jaxops does, with the options that select the peer's rules.
PyTorch 2.14 changed the gradient of `clamp` at its bounds, so `clip` is recorded on both sides of
that release. Caffe2's wheel needs Python 3.8, so this file must keep running there.
"""

from __future__ import annotations

import argparse
import importlib
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

INF, NAN = math.inf, math.nan
EVERY_PEER = ("paddle", "caffe2", "pytorch")
NOT_PYTORCH = ("paddle", "caffe2")
NOT_CAFFE2 = ("paddle", "pytorch")


class Call:
    """One call of an operator. NumPy operands become tensors; Python ones stay attributes."""

    def __init__(
        self, operator: str, *operands: Any, peers: tuple[str, ...] = EVERY_PEER, **options: Any
    ) -> None:
        self.operator, self.operands, self.peers, self.options = operator, operands, peers, options

    @property
    def arrays(self) -> list[np.ndarray]:
        return [operand for operand in self.operands if isinstance(operand, np.ndarray)]

    @property
    def differentiable(self) -> bool:
        return any(array.dtype.kind == "f" for array in self.arrays)


def f32(*values: float) -> np.ndarray:
    return np.array(values, np.float32)


def ramp(*shape: int, start: float = 1, step: float = 1) -> np.ndarray:
    return (start + step * np.arange(math.prod(shape), dtype=np.float32)).reshape(shape)


def cotangent_for(value: np.ndarray) -> np.ndarray:
    """1, 2, 3, ...: distinct, so that a gradient shows which elements it came from."""
    return ramp(*value.shape).astype(value.dtype)


def clip_calls() -> dict[str, Call]:
    x = f32(-2, -1, -0.5, 0, 0.5, 1, 2)
    return {
        "clip at and around the bounds": Call("clip", x, -1.0, 1.0),
        "clip from below": Call("clip", x, -0.5, None),
        "clip from above": Call("clip", x, None, 0.5),
        "clip to equal bounds": Call("clip", x, 0.5, 0.5),
        "clip to crossed bounds": Call("clip", f32(-2, 0, 6), 2.0, 1.0),
        "clip infinities": Call("clip", f32(-INF, INF), -1.0, 1.0),
        "clip infinity with no bound": Call("clip", f32(-INF, 1, INF), 0.0, None),
        "clip NaN": Call("clip", f32(NAN, 0.5), 0.0, 1.0),
        "clip to a NaN bound": Call("clip", f32(0, 2), NAN, 1.0),
        "clip int32": Call("clip", np.int32([-7, 0, 9]), -3, 5, peers=NOT_CAFFE2),
        "clip int64 above 2**53": Call(
            "clip", np.int64([2**53 + 1, 2**63 - 1]), 0, None, peers=NOT_CAFFE2
        ),
        "clip to array bounds": Call(
            "clip", f32(-2, 0, 1, 2, 5), f32(0, 0, 0, 0, 0), f32(2, 2, 2, 2, 2), peers=("pytorch",)
        ),
        "clip to crossed array bounds": Call(
            "clip", f32(0, 1.5, 3), f32(2, 2, 2), f32(1, 1, 1), peers=("pytorch",)
        ),
        "clip to equal array bounds": Call(
            "clip", f32(0, 1, 3), f32(1, 1, 1), f32(1, 1, 1), peers=("pytorch",)
        ),
    }


def extremum_calls(operator: str) -> dict[str, Call]:
    three = f32(1, 2, 5, 0), f32(1, 3, 5, -4), f32(1, 3, 4, -4)
    return {
        f"{operator} without ties": Call(operator, f32(1, 5, -INF, INF), f32(2, -3, 0, 0)),
        f"{operator} with ties": Call(operator, f32(1, 2, INF, 4), f32(1, 3, INF, 0)),
        f"{operator} of signed zeros": Call(operator, f32(0.0, -0.0), f32(-0.0, 0.0)),
        f"{operator} of NaN": Call(operator, f32(NAN, 1, NAN), f32(1, NAN, NAN)),
        f"{operator} of int64": Call(operator, np.int64([2**53 + 1, -5]), np.int64([2**53, 7])),
        # Caffe2 neither broadcasts these nor checks their shapes: it reads past the shorter input.
        f"{operator} broadcast": Call(operator, ramp(2, 3), f32(2.5, 0.5, 7.5), peers=NOT_CAFFE2),
        f"{operator} of one": Call(operator, f32(1, -2), peers=("caffe2",)),
        f"{operator} of three": Call(operator, *three, peers=("caffe2",)),
    }


def add_calls() -> dict[str, Call]:
    def laid(x: tuple[int, ...], y: tuple[int, ...], axis: int) -> Call:
        operands = ramp(*x), ramp(*y, start=100, step=100)
        return Call("add", *operands, axis=axis, peers=NOT_PYTORCH)

    return {
        "add special values": Call("add", f32(INF, INF, NAN, -0.0), f32(1, -INF, 1, -0.0)),
        "add a row": Call("add", ramp(2, 3), f32(10, 20, 30)),
        "add a row to a column": Call("add", ramp(2, 1), ramp(1, 3, start=10)),
        "add along the middle": Call("add", ramp(3, 1, 2), ramp(3, 4, 2)),
        "add int32 with wrapping": Call("add", np.int32([2**31 - 1, -5]), np.int32([1, 2])),
        "add int64 above 2**53": Call("add", np.int64([2**53, -1]), np.int64([1, -(2**62)])),
        "add at axis 0": laid((2, 3, 2), (2,), 0),
        "add at axis 1": laid((2, 3, 2), (3,), 1),
        "add at axis -1": laid((2, 3, 2), (3, 2), -1),
        "add a matrix at axis 0": laid((2, 3, 2), (2, 3), 0),
        "add a column at axis 0": laid((2, 3, 2), (2, 1), 0),
        "add a column at the last axis": laid((2, 3, 4), (4, 1), 2),
        "add a column of equal rank": laid((2, 3), (3, 1), 1),
        "add equal shapes at axis 1": laid((2, 3), (2, 3), 1),
        "add to the lower rank": laid((3,), (2, 3, 2), 1),
        "add and stretch the higher rank": laid((2, 1, 2), (3,), 1),
    }


def pow_calls() -> dict[str, Call]:
    x = f32(0.25, 0.9, 1, 1.5, 7)
    return {
        "pow of positive bases": Call("pow", x, f32(2.4, -3, 5, 0.45, 2)),
        "pow of a Python exponent": Call("pow", x, 2.4),
        "pow squared": Call("pow", f32(-3, 0, 1.5), 2.0),
        "pow to the Python 0": Call("pow", f32(-3, 0, 1.5), 0.0),
        "pow of negative bases": Call("pow", f32(-2, -2, -2), f32(3, -2, 0.5)),
        "pow of zero to zero": Call("pow", f32(0), f32(0)),
        "pow of zero to a positive": Call("pow", f32(0, 0, 0), f32(0.5, 1, 2)),
        "pow of zero to a negative": Call("pow", f32(0), f32(-1)),
        "pow that is exactly zero": Call("pow", f32(0.5, INF), f32(INF, -1)),
        "pow of NaN": Call("pow", f32(NAN, 1, NAN), f32(0, NAN, 2)),
        "pow of -1 to an even 2**25": Call("pow", f32(-1), f32(2**25)),
        "pow of a row": Call("pow", ramp(2, 3), f32(0.5, 2, -1)),
        "pow at axis 1": Call(
            "pow", ramp(2, 3, 2, step=0.25), f32(0.5, 2, -1), axis=1, peers=NOT_PYTORCH
        ),
        "pow of int32": Call(
            "pow", np.int32([2, -3, 0, 7]), np.int32([10, 3, 0, 1]), peers=NOT_CAFFE2
        ),
        "pow of int32 that overflows": Call(
            "pow", np.int32([2, 3]), np.int32([64, 21]), peers=NOT_CAFFE2
        ),
        "pow of int32 to a negative": Call(
            "pow", np.int32([3, 1, -1, -1]), np.int32([-1, -5, -3, -2]), peers=NOT_CAFFE2
        ),
        "pow of int64 above 2**53": Call("pow", np.int64([3]), np.int64([39]), peers=NOT_CAFFE2),
    }


def linspace_calls() -> dict[str, Call]:
    def points(start: float, stop: float, num: int, dtype: str) -> Call:
        return Call("linspace", start, stop, num=num, dtype=dtype, peers=NOT_CAFFE2)

    return {
        "linspace of float32": points(0.1, 7.3, 10, "float32"),
        "linspace of float64": points(0.1, 7.3, 6, "float64"),
        "linspace downwards": points(3.0, -3.0, 7, "float32"),
        "linspace of one point": points(2.0, 5.0, 1, "float32"),
        "linspace across the whole range": points(-3e38, 3e38, 5, "float32"),
        "linspace to infinity": points(0.0, INF, 3, "float32"),
        "linspace of every integer": points(0, 41, 42, "int32"),
        "linspace of negative integers": points(-10, 0, 4, "int32"),
        "linspace of integers from fractions": points(0.9, 4.9, 4, "int32"),
        "linspace of int64 above 2**53": points(0, 2**53 + 1, 2, "int64"),
    }


def run_paddle(call: Call) -> list[np.ndarray]:
    import paddle

    tensors = [paddle.to_tensor(a, stop_gradient=not call.differentiable) for a in call.arrays]
    operands = [*tensors, *call.operands[len(tensors) :]]
    if "axis" in call.options:
        # Paddle 2 keeps `axis` on the operators that its saved models use, not on `paddle.add`.
        operator = getattr(paddle._legacy_C_ops, f"elementwise_{call.operator}")
        value = operator(*operands, "axis", call.options["axis"])
    else:
        value = getattr(paddle, call.operator)(*operands, **call.options)
    if not call.differentiable:
        return [value.numpy()]
    gradients = paddle.grad(value, tensors, paddle.to_tensor(cotangent_for(value.numpy())))
    return [tensor.numpy() for tensor in (value, *gradients)]


def run_caffe2(call: Call) -> list[np.ndarray]:
    from caffe2.python import core, workspace

    workspace.ResetWorkspace()
    names = [f"x{index}" for index in range(len(call.arrays))]
    for index, array in enumerate(call.arrays):
        workspace.FeedBlob(names[index], array)
    arguments = {"broadcast": 1, **call.options} if "axis" in call.options else {}
    if call.operator == "clip":
        bounds = {"min": call.operands[1], "max": call.operands[2]}
        arguments = {name: bound for name, bound in bounds.items() if bound is not None}
    elif call.operator == "pow" and len(names) == 1:
        arguments = {"exponent": call.operands[1]}
    elif call.operator == "pow" and call.arrays[0].shape != call.arrays[1].shape:
        arguments["broadcast"] = 1  # Unlike Add, Pow broadcasts only when asked.
    kind = {"maximum": "Max", "minimum": "Min"}.get(call.operator, call.operator.title())
    operator = core.CreateOperator(kind, names, ["value"], **arguments)
    workspace.RunOperatorOnce(operator)
    value = workspace.FetchBlob("value")
    if not call.differentiable:
        return [value]
    workspace.FeedBlob("cotangent", cotangent_for(value))
    backward, gradients = core.GradientRegistry.GetGradientForOp(operator, ["cotangent"])
    workspace.RunOperatorsOnce(backward)
    return [value, *(workspace.FetchBlob(name) for name in gradients)]


def run_pytorch(call: Call) -> list[np.ndarray]:
    import torch

    if call.operator == "linspace":
        dtype = getattr(torch, call.options["dtype"])
        return [torch.linspace(*call.operands, call.options["num"], dtype=dtype).numpy()]
    tensors = [torch.tensor(array, requires_grad=call.differentiable) for array in call.arrays]
    value = getattr(torch, call.operator)(*tensors, *call.operands[len(tensors) :])
    if not call.differentiable:
        return [value.numpy()]
    cotangent = torch.tensor(cotangent_for(value.detach().numpy()))
    gradients = torch.autograd.grad(value, tensors, cotangent)
    return [tensor.detach().numpy() for tensor in (value, *gradients)]


# For each peer, the module that knows its version and the function that calls it.
PEERS = {
    "paddle": ("paddle", run_paddle),
    "caffe2": ("torch", run_caffe2),
    "pytorch": ("torch", run_pytorch),
    "pytorch-2.14": ("torch", run_pytorch),
}


def rules(peer: str, call: Call) -> dict[str, str]:
    """The options with which jaxops follows this peer."""
    if peer == "pytorch-2.14":
        return {"at_bounds": "split" if len(call.arrays) > 1 else "zero"}
    if peer == "pytorch" and call.operator == "clip":
        return {"at_bounds": "pass"}
    if peer == "caffe2" and call.operator in ("maximum", "minimum"):
        return {"ties": "all"}
    return {}


def calls_for(peer: str) -> dict[str, Call]:
    if peer == "pytorch-2.14":
        return clip_calls()
    calls = {
        **clip_calls(),
        **extremum_calls("maximum"),
        **extremum_calls("minimum"),
        **add_calls(),
        **pow_calls(),
        **linspace_calls(),
    }
    return {name: call for name, call in calls.items() if peer in call.peers}


def encode(value: Any) -> Any:
    """JSON has no infinity or NaN, so those are strings."""
    if isinstance(value, np.ndarray):
        # `str` gives the shortest digits that identify a float32, where `item` would give 17.
        flat = [float(str(v)) if value.dtype.kind == "f" else int(v) for v in value.ravel()]
        return {"dtype": value.dtype.name, "shape": value.shape, "data": [encode(v) for v in flat]}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def record(peer: str, call: Call) -> dict[str, Any]:
    _, run = PEERS[peer]
    entry = {
        "operator": call.operator,
        "operands": [encode(operand) for operand in call.operands],
        "options": {**call.options, **rules(peer, call)},
    }
    try:
        value, *gradients = run(call)
    except (RuntimeError, ValueError) as refusal:
        return {
            **entry,
            "error": " ".join(re.split(r"\[Hint|\(Error from", str(refusal))[0].split()),
        }
    entry["value"] = encode(value)
    if gradients:
        entry["cotangent"] = encode(cotangent_for(value))
        entry["gradients"] = [encode(gradient) for gradient in gradients]
    return entry


def layout(fields: dict[str, Any], depth: int, indent: str = "") -> str:
    """JSON with a line for each field down to `depth`, so that an array stays on one line."""
    inner = indent + "  "
    lines = [
        f"{inner}{json.dumps(key)}: "
        + (layout(item, depth - 1, inner) if depth and isinstance(item, dict) else json.dumps(item))
        for key, item in fields.items()
    ]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Record one peer's results.")
    parser.add_argument("peer", choices=PEERS)
    peer = parser.parse_args().peer
    module = importlib.import_module(PEERS[peer][0])
    fixture = {
        "library": f"{module.__name__} {module.__version__}",
        "device": "CPU",
        "cases": {name: record(peer, call) for name, call in calls_for(peer).items()},
    }
    (Path(__file__).parent / "recorded" / f"{peer}.json").write_text(layout(fixture, 2) + "\n")


if __name__ == "__main__":
    main()
