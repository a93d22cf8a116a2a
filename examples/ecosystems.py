"""Fits the rates of many predator-prey systems to noisy counts, through the solver.

Each system follows the Lotka-Volterra equations with four rates of its own. Under `fuse` the
Runge-Kutta loop of the whole ensemble is one kernel, and its gradient another.

    python examples/ecosystems.py [ecosystems.png]
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxops

STEPS, YEARS, NOISE, UPDATES = 200, 10, 0.05, 500
Solver = Callable[[jax.Array], jax.Array]


@jax.vmap
def solve(log_rates: jax.Array) -> jax.Array:
    """The logarithms of the prey's and the predators' numbers, at each step."""
    birth, hunted, fed, death = jnp.exp(log_rates)

    def slope(state: jax.Array) -> jax.Array:
        prey, predators = jnp.exp(state)
        return jnp.array([birth - hunted * predators, fed * prey - death])

    def step(state: jax.Array, _: None, h: float = YEARS / STEPS) -> tuple[jax.Array, jax.Array]:
        a = slope(state)
        b = slope(state + h / 2 * a)
        c = slope(state + h / 2 * b)
        state += h / 6 * (a + 2 * b + 2 * c + slope(state + h * c))
        return state, state

    return jax.lax.scan(step, jnp.array([1.0, 0.0]), length=STEPS)[1]


def fit(name: str, solver: Solver, counts: jax.Array) -> jax.Array:
    optimiser = optax.adam(optax.cosine_decay_schedule(0.02, UPDATES))

    @jax.jit
    def update(log_rates: jax.Array, moments: optax.OptState) -> tuple[jax.Array, optax.OptState]:
        slopes = jax.grad(lambda x: jnp.square(solver(x) - counts).sum())(log_rates)
        changes, moments = optimiser.update(slopes, moments)
        return log_rates + changes, moments

    log_rates = jnp.zeros((len(counts), 4))
    moments, seconds = optimiser.init(log_rates), []
    for _ in range(UPDATES):
        start = time.perf_counter()
        log_rates, moments = jax.block_until_ready(update(log_rates, moments))
        seconds.append(time.perf_counter() - start)
    print(f"{name}: {1e3 * np.median(seconds):.2f} ms an update")
    return log_rates


def draw(path: Path, counts: jax.Array, true: jax.Array, fitted: jax.Array) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    (history, rates), years = figure.subplots(1, 2), np.linspace(0, YEARS, STEPS + 1)[1:]
    for k, (species, colour) in enumerate([("prey", "tab:green"), ("predators", "tab:red")]):
        history.plot(years, np.exp(counts[0, :, k]), ".", color=colour, alpha=0.4)
        history.plot(years, np.exp(solve(fitted[:1])[0, :, k]), color=colour, label=species)
    history.set(title="One system: its counts and its fit", xlabel="years", ylabel="number")
    history.legend()
    rates.plot(np.exp(true).ravel(), np.exp(fitted).ravel(), ".", markersize=2)
    rates.set(title="The rates of all systems", xlabel="true", ylabel="fitted")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", nargs="?", type=Path, default="ecosystems.png")
    parser.add_argument("--systems", type=int, default=512)
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    true = jnp.asarray(rng.uniform(-0.2, 0.2, (options.systems, 4)), "float32")
    counts = solve(true) + NOISE * rng.standard_normal((options.systems, STEPS, 2), "float32")
    for name, solver in ("plain", solve), ("fused", jaxops.fuse(solve)):
        fitted = fit(name, solver, counts)
        print(f"  The rates are off by {np.median(abs(fitted - true)):.2%} in the median.")
    draw(options.output, counts, true, fitted)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
