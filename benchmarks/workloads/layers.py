"""Layers of public models that have powers and clips, and lone operators."""

from collections.abc import Callable
from dataclasses import replace

from benchmarks.workload import Array, Operand, Ops, Workload

PACT_STEPS = 15
# From the paper that introduced the focal loss (Lin et al., 2017).
FOCAL_ALPHA = 0.25
# Where the linear toe of the sRGB curve ends (IEC 61966-2-1, as are the curve's other constants).
SRGB_TOE = 0.0031308


def gem(ops: Ops, x: Array, p: Array) -> Array:
    """Generalised-mean pooling."""
    return ops.pow(ops.pow(ops.clip(x, 1e-6, None), p).mean((-2, -1)), 1 / p)


def pcen(ops: Ops, energy: Array, smoothed: Array, a: Array, d: Array, r: Array) -> Array:
    """Per-channel energy normalisation."""
    gained = energy / ops.pow(smoothed + 1e-6, a)
    return ops.pow(ops.add(gained, d), r) - ops.pow(d, r)


def pact(ops: Ops, x: Array, limit: Array) -> Array:
    """A quantised activation with a learned limit and a straight-through gradient."""
    clipped = ops.clip(x, 0.0, limit)
    rounded = ops.round(clipped * (PACT_STEPS / limit)) * (limit / PACT_STEPS)
    return clipped + ops.stop_gradient(rounded - clipped)


def focal_loss(ops: Ops, logits: Array, targets: Array) -> Array:
    p = ops.clip(ops.sigmoid(logits), 1e-7, 1 - 1e-7)
    positive = FOCAL_ALPHA * targets * ops.pow(1 - p, 1.5) * ops.log(p)
    negative = (1 - FOCAL_ALPHA) * (1 - targets) * ops.pow(p, 1.5) * ops.log(1 - p)
    return -(positive + negative).mean()


def srgb(ops: Ops, x: Array) -> Array:
    # Without the floor, the branch that is not taken would give the toe a NaN gradient.
    curve = 1.055 * ops.pow(ops.clip(x, SRGB_TOE, None), 5 / 12) - 0.055
    return ops.clip(ops.where(x <= SRGB_TOE, 12.92 * x, curve), 0.0, 1.0)


def maxout(ops: Ops, x: Array, y: Array, x_bias: Array, y_bias: Array) -> Array:
    return ops.maximum(ops.add(x, x_bias), ops.add(y, y_bias))


def layers(dtype: str) -> list[Workload]:
    """The six layers at their benchmark shapes."""

    def array(*shape: int) -> Operand:
        return Operand(shape, dtype)

    def layer(name: str, function: Callable[..., Array], *arrays: Operand) -> Workload:
        """The first array is the result."""
        rereads = function is not maxout
        return Workload(name, function, arrays[1:], arrays[:1], rereads=rereads, composite=True)

    features, exponent = array(160, 2048, 24, 8), Operand((), dtype, 2.5, 3.5)
    spectrogram, band = array(1024, 1600, 40), array(40)
    activations, limit = array(1024, 64, 32, 32), Operand((), dtype, 1.25, 1.75)
    logits = array(96, 8400, 80)
    targets = replace(logits, low=0.0, high=1.0, gradient=False)
    pixels = array(163840, 128, 3)
    piece, bias = array(64, 48, 128, 128), array(48, 1, 1)
    return [
        layer("GeM pooling", gem, array(160, 2048), features, exponent),
        layer("PCEN", pcen, spectrogram, spectrogram, spectrogram, band, band, band),
        layer("PACT", pact, activations, activations, limit),
        layer("focal loss", focal_loss, array(), logits, targets),
        layer("sRGB curve", srgb, pixels, pixels),
        layer("maxout", maxout, piece, piece, piece, bias, bias),
    ]


def lone_clip(ops: Ops, x: Array) -> Array:
    return ops.sigmoid(ops.clip(2 * x - 2, -0.5, 1.0))


def lone_add(ops: Ops, x: Array, bias: Array) -> Array:
    return ops.sigmoid(ops.add(2 * x - 4, bias))


def lone_pow(ops: Ops, x: Array) -> Array:
    return ops.sigmoid(ops.pow(0.5 * x, 2.4))


def lone_operators(dtype: str) -> list[Workload]:
    """One operator between ordinary operations, all of which XLA would make one kernel."""
    x, bias = Operand((65536, 1024), dtype), Operand((1024,), dtype)
    return [
        Workload("lone clip", lone_clip, (x,), rereads=True, composite=True),
        Workload("lone add", lone_add, (x, bias), rereads=True, composite=True),
        Workload("lone pow", lone_pow, (x,), rereads=True, composite=True),
    ]
