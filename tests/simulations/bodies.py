"""Steps of a state `h` of 4 numbers, with an input `x` of 4 and a matrix `w` of 4 x 4."""

import jax
import jax.numpy as jnp
from jax import lax

import jaxops


def _length(v, slope):
    """A slope other than 1 shows that the rule is kept. JAX's scan drops it at the second order."""
    length = jax.custom_jvp(lambda v: jnp.sqrt(v @ v))
    length.defjvps(lambda t, length, v: slope * (v @ t) / length)
    return length(v)


@jax.custom_vjp
def _halving(x, scale):
    return x * scale


_halving.defvjp(
    lambda x, s: (x * s, (x, s)), lambda at, g: (g * at[1] / 2, (g * at[0]).sum(keepdims=True))
)


def _place(x):
    """From -6 to 6, so some are out of range."""
    return (x * 7919 % 13 - 6).astype("int32")


SMALL = {
    "slices and stacks": lambda h, x, w: jnp.array([h[1] * x[0], h[0], h[3] - h[2], x[3]]),
    "uneven parts": lambda h, x, w: jnp.concatenate([h[1:] * x[:3], h[::3][:1]]),
    "pad and flip": lambda h, x, w: jnp.pad(h[::2], (1, 1), constant_values=0.5) + x[::-1],
    "roll and tile": lambda h, x, w: jnp.roll(h, 1) * jnp.tile(x[:2], 2),
    "reshape and transpose": lambda h, x, w: (h.reshape(2, 2).T * x.reshape(2, 2)).ravel(),
    "one axis twice": lambda h, x, w: (jnp.outer(h, x) + jnp.outer(h, x).T * w).mean(0),
    "a sum of a broadcast": lambda h, x, w: h * jnp.broadcast_to(x[0], (5,)).sum() / 9,
    "sums of nothing": lambda h, x, w: h * x[:0].prod() + h[:0] @ x[:0] + x[::-1],
    "reductions": lambda h, x, w: jax.nn.softmax(h * x) + h.min() * x.prod() / 9,
    "any and all": lambda h, x, w: jnp.where((x > 1).any() & ~(x > 1).all(), h, x),
    "products": lambda h, x, w: (h @ w @ jnp.outer(x, h) @ w.T) / 99,
    "a batch of products": lambda h, x, w: jnp.einsum("ij,ij->i", w, jnp.outer(h, x)) / 4,
    "running totals": lambda h, x, w: (
        h.cumsum() / 4 + lax.cumprod(x, reverse=True) / 9 - lax.cummax(x)
    ),
    "argmax": lambda h, x, w: w[x.argmax()] * h[x.argmin()],
    "a table": lambda h, x, w: h * w[_place(x[0])] + w[_place(x), 1],
    "a table with a fill": lambda h, x, w: jnp.take(h, _place(x), fill_value=0.25),
    "a dynamic slice": lambda h, x, w: jnp.tile(lax.dynamic_slice(h * x, [_place(x[0])], [2]), 2),
    "a dynamic update": lambda h, x, w: lax.dynamic_update_slice(h, x[:2] * h[2:], [_place(x[0])]),
    "static stores": lambda h, x, w: h.at[0].set(h[1] * x[0]).at[2:].add(x[:2]).at[3].mul(w[0, 0]),
    "dynamic stores": lambda h, x, w: h.at[_place(x[0])].set(x[1]).at[_place(x)].add(h * x / 4),
    "extreme stores": lambda h, x, w: (
        h.at[_place(x)].max(x / 2, mode="clip").at[_place(x)].min(w[0])
    ),
    "a diagonal and a trace": lambda h, x, w: jnp.diag(w * h) / 2 + jnp.trace(jnp.outer(h, x)) / 9,
    "a gradient": lambda h, x, w: jax.grad(lambda v: jnp.tanh(v[1:] @ w[1:] @ x / 9) * v[0])(h),
    "a Jacobian": lambda h, x, w: jax.jacfwd(lambda v: jnp.sin(w @ v / 4))(h) @ x / 9,
    "a rule that mixes": lambda h, x, w: h / _length(h + x, 2),
    "a true rule": lambda h, x, w: w[0] * h / _length(h + x, 1),
    "a backward rule": lambda h, x, w: _halving(h[::-1], x[:1]),
    "an operator": lambda h, x, w: jaxops.clip(h[::-1] * x, 0.25, w[0]),
    "a branch": lambda h, x, w: lax.cond(x[0] > 1, lambda: w @ h / 4, lambda: h[::-1]),
    "16 bits": lambda h, x, w: (
        jnp.round(8 * x).astype("bfloat16") @ jnp.eye(4, dtype="bfloat16") * h / 16
    ),
    "a short loop": lambda h, x, w: lax.fori_loop(0, 3, lambda i, v: jnp.sin(v[::-1] + x[i]), h),
    "a short scan": lambda h, x, w: lax.scan(lambda v, row: (v * row[0], v @ row / 9), h * x, w)[1],
}

# No kernel has the gradient of a loop around these.
NESTED = {
    "a long loop": lambda h, x, w: lax.fori_loop(
        0, 200, lambda _, v: v + (w @ x - v[::-1]) / 400, h
    ),
    "three deep": lambda h, x, w: lax.fori_loop(
        0, 40, lambda _, v: lax.fori_loop(0, 90, lambda _, u: u + (x - u[::-1]) / 9000, v), h
    ),
    "a rule that clips": lambda h, x, w: _clipping(h[::-1]) * x,
}


@jax.custom_vjp
def _clipping(x):
    return x


_clipping.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.75, 0.75),))


def scanned(body, reverse=False):
    """Of inputs of (batch, time, 4). The batch shares the matrix."""

    def one(xs, w):
        def step(h, x):
            h = jnp.tanh(body(h, x, w))
            return h, h[:3]

        return lax.scan(step, xs[0], xs, reverse=reverse)

    return jax.vmap(one, (0, None))
