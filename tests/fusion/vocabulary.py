"""The operations that a random program draws its lines from."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops

# Values are scaled to lie within BOUND, and are kept MARGIN away from every tie and step.
BOUND, MARGIN = 4.0, 0.125


class Context(NamedTuple):
    ops: Callable  # From one of our operators to the implementation to use.
    away: Callable  # (x, gap): x, moved a little wherever the gap to a tie is small.
    has_while_gradients: bool = False


UNCHECKED = Context(lambda operator: operator, lambda x, gap: x + jnp.zeros(gap.shape, x.dtype))


def _off_steps(c, x, offset):
    return c.away(x, (x + offset + 0.5) % 1 - 0.5)


def _via_an_integer(c, a, b):
    """Whole already, since XLA's CPU backend may round this cast when it fuses it with a sum."""
    whole = jnp.floor(_off_steps(c, b, 0))
    return jnp.clip(whole, -5, 5).astype("int8").astype(b.dtype) + a


def _power(c, a, b):
    """Near a base of 1, its rounding would swamp the logarithm in the exponent's gradient."""
    return c.ops(jaxops.pow)(1.5 + a * a / 32, b / 2)


def _two_way(operator, **options):
    return lambda c, a, b: c.ops(operator)(c.away(a, a - b), b, **options)


@jax.custom_jvp
def _halved_by_jvp(x):
    return x


@jax.custom_vjp
def _negated_by_vjp(x):
    return x


# Each rule's value, and its derivative, differ from the function's.
_halved_by_jvp.defjvp(lambda xs, ts: (xs[0] / 2, ts[0] * jnp.cos(xs[0])))
_negated_by_vjp.defvjp(lambda x: (-x, x), lambda x, g: (g * jnp.sin(x),))


def _guarded(function):
    """The branch that is not taken has a NaN or an infinite derivative."""

    def line(c, a, b):
        a = c.away(a, a + 1) + 1
        return jnp.where(a > 0, function(a), b)

    return line


# Each has a bound on its result, given operands within BOUND.
ANCHORS = {
    "jaxops.pow": (_power, 4),
    "jaxops.pow of a constant": (lambda c, a, b: c.ops(jaxops.pow)(a / 2, 3), 8),
    "jaxops.add": (lambda c, a, b: c.ops(jaxops.add)(a, b), 8),
    "jaxops.clip": (lambda c, a, b: c.ops(jaxops.clip)(c.away(a, abs(a) - 1), -1.0, 1.0), 1),
    "jaxops.clip from below": (_two_way(jaxops.clip, at_bounds="pass"), 4),
    "jaxops.maximum": (_two_way(jaxops.maximum), 4),
    "jaxops.minimum": (_two_way(jaxops.minimum, ties="split"), 4),
    "power": (lambda c, a, b: (1.5 + a * a / 32) ** (b / 2), 4),
}
ELEMENTWISE = {
    "add": (lambda c, a, b: a + b, 8),
    "sub": (lambda c, a, b: a - b / 2, 6),
    "mul": (lambda c, a, b: a * b, 16),
    "div": (lambda c, a, b: a / (1 + b**2), 4),
    "neg": (lambda c, a, b: -a, 4),
    "max": (lambda c, a, b: jnp.maximum(c.away(a, a - b), b), 4),
    "min": (lambda c, a, b: jnp.minimum(c.away(a, a - b), b), 4),
    "where": (lambda c, a, b: jnp.where(c.away(a, a - b) > b, a, -b), 4),
    "compare": (lambda c, a, b: a * ((c.away(a, a) <= 0) | ~(c.away(b, b) >= 0)), 4),
    "abs": (lambda c, a, b: abs(c.away(a, a)), 4),
    "sign": (lambda c, a, b: jnp.sign(c.away(b, b)) * a, 4),
    "floor": (lambda c, a, b: jnp.floor(_off_steps(c, b, 0)) + a, 9),
    "ceil": (lambda c, a, b: jnp.ceil(_off_steps(c, b, 0)) + a, 9),
    "round": (lambda c, a, b: jnp.round(_off_steps(c, b, 0.5)) + a, 9),
    "to an integer": (_via_an_integer, 9),
    "sqrt": (lambda c, a, b: jnp.sqrt(1 + a * a), 4),
    "rsqrt": (lambda c, a, b: lax.rsqrt(1 + a * a), 1),
    "exp": (lambda c, a, b: jnp.exp(a / 3), 4),
    "expm1": (lambda c, a, b: jnp.expm1(a / 3), 3),
    "log": (lambda c, a, b: jnp.log(2 + a * a), 3),
    "log1p": (lambda c, a, b: jnp.log1p(a * a), 3),
    "tanh": (lambda c, a, b: jnp.tanh(a / 2), 1),
    "sigmoid": (lambda c, a, b: jax.nn.sigmoid(a), 1),
    "erf": (lambda c, a, b: lax.erf(a / 2), 1),
    "sin": (lambda c, a, b: jnp.sin(a), 1),
    "cos": (lambda c, a, b: jnp.cos(a), 1),
    "stop_gradient": (lambda c, a, b: a * lax.stop_gradient(b), 16),
    "relu": (lambda c, a, b: jax.nn.relu(c.away(a, a)), 4),
    "softplus": (lambda c, a, b: jax.nn.softplus(a), 4),
}
# These make, or meet, values that are not finite; or they have no derivative, or one of their own.
HARD = {
    "guarded root": (_guarded(lambda x: x**0.5), 4),
    "custom_jvp": (lambda c, a, b: _halved_by_jvp(a), 4),
    "finite or else": (lambda c, a, b: jnp.where(jnp.isfinite(a), a, b), 4),
    "root of a stopped zero": (lambda c, a, b: a + jnp.flip(lax.stop_gradient(a - a)) ** 0.5, 4),
    "guarded log": (_guarded(lambda x: jnp.log(jax.nn.relu(x))), 4),
    "custom_vjp": (lambda c, a, b: _negated_by_vjp(a), 4),
    "over zero": (lambda c, a, b: c.away(a, a) / (c.away(b, b - 1.5) < 1.5), 4),
    "nan_to_num": (lambda c, a, b: jnp.nan_to_num(a, nan=1, posinf=3, neginf=-3), 4),
}
HARD_VALUES = 0.0, -0.0, np.inf, -np.inf, np.nan


def _clear_leader(c, x, axes):
    """`x`, with one largest element along the axes, well ahead of the rest."""
    ranked = x + 1e-9 * jnp.arange(x.size).reshape(x.shape)
    return c.away(x, ranked < ranked.max(axes, keepdims=True))


def _kept(reduction, x, axes):
    return reduction(x, axes, keepdims=True)


def count_along(x, axes):
    return prod(x.shape[axis] for axis in axes)


def _labels(x, axis, least):
    """One for each row along the axis, from `least` times its length up to its length."""
    shape, length = list(x.shape), x.shape[axis]
    shape[axis] = 1
    return np.random.default_rng(0).integers(least * length, length, shape)


def _iota(c, a, b, axes):
    places = lax.broadcasted_iota("int32", a.shape, axes[0] % a.ndim)
    return jnp.where(places == 1, b, a) + places.astype(a.dtype) / a.shape[axes[0]]


def _one_hot(c, a, b, axes):
    labels = _labels(a, axes[0], 0).squeeze(axes[0])
    chosen = jax.nn.one_hot(labels, a.shape[axes[0]], axis=axes[0], dtype=a.dtype)
    return b - _kept(jnp.sum, a * chosen, axes[0]) + a / 2


def _take(c, a, b, axes):
    return a / 2 - jnp.take_along_axis(a, _labels(a, axes[0], -1), axes[0])


# These also take axes. The first operand has the whole shape, and so has the result.
ROWS = {
    "row sum": (lambda c, a, b, axes: a - _kept(jnp.sum, a, axes) / (2 * count_along(a, axes)), 6),
    "row max": (lambda c, a, b, axes: a / 2 - _kept(jnp.max, _clear_leader(c, a, axes), axes), 7),
    "softmax": (lambda c, a, b, axes: jax.nn.softmax(a, axes) * b, 4),
    "row any": (
        lambda c, a, b, axes: jnp.where(_kept(jnp.any, c.away(a, a - 1) > 1, axes), a, b),
        4,
    ),
    "row mean": (lambda c, a, b, axes: a * lax.rsqrt(1 + _kept(jnp.mean, a * a, axes)) * b, 16),
    "iota": (_iota, 5),
    "logsumexp": (lambda c, a, b, axes: a - _kept(jax.nn.logsumexp, a, axes), 16),
    "row min": (lambda c, a, b, axes: a * _kept(jnp.min, -_clear_leader(c, a, axes), axes), 18),
    "take_along_axis": (_take, 6),
    "row var": (lambda c, a, b, axes: a * lax.rsqrt(1 + _kept(jnp.var, a, axes)), 4),
    "row all": (
        lambda c, a, b, axes: jnp.where(_kept(jnp.all, c.away(a, a - 1) < 1, axes), -a, a),
        4,
    ),
    "one_hot": (_one_hot, 10),
}


def _rotated(c, a, b, axes):
    low, high = jnp.split(a, 2, axes[0])
    return jnp.concatenate([low * high / 4 - high, low], axes[0]) + b


def _alternate(a, axis):
    return [lax.slice_in_dim(a, start, None, 2, axis) for start in (0, 1)]


def _interleaved(c, a, b, axes):
    even, odd = _alternate(a, axes[0])
    return jnp.stack([-odd, even * odd / 4], axes[0]).reshape(a.shape) + b


def _regrouped(c, a, b, axes):
    axis = axes[0] % a.ndim
    groups = a.reshape(*a.shape[:axis], 2, -1, *a.shape[axis + 1 :])
    return (groups - _kept(jnp.mean, groups, axis + 1)).reshape(a.shape) * b


def _restacked(c, a, b, axes):
    first, *others = jnp.unstack(a)
    return jnp.stack([*others, first * others[0] / 4]) + b


def _shifted(c, a, b, axes):
    margins = [(0, axis == axes[0]) for axis in range(-a.ndim, 0)]
    return jnp.pad(jnp.sin(lax.slice_in_dim(a, 1, None, axis=axes[0])), np.int32(margins)) + b


def _tiled(c, a, b, axes):
    low, high = jnp.split(a, 2, axes[0])
    return jnp.tile(low * high / 4, [1 + (axis == axes[0]) for axis in range(-a.ndim, 0)]) + b


# These take axes too, whose extents are even.
VIEWS = {
    "halves": (_rotated, 12),
    "reversal": (lambda c, a, b, axes: jnp.flip(a * b, axes), 16),
    "alternate elements": (_interleaved, 8),
    "groups": (_regrouped, 32),
    "repeat": (lambda c, a, b, axes: jnp.repeat(_alternate(a, axes[0])[1], 2, axes[0]) * a, 16),
    "unstack": (_restacked, 8),
    "transposes": (lambda c, a, b, axes: jnp.sin(a.swapaxes(0, 1)).swapaxes(0, 1) * b, 4),
    "shift": (_shifted, 5),
    "tile": (_tiled, 8),
}


def _indices(length, count, seed):
    """Half are the same, and some are negative or outside the axis."""
    rng = np.random.default_rng(seed)
    return np.where(rng.random(count) < 0.5, 1, rng.integers(-length - 1, length + 1, count))


def _at(a, axis, count, seed):
    return a.at[..., _indices(a.shape[axis], count, seed), *[slice(None)] * (-1 - axis)]


def _gathered(mode):
    def line(c, a, b, axes):
        at = _at(a, axes[0], a.shape[axes[0]], 0)
        return at.get(mode=mode, **{"fill_value": 1} if mode == "fill" else {}) * b

    return line


def _summed(onto, mode):
    def line(c, a, b, axes):
        length = a.shape[axes[0]]
        return _at(onto(a), axes[0], length, 1).add(
            (a * b / (4 * length)).astype(a.dtype), mode=mode
        )

    return line


def _messages(c, a, b, axes):
    sent = jnp.tanh(_at(a, axes[0], 70, 2).get())
    return _at(jnp.zeros_like(a), axes[0], 70, 3).add(sent / 16) + b


def _picked(c, a, b, axes):
    places = _indices(a.shape[axes[0]], a.size, 4).reshape(a.shape)
    return jnp.take_along_axis(a, places, axes[0], mode="clip") * b


# These take axes too, and gather or scatter along the first of them.
INDEXED = {
    "gather": (_gathered("promise_in_bounds"), 16),
    "segment sum": (_summed(jnp.zeros_like, "drop"), 4),
    "filled gather": (_gathered("fill"), 16),
    "clamped addition": (_summed(jnp.negative, "clip"), 8),
    "clamped gather": (_gathered("clip"), 16),
    "messages": (_messages, 9),
    "an index for each element": (_picked, 16),
}


def _stepping(detail, a, b):
    """One of the elementwise operations, on operands that stay within BOUND at every step."""
    function, bound = ELEMENTWISE[detail.step]
    return function(UNCHECKED, a, b) / max(bound / 2, 1)


def _scan(c, a, b, detail):
    def step(state, now):
        h = _stepping(detail, state[0], now) + state[1] / 4
        return (h, (h + other) / 2), h

    sequence, others = (jnp.moveaxis(x, detail.axis, 0) for x in jnp.broadcast_arrays(a, b))
    other = others[0].astype(jnp.result_type(a, b))
    _, stacked = lax.scan(step, (other, other / 2), sequence, reverse=detail.reverse)
    return jnp.moveaxis(stacked, 0, detail.axis)


def _fori(c, a, b, detail):
    def step(i, h):
        return lax.cond(i == 1, jnp.negative, lambda h: _stepping(detail, h, b) + h / 4, h)

    return lax.fori_loop(0, 3, step, a.astype(jnp.result_type(a, b)))


def _while(c, a, b, detail):
    """Each row takes its own number of steps. JAX's own reverse mode needs it written out."""
    counts, h = np.arange(len(a)) % 3, a.astype(jnp.result_type(a, b))

    def of_row(h, b, count):
        def step(state):
            return _stepping(detail, state[0], b) + state[0] / 4, state[1] + 1

        if c.has_while_gradients:
            return lax.while_loop(lambda state: state[1] < count, step, (h, 0))[0]
        for k in range(2):
            h = jnp.where(k < count, step((h, k))[0], h)
        return h

    return jax.vmap(of_row)(h, jnp.broadcast_to(b, a.shape), counts)


class Looping(NamedTuple):
    step: str
    axis: int
    reverse: bool


# These take a `Looping`. A step has no ties, which could not be nudged away inside a loop.
LOOPS = {"scan": (_scan, 4), "fori_loop": (_fori, 4), "while_loop": (_while, 4)}
SMOOTH = "mul", "div", "sqrt", "exp", "log1p", "tanh", "sigmoid", "sin", "softplus", "stop_gradient"
BARRIERS = "sum", "mean", "matmul", "slice"
NAMES = (*ANCHORS, *ELEMENTWISE, *BARRIERS, "cast", "broadcast")
