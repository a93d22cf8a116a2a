"""Elementwise loops as their users write them, with their operands."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.workload import Operand, Workload


def recurrence(decay: Array, x: Array) -> Array:
    """Of (batch, time, width), with its state in float32."""

    def step(state: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        state = now[0] * state + now[1]
        return state, state.astype(x.dtype)

    by_time = jnp.moveaxis(decay, 1, 0), jnp.moveaxis(x, 1, 0)
    _, states = lax.scan(step, jnp.zeros_like(by_time[1][0], "float32"), by_time)
    return jnp.moveaxis(states, 0, 1)


def associative_recurrence(decay: Array, x: Array) -> Array:
    def compose(early: Any, late: Any) -> tuple[Array, Array]:
        return early[0] * late[0], late[0] * early[1] + late[1]

    wide = decay.astype("float32"), x.astype("float32")
    return lax.associative_scan(compose, wide, axis=1)[1].astype(x.dtype)


@jax.custom_jvp
def fires(excess: Array) -> Array:
    return jnp.astype(excess > 0, excess.dtype)


fires.defjvps(lambda tangent, _, excess: tangent / (1 + 10 * abs(excess)) ** 2)


def neurons(current: Array, leak: Array) -> Array:
    def step(potential: Array, now: Array) -> tuple[Array, Array]:
        potential = leak * potential + now
        spikes = fires(potential - 1)
        return potential - spikes, spikes

    return lax.scan(step, jnp.zeros(current.shape[1:]), current)[1]


def advantages(rewards: Array, values: Array, endings: Array) -> Array:
    def step(later: Any, now: Any) -> tuple[Any, Array]:
        (advantage, next_value), (reward, value, ending) = later, now
        goes_on = ending < 0.99
        advantage = reward + 0.99 * next_value * goes_on - value + 0.94 * goes_on * advantage
        return (advantage, value), advantage

    last = jnp.zeros(values.shape[1:]), values[-1]
    return lax.scan(step, last, (rewards, values, endings), reverse=True)[1]


def euler(voltage: Array, drive: Array, steps: int = 100) -> Array:
    """The FitzHugh-Nagumo model."""

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        v, w = state
        return v + 0.01 * (v - v**3 / 3 - w + drive), w + 0.001 * (v + 0.7 - 0.8 * w)

    return lax.fori_loop(0, steps, step, (voltage, jnp.zeros_like(voltage)))[0]


@jax.vmap
def kepler(mean: Array, eccentricity: Array) -> Array:
    def newton(state: Any) -> Any:
        angle, _, count = state
        residual = angle - eccentricity * jnp.sin(angle) - mean
        change = residual / (1 - eccentricity * jnp.cos(angle))
        return angle - change, abs(change), count + 1

    start = jnp.full_like(mean, jnp.pi), jnp.ones_like(mean), 0
    return lax.while_loop(lambda state: (state[1] > 1e-5) & (state[2] < 50), newton, start)[0]


def escape_time(real: Array, imaginary: Array, steps: int = 200) -> Array:
    def of_point(a: Array, b: Array) -> Array:
        def square(state: Any) -> Any:
            x, y, count = state
            return x * x - y * y + a, 2 * x * y + b, count + 1

        def is_inside(state: Any) -> Array:
            return (state[0] ** 2 + state[1] ** 2 < 4) & (state[2] < steps)

        return lax.while_loop(is_inside, square, (a, b, 0))[2]

    return jax.vmap(of_point)(real, imaginary)


# The limit is on the mean error: a spike or an escape that comes a step later is a whole one.
_loop = partial(Workload, allowed_error=2e-2, takes_ops=False)


def _uniform(shape: tuple[int, ...], *ranges: Any, gradient: bool = True) -> tuple[Operand, ...]:
    """Without `fuse`, JAX has no gradient of a `while_loop` to compare with."""
    return tuple(Operand(shape, "float32", *each, gradient=gradient) for each in ranges)


def _sequences(*shape: int) -> tuple[Operand, ...]:
    return Operand(shape, "bfloat16", 0.5, 1), Operand(shape, "bfloat16", -1, 1)


MANY = (2**22,)
_CURRENT_AND_LEAK = _uniform((1000, 128, 1024), (0, 0.5)) + _uniform((1024,), (0.8, 0.99))
_PLANE = _uniform(MANY, (-2, 1), (-1.5, 1.5), gradient=False)
LOOPS = [
    _loop("recurrence, 32 x 2048 x 2560", recurrence, _sequences(32, 2048, 2560), passes=8),
    _loop("recurrence, 8 x 8192 x 2560", recurrence, _sequences(8, 8192, 2560), passes=8),
    _loop("spiking neurons", neurons, _CURRENT_AND_LEAK, passes=5),
    _loop("advantages", advantages, _uniform((1024, 8192), *[(0, 1)] * 3), passes=9),
    _loop("100 Euler steps", euler, _uniform(MANY, (-1, 1), (0, 1)), rereads=True),
    _loop("Kepler's equation", kepler, _uniform(MANY, (0, 6.28), (0, 0.95), gradient=False)),
    _loop("escape time", escape_time, _PLANE, (Operand(MANY, "int32"),)),
]
ASSOCIATIVE = replace(
    LOOPS[0], name="the first, against `associative_scan`", peers={"xla": associative_recurrence}
)


def of_every_size() -> Iterator[Workload]:
    """Each kind of loop, as far as XLA's gradient fits in memory."""
    for size, steps in product((1, 2**10, 2**22), (2, 100, 10**5)):
        name, fits = f"{size} elements, {steps} steps", size * steps < 2**30
        inside = partial(_uniform, (size,), (-0.2, 0.2), (-0.2, 0.2))
        if fits:
            yield _loop(f"recurrence, {name}", recurrence, _sequences(1, steps, size))
        yield _loop(f"Euler, {name}", partial(euler, steps=steps), inside(gradient=fits))
        escape, counts = partial(escape_time, steps=steps), Operand((size,), "int32")
        yield _loop(f"escape, {name}", escape, inside(gradient=False), (counts,))
