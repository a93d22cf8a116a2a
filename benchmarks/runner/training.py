"""A whole model's training step, with and without `fuse` around its loss."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.runner import jax_runner, namespaces, timing
from benchmarks.runner.job import Job, Measure, Record
from benchmarks.workload import Array, Operand
from benchmarks.workloads.models import Model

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


def _arguments(model: Model, batch: Operand, parts: int = 3) -> tuple[Any, ...]:
    """So many parts of the initial state, and then a batch."""
    (data,) = jax_runner.make_arrays([batch])
    initialise = jax.jit(
        lambda x: initial_state(model, x)[:parts], compiler_options=jax_runner.UNTUNED
    )
    return jax.block_until_ready((*initialise(data), data))


def _compiled(job: Job, arguments: Sequence[Any]) -> jax.stages.Compiled:
    return jax.jit(step(job.workload.model, job.variant)).lower(*arguments).compile()


def timed(job: Job) -> Measure:
    arguments = _arguments(job.workload.model, job.workload.batch)
    compiled = _compiled(job, arguments)

    def measure() -> Record:
        loss = float(compiled(*arguments)[-1])
        times = timing.measure(compiled, *arguments, repeats=STEPS_IN_A_ROW)
        return times | jax_runner.temporaries(compiled) | {"loss": loss}

    return measure


def first_step(job: Job) -> Measure:
    """In a process that has compiled nothing like it, and has the machine to itself."""
    arguments = _arguments(job.workload.model, job.workload.batch)

    def measure() -> Record:
        start = time.perf_counter()
        jax.block_until_ready(_compiled(job, arguments)(*arguments))
        return {"seconds": time.perf_counter() - start}

    return measure


@jax.jit
def _distance(actual: Any, expected: Any) -> Array:
    difference = jax.tree.map(jnp.subtract, actual, expected)
    return optax.tree.norm(difference) / optax.tree.norm(expected)


def accuracy(job: Job) -> Measure:
    """How far each variant's loss and gradients are from those of a float32 run, in norm."""
    model, (rows, *rest) = job.workload.model, job.workload.batch.shape
    batch = replace(job.workload.batch, shape=(rows // CHECKED_SHARE, *rest))
    arguments = _arguments(model, batch, parts=2)

    def compiled(model: Model, variant: str) -> jax.stages.Compiled:
        function = jax.jit(gradients(model, variant), compiler_options=jax_runner.UNTUNED)
        return function.lower(*arguments).compile()

    with jax.default_matmul_precision("highest"):
        exact = compiled(model.clone(dtype="float32"), "xla")
    programs = {variant: compiled(model, variant) for variant in ("xla", job.variant)}

    def measure() -> Record:
        (true_loss, _), true_slopes = exact(*arguments)
        errors = {}
        for variant, program in programs.items():
            (loss, _), slopes = program(*arguments)
            distances = _distance(loss, true_loss), _distance(slopes, true_slopes)
            errors[variant] = dict(zip(("loss", "gradients"), map(float, distances), strict=True))
        # Only the gradients decide: one number, such as the loss, may be nearly right by chance.
        error, allowed = errors[job.variant]["gradients"], ACCURACY * errors["xla"]["gradients"]
        return {"errors": errors, "error": error, "correct": error <= allowed}

    return measure
