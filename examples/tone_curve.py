"""Recovers the tone curve that was applied to a photograph, by gradient descent.

Each colour channel is given its own offset, gamma, black level and white level. From the original
and the distorted picture alone, the fit finds all twelve numbers again.

    python examples/tone_curve.py [tone_curve.png]
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from skimage import data

import jaxops

CHANNELS = ("red", "green", "blue")
STEPS = 600
TOLERANCE = 0.01


class Curve(NamedTuple):
    """One value for each channel in every field."""

    offset: jax.Array
    gamma: jax.Array
    black: jax.Array
    white: jax.Array


def apply(curve: Curve, image: jax.Array) -> jax.Array:
    """The curve's effect on an image whose last axis is the channel."""
    # A gamma below 1 has an infinite slope at 0. `maximum` masks that gradient out exactly, ties
    # included, where `jnp.maximum` would multiply it by zero and make the offset's gradient NaN.
    shifted = jaxops.maximum(0.0, jaxops.add(image, curve.offset), ties="first")
    return jaxops.clip(jaxops.pow(shifted, curve.gamma), curve.black, curve.white)


def loss(curve: Curve, original: jax.Array, distorted: jax.Array) -> jax.Array:
    """The mean squared error, with a cap so that no pixel far from the curve dominates."""
    return jaxops.minimum(jaxops.pow(apply(curve, original) - distorted, 2), 0.25).mean()


@jax.jit
def fit(original: jax.Array, distorted: jax.Array) -> Curve:
    # A bound learns only from the pixels that it clips. So both start well inside the range, and
    # the momentum is too low to carry them out of it.
    start = Curve(*(jnp.full(len(CHANNELS), value) for value in (0.0, 1.0, 0.3, 0.6)))
    optimiser = optax.adam(optax.cosine_decay_schedule(0.01, STEPS), b1=0.5, b2=0.9)

    def step(_: int, state: tuple[Curve, optax.OptState]) -> tuple[Curve, optax.OptState]:
        curve, moments = state
        updates, moments = optimiser.update(jax.grad(loss)(curve, original, distorted), moments)
        return optax.apply_updates(curve, updates), moments

    return jax.lax.fori_loop(0, STEPS, step, (start, optimiser.init(start)))[0]


def draw(path: Path, photograph: jax.Array, true: Curve, fitted: Curve) -> None:
    figure = Figure(figsize=(14, 3.9), layout="constrained")
    *frames, plot = figure.subplots(1, 4)
    pictures = {
        "Original": photograph,
        "Distorted": apply(true, photograph),
        "Original under the fitted curves": apply(fitted, photograph),
    }
    for frame, (title, picture) in zip(frames, pictures.items(), strict=True):
        frame.imshow(np.asarray(jaxops.clip(picture, 0.0, 1.0)))
        frame.set_title(title)
        frame.set_axis_off()

    levels = jaxops.linspace(0.0, 1.0, 256)[:, None]
    true_levels, fitted_levels = (np.asarray(apply(curve, levels)) for curve in (true, fitted))
    for k, channel in enumerate(CHANNELS):
        plot.plot(levels, true_levels[:, k], color=f"tab:{channel}", linewidth=6, alpha=0.25)
        plot.plot(levels, fitted_levels[:, k], color=f"tab:{channel}", linewidth=1.2)
    plot.set(title="True (broad) and fitted (thin)", xlabel="input level", ylabel="output level")
    plot.set(xlim=(0, 1), ylim=(0, 1))
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", nargs="?", type=Path, default="tone_curve.png")
    output = parser.parse_args().output

    photograph = jnp.asarray(data.astronaut() / np.float32(255))
    true = Curve(
        offset=jnp.array([0.08, -0.06, -0.12]),
        gamma=jnp.array([1.6, 0.8, 0.6]),
        black=jnp.array([0.05, 0.1, 0.2]),
        white=jnp.array([0.9, 0.8, 0.7]),
    )
    # One pixel in sixteen is plenty for twelve parameters, and keeps a CPU quick.
    sample = photograph[::4, ::4]
    fitted = fit(sample, apply(true, sample))

    print(f"{'':14}{'true':>9}{'fitted':>9}")
    for name, expected, found in zip(Curve._fields, true, fitted, strict=True):
        for channel, a, b in zip(CHANNELS, expected.tolist(), found.tolist(), strict=True):
            print(f"{name:8}{channel:6}{a:9.4f}{b:9.4f}")
    worst = np.max(np.abs(np.array(fitted) / np.array(true) - 1))
    print(f"Worst error on {jax.devices()[0].device_kind}: {worst:.4%}")
    draw(output, photograph, true, fitted)
    print(f"Saved {output}")
    if not worst <= TOLERANCE:
        print(f"The parameters were not recovered within {TOLERANCE:.0%}.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
