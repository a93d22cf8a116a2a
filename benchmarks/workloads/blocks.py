"""The memory-bound blocks of transformers and their kin, written with no jaxops operator.

Activations have the block's type. Parameters and the arithmetic of a reduction are float32.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.workload import Array, Operand, Ops, Workload

GROUPS = 32
LOGIT_CAP = 30
TEMPERATURE = 2
FLOAT8, FLOAT8_MAX = "float8_e4m3fn", 448


def rms_norm(ops: Ops, x: Array, weight: Array) -> Array:
    wide = ops.cast(x, "float32")
    return ops.cast(wide * ops.rsqrt(ops.mean(wide * wide, -1) + 1e-6) * weight, x.dtype)


def add_rms_norm(ops: Ops, x: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
    total = x + residual
    return total, rms_norm(ops, total, weight)


def gated_rms_norm(ops: Ops, x: Array, gate: Array, weight: Array) -> Array:
    return rms_norm(ops, x * ops.silu(gate), weight)


def quantised_rms_norm(ops: Ops, x: Array, weight: Array) -> tuple[Array, Array]:
    normed = ops.cast(rms_norm(ops, x, weight), "float32")
    scale = ops.max(abs(normed), -1) / FLOAT8_MAX
    return ops.cast(normed / scale, FLOAT8), scale


def _standardise(ops: Ops, x: Array, axes: int | tuple[int, ...]) -> Array:
    wide = ops.cast(x, "float32")
    centred = wide - ops.mean(wide, axes)
    return centred * ops.rsqrt(ops.mean(centred * centred, axes) + 1e-5)


def layer_norm(ops: Ops, x: Array, weight: Array, bias: Array) -> Array:
    return ops.cast(_standardise(ops, x, -1) * weight + bias, x.dtype)


def adaptive_layer_norm(ops: Ops, x: Array, scale: Array, shift: Array) -> Array:
    return ops.cast(_standardise(ops, x, -1) * (1 + scale) + shift, x.dtype)


def group_norm_silu(ops: Ops, x: Array, weight: Array, bias: Array) -> Array:
    grouped = x.reshape(x.shape[0], -1, GROUPS, x.shape[-1] // GROUPS)
    normed = _standardise(ops, grouped, (1, 3)).reshape(x.shape)
    return ops.cast(ops.silu(normed * weight + bias), x.dtype)


def batch_norm_relu(ops: Ops, x: Array, weight: Array, bias: Array) -> Array:
    return ops.cast(ops.relu(_standardise(ops, x, (0, 1, 2)) * weight + bias), x.dtype)


def softmax(ops: Ops, x: Array) -> Array:
    return ops.cast(ops.softmax(ops.cast(x, "float32")), x.dtype)


def attention_softmax(ops: Ops, scores: Array, bias: Array, visible: Array) -> Array:
    biased = ops.cast(scores, "float32") * 0.125 + bias
    return ops.cast(ops.softmax(ops.where(visible, biased, -1e30)), scores.dtype)


def cross_entropy(ops: Ops, logits: Array, labels: Array) -> Array:
    return ops.cross_entropy(ops.cast(logits, "float32"), labels)


def capped_cross_entropy(ops: Ops, logits: Array, labels: Array) -> Array:
    """With a soft cap on the logits, and a penalty on their normaliser."""
    capped = LOGIT_CAP * ops.tanh(ops.cast(logits, "float32") / LOGIT_CAP)
    return ops.cross_entropy(capped, labels) + 1e-4 * ops.logsumexp(capped) ** 2


def distillation(ops: Ops, student: Array, teacher: Array) -> Array:
    target = ops.log_softmax(ops.cast(ops.stop_gradient(teacher), "float32") / TEMPERATURE)
    guess = ops.log_softmax(ops.cast(student, "float32") / TEMPERATURE)
    return (ops.exp(target) * (target - guess)).sum(-1)


def cosine_similarity(ops: Ops, x: Array, y: Array) -> Array:
    x, y = ops.cast(x, "float32"), ops.cast(y, "float32")
    return (x * y).sum(-1) * ops.rsqrt((x * x).sum(-1) * (y * y).sum(-1))


def swiglu(ops: Ops, gate: Array, x: Array) -> Array:
    return ops.silu(gate) * x


def _halves(x: Array) -> tuple[Array, Array]:
    middle = x.shape[-1] // 2
    return x[..., :middle], x[..., middle:]


def packed_swiglu(ops: Ops, x: Array) -> Array:
    return swiglu(ops, *_halves(x))


def bias_gelu(ops: Ops, x: Array, bias: Array) -> Array:
    return ops.cast(ops.gelu(x + bias), x.dtype)


def rope(ops: Ops, x: Array, cos: Array, sin: Array) -> Array:
    """Rotary position embedding."""
    real, imaginary = (ops.cast(half, "float32") for half in _halves(x))
    rotated = [real * cos - imaginary * sin, imaginary * cos + real * sin]
    return ops.cast(ops.concatenate(rotated), x.dtype)


def rms_norm_rope(ops: Ops, x: Array, weight: Array, cos: Array, sin: Array) -> Array:
    return rope(ops, rms_norm(ops, x, weight), cos, sin)


def snake(ops: Ops, x: Array, frequency: Array) -> Array:
    return ops.cast(x + ops.sin(frequency * x) ** 2 / (frequency + 1e-9), x.dtype)


def dynamic_tanh(ops: Ops, x: Array, slope: Array, weight: Array, bias: Array) -> Array:
    return ops.cast(ops.tanh(slope * x) * weight + bias, x.dtype)


def gated_residual(ops: Ops, residual: Array, x: Array, gate: Array) -> Array:
    return ops.cast(residual + gate * x, residual.dtype)


def adamw(ops: Ops, x: Array, gradient: Array, mean: Array, square: Array) -> tuple[Array, ...]:
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.99 * square + 0.01 * gradient * gradient
    return x - 1e-3 * (mean / (ops.sqrt(square) + 1e-8) + 0.1 * x), mean, square


def _weight(*shape: int) -> Operand:
    return Operand(shape, "float32")


def _signed(*shape: int, dtype: str = "float32") -> Operand:
    return Operand(shape, dtype, normal=True)


def _frozen(operand: Operand) -> Operand:
    return replace(operand, gradient=False)


def _block(
    name: str, function: Callable[..., Array] | str, passes: float, *operands: Operand, **more: Any
) -> Workload:
    # Rows meet only in blocks with a parameter, which has a shape of its own. The others are
    # checked on a part of their rows, so that the largest fit a worker's share of the GPU.
    shapes = {operand.shape for operand in operands if operand.dtype != "int32"}
    more["checked_every"] = 7 if len(shapes) == 1 else 1
    return Workload(name, function, operands, passes=passes, composite=True, **more)


def _norms(dtype: str) -> list[Workload]:
    x = partial(_signed, dtype=dtype)

    def rms(name: str, *shape: int) -> Workload:
        return _block(name, rms_norm, 5, x(*shape), _weight(shape[-1]))

    def affine(name: str, function: Callable[..., Array], passes: int, *shape: int) -> Workload:
        return _block(name, function, passes, x(*shape), _weight(shape[-1]), _signed(shape[-1]))

    stream, gated = x(16384, 4096), x(16384, 5120)
    tokens, modulation = x(64, 1024, 1152), _signed(64, 1, 1152)
    # The residual's gradient equals that of x, and no model would copy it.
    summed = stream, _frozen(stream), _weight(4096)
    groups = affine("group norm silu", group_norm_silu, 5, 64, 64, 64, 320)
    return [
        rms("rms 4096", 32768, 4096),
        rms("rms 16384", 8192, 16384),
        rms("rms heads 128", 32768, 32, 128),
        _block("add rms 4096", add_rms_norm, 8, *summed, results=(stream, stream)),
        _block("gated rms 5120", gated_rms_norm, 8, gated, gated, _weight(5120)),
        affine("layer norm 768", layer_norm, 5, 131072, 768),
        affine("layer norm 96", layer_norm, 5, 256, 56, 56, 96),
        affine("layer norm 12288", layer_norm, 5, 8192, 12288),
        _block("adaLN 1152", adaptive_layer_norm, 5, tokens, modulation, modulation),
        replace(groups, fixed=(320,)),
        affine("batch norm relu", batch_norm_relu, 8, 256, 56, 56, 128),
    ]


def _softmaxes_and_losses(dtype: str) -> list[Workload]:
    x = partial(_signed, dtype=dtype)

    def loss(name: str, function: Callable[..., Array], rows: int, classes: int) -> Workload:
        labels = Operand((rows,), "int32", 0, classes, whole=True, gradient=False)
        operands, results = (x(rows, classes), labels), (_signed(rows),)
        return _block(name, function, 3, *operands, results=results, fixed=(classes,))

    visible = Operand((96, 1, 1, 384), "bool", 0, 10, whole=True, gradient=False)  # Nine in ten.
    attention = x(96, 8, 384, 384), _signed(1, 8, 384, 384), visible
    logits, vectors = x(2048, 151936), x(65536, 1024)
    teacher, losses = _frozen(logits), (_signed(2048),)
    return [
        _block("softmax 8192", softmax, 5, x(16384, 8192)),
        _block("softmax 131072", softmax, 5, x(1024, 131072)),
        _block("attention softmax 384", attention_softmax, 5, *attention),
        loss("cross-entropy 50257", cross_entropy, 8192, 50257),
        loss("cross-entropy 128256", cross_entropy, 4096, 128256),
        loss("capped cross-entropy 256000", capped_cross_entropy, 2048, 256000),
        _block("distillation 151936", distillation, 5, logits, teacher, results=losses),
        _block("cosine 1024", cosine_similarity, 6, vectors, vectors, results=(_signed(65536),)),
    ]


def _activations(dtype: str) -> list[Workload]:
    x = partial(_signed, dtype=dtype)
    hidden, packed, half = x(8192, 14336), x(8192, 22016), (x(8192, 11008),)
    heads = x(8, 4096, 32, 128)
    angles = [Operand((4096, 1, 64), "float32", -1, 1, gradient=False)] * 2
    parameters = _weight(), _weight(4096), _signed(4096)
    tokens = x(64, 1024, 1152)
    # The residual's gradient is the cotangent itself.
    gated = _frozen(tokens), tokens, _signed(64, 1, 1152)
    return [
        _block("swiglu 14336", swiglu, 8, hidden, hidden),
        _block("packed swiglu 11008", packed_swiglu, 4, packed, results=half, fixed=(22016, 11008)),
        _block("bias gelu 3072", bias_gelu, 5, x(32768, 3072), _signed(3072)),
        _block("rope 128", rope, 4, heads, *angles, fixed=(128, 64)),
        _block("norm rope 128", rms_norm_rope, 5, heads, _weight(128), *angles, fixed=(128, 64)),
        _block("snake", snake, 5, x(32, 384, 8192), _weight(384, 1)),
        _block("dyt 4096", dynamic_tanh, 5, x(32768, 4096), *parameters),
        _block("gated residual 1152", gated_residual, 6, *gated),
    ]


def blocks(dtype: str) -> list[Workload]:
    """28 of the 29. The two without gradients are measured only in the type that models use."""
    trained = _norms(dtype) + _softmaxes_and_losses(dtype) + _activations(dtype)
    if dtype == "float32":
        x = _frozen(_signed(2**26))
        moments = x, replace(x, normal=False)
        return [*trained, _block("adamw", adamw, 7, x, x, *moments, results=(x, x, x))]
    x, weight = _frozen(_signed(16384, 7168, dtype=dtype)), _frozen(_weight(7168))
    scaled = replace(x, dtype=FLOAT8), _weight(16384, 1)
    return [*trained, _block("rms to fp8 7168", quantised_rms_norm, 1.5, x, weight, results=scaled)]


def random_widths(seed: int, count: int = 40) -> list[int]:
    """Different widths, evenly in the logarithm from 16 to 65536. Half of them are odd."""
    rng = random.Random(seed)
    widths: set[int] = set()
    while len(widths) < count:
        widths.add(2 * int(2 ** rng.uniform(3, 15)) + len(widths) % 2)
    return sorted(widths)


def at_many_widths(seed: int) -> Iterator[Workload]:
    """RMSNorm, LayerNorm and softmax in bfloat16."""
    shapes = {f"width {width}": (2**26 // width, width) for width in random_widths(seed)}
    for label, (rows, width) in (shapes | {"8 rows of 2**22": (8, 2**22)}).items():
        x, weight, bias = _signed(rows, width, dtype="bfloat16"), _weight(width), _signed(width)
        yield _block(f"RMSNorm, {label}", rms_norm, 5, x, weight)
        yield _block(f"LayerNorm, {label}", layer_norm, 5, x, weight, bias)
        yield _block(f"Softmax, {label}", softmax, 5, x)


def softsign_rms_norm(ops: Ops, x: Array, weight: Array) -> Array:
    return rms_norm(ops, ops.softsign(x), weight)


def with_a_users_operator(dtype: str) -> list[Workload]:
    x = _signed(16384, 4096, dtype=dtype)
    return [
        _block("softsign", "softsign", 5, x),
        _block("softsign in a norm", softsign_rms_norm, 5, x, _weight(4096)),
    ]
