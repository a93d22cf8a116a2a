"""A whole training step of a ResNet-18 with PACT activations and GeM pooling, in bfloat16."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from math import prod
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from benchmarks import jax_runner, layers, namespaces, timing
from benchmarks.job import Job, Measure, Record
from benchmarks.workload import Array, Operand, Ops

DTYPE = "bfloat16"
CLASSES = 1000
FULL_BATCH = 256
OPTIMISER = optax.sgd(0.1, momentum=0.9)

# Rounding to PACT's steps amplifies bfloat16's own, so two right programs agree only this well.
TOLERANCE = 0.1

# The loss and gradient norm of plain jax.numpy, by batch size, once this process has run it.
_plain_figures: dict[int, np.ndarray] = {}


def _convolve(x: Array, features: int, size: int, stride: int) -> Array:
    x = nn.Conv(features, (size, size), stride, size // 2, use_bias=False, dtype=DTYPE)(x)
    return nn.BatchNorm(use_running_average=False, momentum=0.9, dtype=DTYPE)(x)


class Pact(nn.Module):
    ops: Ops

    @nn.compact
    def __call__(self, x: Array) -> Array:
        limit = self.param("limit", nn.initializers.ones, ())
        return layers.pact(self.ops, x, limit.astype(DTYPE))


class Block(nn.Module):
    ops: Ops
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = Pact(self.ops)(_convolve(x, self.features, 3, self.stride))
        y = _convolve(y, self.features, 3, 1)
        if x.shape != y.shape:
            x = _convolve(x, self.features, 1, self.stride)
        return Pact(self.ops)(self.ops.add(x, y))


class ResNet18(nn.Module):
    ops: Ops
    width: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = Pact(self.ops)(_convolve(images, self.width, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage in range(4):
            x = Block(self.ops, self.width << stage, 2 if stage else 1)(x)
            x = Block(self.ops, self.width << stage, 1)(x)
        p = self.param("p", nn.initializers.ones, ())
        return nn.Dense(CLASSES, dtype=DTYPE)(layers.gem(self.ops, x, p.astype(DTYPE), (1, 2)))


def _initial_state(width: int, images: Operand) -> tuple[Any, Any, Any]:
    """Parameters, batch statistics and momenta, drawn on the host to spare a compilation."""
    model = ResNet18(namespaces.JAX_NUMPY, width)
    shapes = jax.eval_shape(
        lambda x: model.init(jax.random.key(0), x), jax.ShapeDtypeStruct(images.shape, DTYPE)
    )
    rng = np.random.default_rng(0)
    constants = {"scale": 1, "bias": 0, "mean": 0, "var": 1, "limit": 4, "p": 3}

    def draw(path: Any, leaf: Any) -> np.ndarray:
        if path[-1].key != "kernel":
            return np.full(leaf.shape, constants[path[-1].key], leaf.dtype)
        return rng.normal(0, prod(leaf.shape[:-1]) ** -0.5, leaf.shape).astype(leaf.dtype)

    variables = jax.tree.map_with_path(draw, shapes)
    momenta = jax.eval_shape(OPTIMISER.init, shapes["params"])
    momenta = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), momenta)
    return variables["params"], variables["batch_stats"], momenta


def _loss(
    width: int, ops: Ops, params: Any, statistics: Any, images: Array, labels: Array
) -> tuple[Array, Any]:
    variables = {"params": params, "batch_stats": statistics}
    logits, updated = ResNet18(ops, width).apply(variables, images, mutable="batch_stats")
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels)
    return losses.mean(), updated["batch_stats"]


def _train(loss: Callable[..., Any], state: Any, images: Array, labels: Array) -> tuple[Any, Array]:
    params, statistics, momenta = state
    (value, statistics), gradients = jax.value_and_grad(loss, has_aux=True)(
        params, statistics, images, labels
    )
    updates, momenta = OPTIMISER.update(gradients, momenta)
    return (optax.apply_updates(params, updates), statistics, momenta), value


def timed(job: Job) -> Measure:
    """Any other variant is checked against plain jax.numpy, if this process has run that first."""
    batch = job.size
    side, width = (224, 64) if batch == FULL_BATCH else (64, 8)
    images = Operand((batch, side, side, 3), DTYPE)
    labels = Operand((batch,), "int32", 0, CLASSES, whole=True)
    initial = _initial_state(width, images)

    def arguments() -> list[Any]:
        return [jax.device_put(initial), *jax_runner.make_arrays([images, labels])]

    loss = namespaces.build(job.variant, lambda ops: partial(_loss, width, ops))
    compiled = jax.jit(partial(_train, loss)).lower(*arguments()).compile()
    (_, _, momenta), value = jax.device_get(compiled(*arguments()))
    # After one step from rest, the momenta are the gradients.
    norm = np.sqrt(sum(np.square(leaf).sum() for leaf in jax.tree.leaves(momenta)))
    figures = np.array([value, norm], np.float64)
    if not np.isfinite(figures).all():
        raise ValueError(f"the loss is {value} and the gradient's norm {norm}")
    record: Record = {"loss": figures[0], "gradient_norm": figures[1]}
    if job.variant == "xla":
        _plain_figures[batch] = figures
    elif batch in _plain_figures:
        error = float(np.abs(figures / _plain_figures[batch] - 1).max())
        record |= {"error": error, "correct": error <= TOLERANCE}

    def measure() -> Record:
        times = timing.measure(compiled, *arguments(), repeats=5)
        return asdict(times) | record | {"peak_bytes": jax_runner.peak_bytes(compiled)}

    return measure
