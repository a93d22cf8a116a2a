"""Compiles, checks and times a workload in JAX."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.runner import namespaces, timing
from benchmarks.runner.job import Job, Measure, Record
from benchmarks.workload import Array, Operand, Ops, Workload, as_tuple

# For programs whose own speed does not matter.
UNTUNED = {"xla_gpu_autotune_level": 0}
# A gradient that dies away along a loop ends as noise near float32's smallest number.
NEGLIGIBLE = 1e-30


@cache
def _random_pool() -> jax.Array:
    return jax.device_put(np.random.default_rng(0).random(Operand.POOL_SIZE, dtype=np.float32))


@partial(jax.jit, static_argnums=1, compiler_options=UNTUNED)
def _fill(pool: jax.Array, operands: tuple[Operand, ...]) -> list[jax.Array]:
    arrays = []
    for k, operand in enumerate(operands):
        index = (lax.iota("uint32", operand.size) + k * Operand.OFFSET) % Operand.POOL_SIZE
        uniform = pool.at[index].get(mode="promise_in_bounds")
        arrays.append(operand.values(uniform).astype(operand.dtype).reshape(operand.shape))
    return arrays


def make_arrays(operands: Sequence[Operand]) -> list[jax.Array]:
    """Random arrays, made on the device, and the same at every call."""
    return jax.block_until_ready(_fill(_random_pool(), tuple(operands))) if operands else []


def linearise(
    function: Callable[..., Array], wanted: Sequence[int], *operands: Array
) -> tuple[tuple[Array, ...], Callable[..., Any]]:
    """`jax.vjp` of the tuple of results, by the operands at the positions `wanted`."""

    def of_wanted(*chosen: Array) -> tuple[Array, ...]:
        changed = dict(zip(wanted, chosen, strict=True))
        return as_tuple(function(*(changed.get(k, x) for k, x in enumerate(operands))))

    return jax.vjp(of_wanted, *(operands[k] for k in wanted))


def program(
    function: Callable[..., Array], wanted: Sequence[int], mode: str, cotangents: int = 1
) -> Callable[..., tuple[Array, ...]]:
    """A function of `Workload.arguments(mode)` that returns the results, then any gradients."""

    def forward(*operands: Array) -> tuple[Array, ...]:
        return as_tuple(function(*operands))

    def step(*arguments: Array) -> tuple[Array, ...]:
        results, pullback = linearise(function, wanted, *arguments[:-cotangents])
        # In a model, other layers come between the passes and keep XLA from merging them.
        results, given = lax.optimization_barrier((results, arguments[-cotangents:]))
        return (*results, *pullback(given))

    return forward if mode == "forward" else step


def jitted(workload: Workload, variant: str, mode: str) -> Any:
    function = namespaces.build(variant, workload.bind)
    return jax.jit(program(function, workload.wanted, mode, len(workload.results)))


def _widen(x: jax.Array) -> jax.Array:
    return x.astype("float32") if jnp.issubdtype(x.dtype, jnp.floating) and x.itemsize < 4 else x


def relative_error(actual: jax.Array, expected: jax.Array, *, mean: bool) -> jax.Array:
    """The largest or the mean error, relative to the largest or the mean finite value.

    It is infinite unless the two have their infinities and NaNs in the same places.
    """
    if actual.shape != expected.shape:
        raise ValueError(f"a result has shape {actual.shape}, not {expected.shape}")
    actual = actual.astype(expected.dtype)
    same = (actual == expected) | (jnp.isnan(actual) & jnp.isnan(expected))
    error = jnp.abs(actual - expected).astype("float32")
    error = jnp.where(same, 0, jnp.where(jnp.isnan(error), jnp.inf, error))
    scale = jnp.where(jnp.isfinite(expected), jnp.abs(expected), 0).astype("float32")
    norm = jnp.sum if mean else jnp.max
    return norm(error) / jnp.maximum(norm(scale), jnp.finfo("float32").tiny)


def check(
    workload: Workload, ops: Ops, arguments: Sequence[jax.Array], results: Sequence[jax.Array]
) -> float:
    """The worst error of a program's results, against `ops` in at least 32 bits."""

    @partial(jax.jit, compiler_options=UNTUNED)
    def errors(arguments: Sequence[jax.Array], results: Sequence[jax.Array]) -> list[jax.Array]:
        wide = [_widen(workload.checked(argument)) for argument in arguments]
        operands, cotangents = wide[: len(workload.operands)], wide[len(workload.operands) :]
        if cotangents:
            values, pullback = linearise(workload.bind(ops), workload.wanted, *operands)
            expected = (*values, *pullback(tuple(cotangents)))
        else:
            expected = as_tuple(workload.bind(ops)(*operands))
        pairs = zip(map(workload.checked, results), map(_widen, expected), strict=True)
        return [relative_error(*pair, mean=workload.composite) for pair in pairs]

    return float(np.max(jax.device_get(errors(arguments, results))))


def temporaries(compiled: Any) -> Record:
    return {"temporary_bytes": compiled.memory_analysis().temp_size_in_bytes}


def _abstract(operands: Sequence[Operand]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands]


def kernel_time(job: Job) -> Measure:
    workload, operands = job.workload, job.workload.arguments(job.mode)
    x64 = workload.dtype == "float64"
    with jax.enable_x64(x64):
        # XLA's autotuner makes arrays of its own, so ours come after it.
        compiled = jitted(workload, job.variant, job.mode).lower(*_abstract(operands)).compile()
        arguments = make_arrays(operands)
        results = compiled(*arguments)
        for result, declared in zip(results, workload.results, strict=False):
            if result.dtype != declared.dtype:
                raise TypeError(f"a result is {result.dtype}, not {declared.dtype}")
        error = check(workload, namespaces.reference(job.variant), arguments, results)
        # A reference cycle left by tracing must not keep gigabytes alive into the next job.
        for array in (*arguments, *results):
            array.delete()

    def measure() -> Record:
        with jax.enable_x64(x64):
            times = timing.measure(compiled, *make_arrays(operands))
        return times | temporaries(compiled) | workload.verdict(error)

    return measure


@partial(jax.jit, compiler_options=UNTUNED)
def _mean_errors(*sides: Sequence[jax.Array]) -> list[jax.Array]:
    pairs = ([x.astype("float32") + NEGLIGIBLE for x in pair] for pair in zip(*sides, strict=True))
    return [relative_error(*pair, mean=True) for pair in pairs]


def _in_float64(function: Callable[..., Any], arguments: Sequence[jax.Array]) -> list[jax.Array]:
    with jax.enable_x64(True):
        wide = (x.astype("float64") if x.dtype == "float32" else x for x in arguments)
        return [y.astype("float32") for y in function(*wide)]


def wall_time(job: Job) -> Measure:
    """For loops, which in XLA wait on the host. Any other variant is checked against XLA's results,
    of the workload's "reference" among its peers if it has one.

    Nothing runs before the job's turn: on a shared GPU, each step would wait for a time slice.
    """
    workload, operands = job.workload, job.workload.arguments(job.mode)
    written = {"xla": workload.written_for("reference"), job.variant: workload}
    functions = {x: jitted(each.written_for(x), x, job.mode) for x, each in written.items()}
    arguments = make_arrays(operands)
    compiled = {variant: each.lower(*arguments).compile() for variant, each in functions.items()}
    for array in arguments:
        array.delete()

    def measure() -> Record:
        arguments = make_arrays(operands)
        results = {variant: each(*arguments) for variant, each in functions.items()}
        if workload.is_ill_conditioned and job.variant != "xla":
            results["xla"] = _in_float64(functions["xla"], arguments)
        error = float(np.max(_mean_errors(results[job.variant], results["xla"])))
        wall_us = timing.steady_time(functions[job.variant], arguments)
        return {"wall_us": wall_us} | temporaries(compiled[job.variant]) | workload.verdict(error)

    return measure


def attention_time(job: Job) -> Measure:
    """XLA's scores take tens of gigabytes, so nothing runs before the job's turn. Any other variant
    is checked against XLA's results."""
    workload, operands = job.workload, job.workload.arguments(job.mode)
    with namespaces.planning(job.variant):
        compiled = jitted(workload, job.variant, job.mode).lower(*_abstract(operands)).compile()
    plain = compiled
    if job.variant != "xla":
        plain = jitted(workload, "xla", job.mode).lower(*_abstract(operands)).compile(UNTUNED)
    results = compiled.out_info
    errors = _mean_errors.lower(results, results).compile()
    fill = _fill.lower(_random_pool(), tuple(operands)).compile()

    def measure() -> Record:
        arguments = fill(_random_pool())
        error = float(np.max(errors(compiled(*arguments), plain(*arguments))))
        times = timing.measure(compiled, *arguments, repeats=5)
        return times | temporaries(compiled) | workload.verdict(error)

    return measure


def residuals(job: Job) -> Measure:
    """The bytes that `jax.vjp` keeps for the backward pass, with masks packed as on a GPU."""
    function = namespaces.build(job.variant, job.workload.bind)
    kept = jax.eval_shape(
        lambda *xs: jax.tree.leaves(linearise(function, job.workload.wanted, *xs)[1]),
        *_abstract(job.workload.operands),
    )
    total = sum(-(-leaf.size * jax.dtypes.itemsize_bits(leaf.dtype) // 8) for leaf in kept)
    return lambda: {"residual_bytes": total}


_negate = jax.jit(jnp.negative)


def ping() -> None:
    """Runs a kernel and waits for it, which raises if a fault has ruined the CUDA context."""
    _negate(_random_pool()).block_until_ready()


def start(*, on_gpu: bool, profiled: bool, memory_share: float) -> None:
    """Pays the once-a-process costs, while the other workers are paying theirs.

    JAX has taken the memory share from the environment.
    """
    if on_gpu and jax.default_backend() == "cpu":
        raise RuntimeError("JAX finds no GPU: install its CUDA wheels")
    ping()
    if profiled:
        timing.measure(_negate, _random_pool())
