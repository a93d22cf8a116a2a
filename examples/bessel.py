"""Bessel functions from CUDA's math library, as JAX operators that differentiate into each other.

python examples/bessel.py
"""

import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxops

TOLERANCE = 1e-5


def by_quadrature(order: int) -> Callable[[jax.Array], jax.Array]:
    """Bessel's integral, for the CPU. With 64 points it is good up to about |x| = 80."""
    angles = (np.arange(64) + 0.5) * np.pi / 64
    return lambda x: jnp.cos(order * angles - x[..., None] * np.sin(angles)).mean(-1)


def j1_over_x(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0.5, j1(x) / jnp.where(x == 0, 1, x))


j0 = jaxops.elementwise(
    "template <class T> __device__ T bessel_j0(T x) { return j0(x); }",
    "bessel_j0",
    reference=by_quadrature(0),
    partials=lambda x: (-j1(x),),
)
j1 = jaxops.elementwise(
    "template <class T> __device__ T bessel_j1(T x) { return j1(x); }",
    "bessel_j1",
    reference=by_quadrature(1),
    partials=lambda x: (j0(x) - j1_over_x(x),),
)


def main() -> int:
    x, worst = np.linspace(-20, 20, 81, dtype=np.float32), 0.0
    for order, function in enumerate([j0, j1]):
        for n in range(3):
            error = np.abs(jax.vmap(function)(x) - special.jvp(order, np.float64(x), n)).max()
            print(f"J{order}, derivative {n}: within {error:.1e} of SciPy")
            function, worst = jax.grad(function), np.maximum(worst, error)
    return int(not worst < TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
