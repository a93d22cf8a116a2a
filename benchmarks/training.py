"""A whole model's training step, with and without `fuse` around its loss."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks import jax_runner, models, namespaces, timing
from benchmarks.job import Job, Measure, Record
from benchmarks.models import Model, Setup
from benchmarks.workload import Array

OPTIMISER = optax.adamw(1e-4)
STEPS_IN_A_ROW = 10

# How much further from float32's results a fused model may be than the plain one.
ACCURACY = 1.5
# In float32 attention keeps all its weights, which would not fit for a whole batch.
CHECKED_SHARE = 4


def gradients(model: Model, variant: str) -> Callable[..., Any]:
    """From the parameters, the other variables and a batch, to the loss, those variables' new
    values and the gradients."""

    def loss(params: Any, others: Any, batch: Array) -> tuple[Array, Any]:
        return model.apply({"params": params, **others}, batch, mutable=list(others))

    return jax.value_and_grad(namespaces.build(variant, lambda _: loss), has_aux=True)


def step(model: Model, variant: str) -> Callable[..., Any]:
    def train(params: Any, others: Any, moments: Any, batch: Array) -> tuple[Any, ...]:
        (loss, others), slopes = gradients(model, variant)(params, others, batch)
        updates, moments = OPTIMISER.update(slopes, moments, params)
        return optax.apply_updates(params, updates), others, moments, loss

    return train


def initial_state(model: Model, batch: Array) -> tuple[Any, Any, Any]:
    others = dict(model.init(jax.random.key(0, impl="unsafe_rbg"), batch[:1]))  # Compiles soonest.
    params = others.pop("params")
    return params, others, OPTIMISER.init(params)


def _arguments(model: Model, batch: Any) -> tuple[Any, ...]:
    (data,) = jax_runner.make_arrays([batch])
    initialise = jax.jit(partial(initial_state, model), compiler_options=jax_runner.UNTUNED)
    return jax.block_until_ready((*initialise(data), data))


def _setup(job: Job) -> Setup:
    return (models.TINY if job.is_shrunk else models.FULL)[job.name]


def timed(job: Job, setup: Setup | None = None) -> Measure:
    """The first step, whose process has compiled nothing like it, and then later ones."""
    model, batch = setup or _setup(job)
    arguments = _arguments(model, batch)

    def measure() -> Record:
        start = time.perf_counter()
        compiled = jax.jit(step(model, job.variant)).lower(*arguments).compile()
        loss = float(compiled(*arguments)[-1])
        seconds = time.perf_counter() - start
        memory: Any = compiled.memory_analysis()
        times = timing.measure(compiled, *arguments, repeats=STEPS_IN_A_ROW)
        return asdict(times) | {
            "seconds": seconds,
            "loss": loss,
            "temporary_bytes": memory.temp_size_in_bytes,
        }

    return measure


@jax.jit
def _distance(actual: Any, expected: Any) -> Array:
    difference = jax.tree.map(jnp.subtract, actual, expected)
    return optax.tree.norm(difference) / optax.tree.norm(expected)


def errors(setup: Setup) -> dict[str, dict[str, float]]:
    """How far each variant's loss and gradients are from those of a float32 run, in norm."""
    params, others, _, batch = _arguments(*setup)

    def run(model: Model, variant: str) -> dict[str, Any]:
        function = jax.jit(gradients(model, variant), compiler_options=jax_runner.UNTUNED)
        (loss, _), slopes = function(params, others, batch)
        return {"loss": loss, "gradients": slopes}

    with jax.default_matmul_precision("highest"):
        truth = run(setup.model.clone(dtype="float32"), "xla")
    return {
        variant: {key: float(_distance(x, truth[key])) for key, x in results.items()}
        for variant in ("xla", "fuse-jnp")
        for results in [run(setup.model, variant)]
    }


def accuracy(job: Job) -> Measure:
    """Only the gradients decide: one number, such as the loss, may be nearly right by chance."""
    model, batch = _setup(job)
    shape = (batch.shape[0] // CHECKED_SHARE, *batch.shape[1:])
    found = errors(Setup(model, replace(batch, shape=shape)))
    error, allowed = found[job.variant]["gradients"], ACCURACY * found["xla"]["gradients"]
    return lambda: {"errors": found, "error": error, "correct": error <= allowed}
