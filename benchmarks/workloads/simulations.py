"""Loops with small vectors, random numbers and other loops inside, as their users write them."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, random

from benchmarks.workload import Operand, Workload


@partial(jax.vmap, in_axes=(0, 0, 0, 0, None))
def selective_scan(x: Array, delta: Array, b: Array, c: Array, log_rates: Array) -> Array:
    """Mamba's, with a state of (channels, 16)."""

    def step(state: Array, now: Any) -> tuple[Array, Array]:
        x, delta, b, c = now
        state = jnp.exp(-delta[:, None] * jnp.exp(log_rates)) * state + jnp.outer(delta * x, b)
        return state, state @ c

    return lax.scan(step, jnp.zeros(log_rates.shape), (x, jax.nn.softplus(delta - 3), b, c))[1]


def lorenz(_: Any, point: Array, rho: Array) -> Array:
    x, y, z = point
    return jnp.stack([10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z])


def runge_kutta(starts: Array, rhos: Array, steps: int = 500) -> Array:
    def step(point: Array, rho: Array, h: float = min(1 / steps, 0.002)) -> Array:
        slopes = [lorenz(0, point, rho)]
        for share in 0.5, 0.5, 1:
            slopes.append(lorenz(0, point + share * h * slopes[-1], rho))
        return point + h / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])

    return lax.fori_loop(0, steps, lambda _, points: jax.vmap(step)(points, rhos), starts)


@jax.vmap
def adaptive_solver(rho: Array) -> Array:
    import diffrax  # Only this workload needs it.

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lorenz),
        diffrax.Tsit5(),
        t0=0,
        t1=1,
        dt0=1e-3,
        y0=jnp.eye(3)[0],
        args=rho,
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
        throw=False,
    )
    return solution.ys[0]


def option_price(volatility: Array, starts: Array, days: int = 256) -> Array:
    """Of a call on the mean of each path."""

    def day(state: Any, key: Array) -> Any:
        shock = volatility * random.normal(key, starts.shape) / days**0.5
        price = state[0] * jnp.exp(shock - volatility**2 / (2 * days))
        return (price, state[1] + price), None

    (_, total), _ = lax.scan(day, (starts, 0 * starts), random.split(random.key(0), days))
    return jax.nn.relu(total / days - 1).mean()


@partial(jax.vmap, in_axes=(0, None))
def hidden_markov(evidence: Array, logits: Array) -> Array:
    """The forward algorithm's log-likelihood."""

    def step(t: Array, state: Any) -> Any:
        joint = state[0] * jnp.exp(evidence[t] - evidence[t].max())
        return joint / joint.sum() @ jax.nn.softmax(logits), state[1] + jnp.log(joint.sum())

    return lax.fori_loop(0, len(evidence), step, (jnp.full(len(logits), 1 / len(logits)), 0.0))[1]


@jax.vmap
def hamiltonian_chain(start: Array, seed: Array) -> Array:
    """On Neal's funnel."""

    def energy(x: Array) -> Array:
        return x[0] * (x[0] / 18 + (len(x) - 1) / 2) + jnp.exp(-x[0]) * jnp.sum(x[1:] ** 2) / 2

    def leapfrog(_: Array, state: Any, h: float = 0.05) -> Any:
        position, momentum, force = state
        position += h * (momentum - h / 2 * force)
        later = jax.grad(energy)(position)
        return position, momentum - h / 2 * (force + later), later

    def draw(x: Array, key: Array) -> tuple[Array, Array]:
        kick, coin = random.split(key)
        p = random.normal(kick, x.shape)
        y, q, _ = lax.fori_loop(0, 10, leapfrog, (x, p, jax.grad(energy)(x)))
        gain = energy(x) + p @ p / 2 - energy(y) - q @ q / 2
        x = jnp.where(jnp.log(random.uniform(coin)) < gain, y, x)
        return x, x[0]

    return lax.scan(draw, start, random.split(random.key(seed), 200))[1]


@jax.vmap
def pendulum_episodes(seed: Array) -> tuple[Array, Array]:
    """Under a random policy, with random resets."""

    def step(state: Any, _: None) -> Any:
        (angle, speed), key = state
        key, of_action, of_end, of_start = random.split(key, 4)
        torque = random.randint(of_action, (), -1, 2)
        speed = jnp.clip(speed + 0.75 * jnp.sin(angle) + 0.15 * torque, -8, 8)
        moved, start = (
            jnp.array([angle + speed / 20, speed]),
            random.uniform(of_start, (2,), minval=-1),
        )
        seen = jnp.where(random.bernoulli(of_end, 0.005), start, moved)
        return (seen, key), (seen, -(jnp.arctan2(jnp.sin(seen[0]), jnp.cos(seen[0])) ** 2))

    return lax.scan(step, (jnp.zeros(2), random.key(seed)), length=500)[1]


@jax.vmap
def kalman_filter(observations: Array) -> Array:
    """Its covariance depends on what it sees, so no sequence shares it."""
    dynamics, sensor = 0.9 * jnp.eye(4) + 0.1 * jnp.eye(4, k=2), jnp.array([1, 0.5, 0, 0])

    def step(state: Any, observed: Array) -> Any:
        mean = dynamics @ state[0]
        covariance = dynamics @ state[1] @ dynamics.T + jnp.eye(4) / 100
        surprise, variance = observed - sensor @ mean, 1 + sensor @ covariance @ sensor
        gain = covariance @ sensor / variance
        covariance -= jnp.tanh(1 + surprise**2) * variance * jnp.outer(gain, gain)
        return (mean + surprise * gain, covariance), surprise**2 / variance + jnp.log(variance)

    return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), observations)[1].sum()


# The limit is on the mean error: a draw that is accepted on one side alone changes a whole chain.
simulation = partial(Workload, allowed_error=2e-2, takes_ops=False)


def normal(*shape: int, gradient: bool = True) -> Operand:
    return Operand(shape, "float32", normal=True, gradient=gradient)


def seeds(count: int) -> Operand:
    return Operand((count,), "int32", 0, 2**24, whole=True, gradient=False)


_CHANNELS, _STATES = normal(8, 2048, 1536), normal(8, 2048, 16)
_RHO = partial(Operand, (2**18,), "float32", 0, 21)
SIMULATIONS = [
    simulation(
        "selective scan", selective_scan, (*[_CHANNELS] * 2, *[_STATES] * 2, normal(1536, 16))
    ),
    simulation("Runge-Kutta", runge_kutta, (normal(2**18, 3), _RHO())),
    simulation("adaptive solver", adaptive_solver, (_RHO(gradient=False),), (normal(2**18, 3),)),
    simulation(
        "option price",
        option_price,
        (Operand((), "float32", 0.2, 0.2), Operand((2**20,), "float32", 1, 1, gradient=False)),
    ),
    simulation(
        "hidden Markov", hidden_markov, (normal(8192, 1000, 8), normal(8, 8)), (normal(8192),)
    ),
    simulation(
        "Hamiltonian chain",
        hamiltonian_chain,
        (normal(2**14, 10, gradient=False), seeds(2**14)),
        (normal(2**14, 200),),
    ),
    simulation(
        "pendulum episodes",
        pendulum_episodes,
        (seeds(2**15),),
        (normal(2**15, 500, 2), normal(2**15, 500)),
    ),
    simulation("Kalman filter", kalman_filter, (normal(2**14, 1000),), (normal(2**14),)),
]


def of_every_size() -> Iterator[Workload]:
    """With the gradient, unless XLA's would take many seconds."""
    for size, steps in product((1, 2**10, 2**20), (2, 100, 10**5)):
        name, array = f"{size} elements, {steps} steps", partial(normal, gradient=steps <= 100)
        if size * steps < 2**30:
            yield simulation(
                f"Kalman, {name}", kalman_filter, (array(size, steps),), (array(size),)
            )
        solving = partial(runge_kutta, steps=steps)
        yield simulation(f"Runge-Kutta, {name}", solving, (array(size, 3), array(size)))
