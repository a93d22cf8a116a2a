"""Four more simulations, written after the loops' kernels were tuned."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, random

from benchmarks.workload import Operand
from benchmarks.workloads.simulations import normal, seeds, simulation


class Market(NamedTuple):
    log_price: Array
    variance: Array


def heston(parameters: Array, seeds: Array, days: int = 252) -> Array:
    """The price of a call under stochastic volatility, with a raw key for each path."""
    speed, level, noise, correlation = parameters * jnp.array([2, 0.04, 0.3, -0.7])
    mixing = jnp.array([[1, 0], [correlation, jnp.sqrt(1 - correlation**2)]])

    def payoff(seed: Array) -> Array:
        def day(t: Array, market: Market) -> Market:
            dw = mixing @ random.normal(random.fold_in(random.PRNGKey(seed), t), (2,)) / days**0.5
            variance = jnp.maximum(market.variance, 1e-3)
            return Market(
                market.log_price - variance / (2 * days) + jnp.sqrt(variance) * dw[0],
                market.variance
                + speed * (level - variance) / days
                + noise * jnp.sqrt(variance) * dw[1],
            )

        return jnp.maximum(jnp.expm1(lax.fori_loop(0, days, day, Market(0 * level, level))[0]), 0)

    return jax.vmap(payoff)(seeds).mean()


def hodgkin_huxley(currents: Array, scales: Array, dt: float = 0.025) -> Array:
    """The voltages of a population, with time first and the three gates stacked."""
    conductances = scales * jnp.array([120, 36, 0.3])[:, None]
    reversals = jnp.array([50, -77, -54.4])[:, None]

    def ramp(x: Array) -> Array:
        safe = jnp.where(abs(x) < 1e-2, 1, x)
        return jnp.where(abs(x) < 1e-2, 1 + x / 2, -safe / jnp.expm1(-safe))

    def update(cell: dict[str, Array], current: Array) -> tuple[dict[str, Array], Array]:
        v, rest = cell["voltage"], -(cell["voltage"] + 65)
        alpha = jnp.stack([ramp(v / 10 + 4), 0.07 * jnp.exp(rest / 20), ramp(v / 10 + 5.5) / 10])
        beta = jnp.stack(
            [4 * jnp.exp(rest / 18), jax.nn.sigmoid(v / 10 + 3.5), jnp.exp(rest / 80) / 8]
        )
        m, h, n = gates = (cell["gates"] + dt * alpha) / (1 + dt * (alpha + beta))
        g = conductances * jnp.stack([m**3 * h, n**4, jnp.ones_like(v)])
        v = (v + dt * (10 + current + jnp.sum(g * reversals, axis=0))) / (1 + dt * g.sum(axis=0))
        return {"voltage": v, "gates": gates}, v

    start = jnp.outer(jnp.array([-65, 0.05, 0.6, 0.32]), jnp.ones(currents.shape[1]))
    return lax.scan(update, {"voltage": start[0], "gates": start[1:]}, currents)[1]


@jax.vmap
def cart_pole(hidden: Array, output: Array, seed: Array) -> Array:
    """How long each member of a population of small networks keeps its pole up."""

    def transition(carry: Any, _: None) -> Any:
        observation, alive = carry
        _, _, angle, spin = observation
        action = jnp.argmax(jnp.tanh(observation @ hidden) @ output)
        push = (lax.select(action == 1, 10.0, -10.0) + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
        turn = (9.8 * jnp.sin(angle) - jnp.cos(angle) * push) / (2 / 3 - jnp.cos(angle) ** 2 / 22)
        rates = jnp.hstack([observation[1], push - turn * jnp.cos(angle) / 22, spin, turn])
        observation += 0.02 * rates
        alive &= jnp.all(jnp.abs(observation[::2]) < jnp.array([2.4, 0.21]))
        return (observation * alive, alive), alive.astype(float)

    start = random.uniform(random.key(seed), (4,), minval=-0.05, maxval=0.05)
    return lax.scan(transition, (start, True), None, length=500)[1].sum()


@jax.vmap
def epidemic(contact_rate: Array, seed: Array, people: int = 500) -> Array:
    """Gillespie's algorithm, until nobody is infected. It gives the duration and the toll."""
    stoichiometry = jnp.array([[-1, 1, 0], [0, -1, 1]])

    def event(state: Any) -> Any:
        time, counts, rng = state
        rng, wait, choice = random.split(rng, 3)
        propensities = counts[1] * jnp.array([contact_rate * counts[0] / people, 1.0])
        reaction = random.categorical(choice, jnp.log(propensities))
        time += random.exponential(wait) / propensities.sum()
        return time, counts + stoichiometry[reaction], rng

    start = 0.0, jnp.array([people - 5, 5, 0]), random.key(seed)
    duration, counts, _ = lax.while_loop(lambda state: state[1][1] > 0, event, start)
    return jnp.array([duration, counts[2]])


SIMULATIONS = [
    simulation(
        "Heston",
        heston,
        (Operand((4,), "float32", 0.9, 1.1), seeds(2**18)),
        (Operand((), "float32"),),
    ),
    simulation(
        "Hodgkin-Huxley",
        hodgkin_huxley,
        (normal(1000, 2**15), Operand((3, 2**15), "float32", 0.9, 1.1)),
        is_ill_conditioned=True,  # A rounding moves a spike.
    ),
    simulation(
        "cart-pole",
        cart_pole,
        (normal(2**15, 4, 16, gradient=False), normal(2**15, 16, 2, gradient=False), seeds(2**15)),
        (normal(2**15),),
    ),
    simulation(
        "epidemic",
        epidemic,
        (Operand((2**16,), "float32", 1.5, 3, gradient=False), seeds(2**16)),
        (normal(2**16, 2),),
    ),
]
