"""Random loops of small arrays, with keys, counters and loops inside."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

from tests.simulations.bodies import NESTED, SMALL

DRAWS = {
    "normal": lambda key, h: h + random.normal(key, h.shape, h.dtype) / 4,
    "uniform": lambda key, h: h * random.uniform(random.fold_in(key, 3), (), h.dtype),
    "bernoulli": lambda key, h: jnp.where(random.bernoulli(key, np.float32(0.3), h.shape), h, -h),
    "randint": lambda key, h: h.at[random.randint(key, (), 0, 4, "int32")].add(0.5),
    "categorical": lambda key, h: h - h[random.categorical(key, h)] / 2,
}
# With 16 bits, or a rounding, a gradient is only as good as those.
BODIES = {name: body for name, body in SMALL.items() if name != "16 bits"}
# Only the outer batch has an operand of a backward rule, so the gradient is JAX's.
MISALIGNED = "operands that do not broadcast"


def program(seed, dtype="float64"):
    """A function, its arguments, and the names of what it does."""
    rng = np.random.default_rng([seed, 24])
    names = [list(BODIES)[(2 * seed + k) % len(BODIES)] for k in range(2)]
    names += [str(rng.choice(list(BODIES))), *["a long loop"] * (seed % 7 == 6)]
    draw, is_counted, reverse = (
        list(DRAWS)[seed % len(DRAWS)],
        *rng.integers(2, size=2).astype(bool),
    )
    steps, batch, copies = int(rng.choice([2, 5, 19, 33])), int(rng.choice([1, 3, 37])), 2

    def one(h, xs, w, key):
        def advance(h, x, key):
            key, own = random.split(key)
            for name in names:
                h = jnp.tanh((BODIES | NESTED)[name](h, x, w)) + h / 4
            return DRAWS[draw](own, h), key

        def counting(t, state):
            h, key = advance(state[0] + state[2][t - 1] / 2, xs[t], state[1])
            return h, key, state[2].at[t].set(h)

        def scanning(state, x):
            state = advance(state[0], x, state[1])
            return state, state[0]

        if is_counted and steps > 2:
            return lax.fori_loop(1, steps, counting, (h, key, xs / 2))[::2]
        (last, _), stacked = lax.scan(scanning, (h, key), xs, reverse=bool(reverse))
        return last, stacked

    # Each of two batches may share the inputs and the matrix, and may lie along any axis.
    shapes, function, is_shared = [[4], [steps, 4], [4, 4], []], one, []
    for size in batch, copies:
        axes = [
            int(rng.integers(len(x) + 1)) if k in (0, 3) or rng.integers(2) else None
            for k, x in enumerate(shapes)
        ]
        for shape, axis in zip(shapes, axes, strict=True):
            shape[axis or 0 : axis or 0] = [size] * (axis is not None)
        function = jax.vmap(function, axes)
        is_shared.append(axes[1] is None)
    used = {*names, draw, *[MISALIGNED] * ("a backward rule" in names and is_shared == [1, 0])}
    arrays = [rng.uniform(0.5, 2, shape).astype(dtype) for shape in shapes[:3]]
    return function, [*arrays, random.split(random.key(seed), tuple(shapes[3]))], used
