"""Lambert's W, the inverse of w * exp(w), by an iteration that each GPU thread runs on its own.

Its derivative comes from the result, so nothing differentiates through the loop.

    python examples/lambert_w.py
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxops

TOLERANCE = 1e-5

SOURCE = """
template <class T>
__device__ T lambert_w(T x) {
  if (!(x >= T(-1 / M_E))) return NAN;
  if (x == T(INFINITY)) return x;
  T w = x < 0 ? sqrt(fmax(2 * (T(M_E) * x + 1), T(0))) - 1 : log1p(x) * T(0.9);
  for (int i = 0; i < 20 && w > -1; ++i) {
    const T excess = w - x * exp(-w);  // Halley's method, divided by exp(w) lest it overflow.
    const T next = w - excess / (w + 1 - (w + 2) * excess / (2 * w + 2));
    if (next == w) break;
    w = next;
  }
  return w;
}
"""


def reference(x: jax.Array) -> jax.Array:
    """For the CPU. It need not be JAX's own arithmetic, since `partials` gives the derivative."""

    def on_host(x: np.ndarray) -> np.ndarray:
        return np.where(x >= -1 / np.e, special.lambertw(x).real, np.nan).astype(x.dtype)

    return jax.pure_callback(on_host, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def partials(x: jax.Array) -> tuple[jax.Array]:
    w = lambert_w(x)
    return (jnp.exp(-w) / (1 + w),)


lambert_w = jaxops.elementwise(SOURCE, "lambert_w", reference=reference, partials=partials)


def main() -> int:
    x = np.float32([*np.linspace(-0.35, 1, 50), *np.geomspace(1, 1e30, 50)])
    w = special.lambertw(np.float64(x)).real
    values, slopes = jax.vmap(jax.value_and_grad(lambert_w))(x)
    errors = np.abs(values / w - 1).max(), np.abs(slopes * x * (1 + w) / w - 1).max()
    for name, error in zip(("value", "derivative"), errors, strict=True):
        print(f"W, {name}: within {error:.1e} of SciPy, relatively")
    return int(not np.max(errors) < TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
