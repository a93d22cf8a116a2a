"""Random programs, and their float64 results with a bound on what rounding can do to them."""

import functools
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from tests.fusion.checks import cpu_jit

# Values are scaled to lie within BOUND, and are kept MARGIN away from every tie and step.
BOUND, MARGIN = 4.0, 0.125
LENGTH = 9


class Context(NamedTuple):
    ops: Callable  # From one of our operators to the implementation to use.
    away: Callable  # (x, gap): x, moved a little wherever the gap to a tie is small.
    has_while_gradients: bool = False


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


def _count(x, axes):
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
    "row sum": (lambda c, a, b, axes: a - _kept(jnp.sum, a, axes) / (2 * _count(a, axes)), 6),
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


class Line(NamedTuple):
    name: str
    operands: tuple[int, int]
    detail: Any  # Axes, a type, a shape or a matrix.


class Program(NamedTuple):
    inputs: list[np.ndarray]
    lines: list[Line]
    results: list[int]
    cotangents: list[np.ndarray]
    tangents: list[np.ndarray]
    second_order: str | None = None  # The mode in which its gradient is differentiated again.

    def run(self, inputs, context, seen=lambda number, x: x, cast=jnp.astype):
        """Every value. Each passes through `seen` when it is made, and whenever it is read."""
        values = [seen(number, x) for number, x in enumerate(inputs)]
        for line in self.lines:
            a, b = (seen(number, values[number]) for number in line.operands)
            values.append(seen(len(values), _apply(line, context, cast, a, b)))
        return values


def _apply(line, context, cast, a, b):
    name, _, detail = line
    if name in ("sum", "mean"):
        axes = tuple(axis % a.ndim for axis in detail if -axis <= a.ndim)
        total = a.sum(axes) / _count(a, axes) if name == "sum" else a.mean(axes)
        return total if axes == (0,) else jnp.expand_dims(total, axes)
    if name == "matmul":
        a = jnp.broadcast_to(a, (*a.shape[:-1], len(detail)))
        return jnp.matmul(a, detail.astype(a.dtype), precision="highest")
    if name == "slice":
        return jnp.atleast_2d(a)[..., -1:, ::-1]
    if name == "transpose":
        return a.swapaxes(0, 1)
    if name == "cast":
        return cast(a, detail)
    if name == "broadcast":
        return jnp.broadcast_to(a, detail)
    function, bound = {**ANCHORS, **ELEMENTWISE, **HARD, **ROWS, **VIEWS, **LOOPS}[name]
    result = function(context, a, b, *[detail] * (name in ROWS | VIEWS | LOOPS))
    return result if bound <= BOUND else result * (BOUND / 2 ** np.ceil(np.log2(bound))).item()


UNCHECKED = Context(lambda operator: operator, lambda x, gap: x + jnp.zeros(gap.shape, x.dtype))


def _pick(rng, options):
    return options[rng.integers(len(options))]


def _inputs(rng, widths, outer=([2, 3, 5], [3, 4, 7])):
    """The types to draw from, and three arrays: one of the whole shape, and two that broadcast."""
    pick = functools.partial(_pick, rng)
    shape = *map(pick, outer), pick(widths)
    dtypes = pick([["float32"], ["float32", "float64"], ["float32", "bfloat16", "float16"]])
    shapes = shape, *(tuple(pick([1, n]) for n in shape)[rng.integers(4) :] for _ in range(2))
    return dtypes, [rng.uniform(-2, 2, s).astype(jnp.dtype(pick(dtypes))) for s in shapes]


def _axes(rng):
    return tuple(sorted(-1 - int(k) for k in rng.permutation(3)[: _pick(rng, [1, 2, 3])]))


def generate(seed, hard=False):
    rng = np.random.default_rng(seed)
    pick = functools.partial(_pick, rng)
    dtypes, inputs = _inputs(rng, [3, 8, 16, 33])
    shape = inputs[0].shape

    # Seeds take turns at the operations, so that a few programs cover them all.
    names = [list(ELEMENTWISE)[(seed + 7 * k) % len(ELEMENTWISE)] for k in range(LENGTH - 4)]
    names += [pick(["cast", "cast", "broadcast"]), pick(list(ANCHORS))]
    rng.shuffle(names)
    names.insert(rng.integers(2), list(ANCHORS)[seed % len(ANCHORS)])
    if hard:
        for k in range(2):
            names.insert(rng.integers(2, len(names)), list(HARD)[(seed + 3 * k) % len(HARD)])
        names.append(BARRIERS[seed % len(BARRIERS)])  # Any sooner, it would spread NaN everywhere.
        places = rng.choice(inputs[0].size, len(HARD_VALUES), replace=False)
        inputs[0].flat[places] = HARD_VALUES
    else:
        names.insert(rng.integers(3, LENGTH), BARRIERS[seed // 2 % len(BARRIERS)])

    details = {
        "matmul": rng.integers(-8, 9, (shape[-1],) * 2) / 2.0 ** np.ceil(np.log2(8 * shape[-1])),
        "cast": pick(dtypes),
        "broadcast": shape,
        **dict.fromkeys(("sum", "mean"), _axes(rng)),
    }
    lines, last = [], 0
    for count, name in enumerate(names, len(inputs)):
        first = last if rng.random() < 0.85 else pick([0, *range(len(inputs), count)])
        lines.append(Line(name, (first, int(rng.integers(count))), details.get(name)))
        last = count
    read = {line.operands[0] for line in lines}
    results = [n for n in range(len(inputs), last + 1) if n not in read or rng.random() < 0.1]
    if hard and last - 1 not in results:
        results.append(last - 1)
    return _with_directions(rng, inputs, lines, results)


def generate_rows(seed):
    """A chain with three reductions whose results are used again, and no jaxops operator."""
    rng = np.random.default_rng([seed, 1])
    _, inputs = _inputs(rng, [2, 8, 33, 130])
    names = [list(ROWS)[(3 * seed + k + seed // 4) % len(ROWS)] for k in range(3)]
    names += [_pick(rng, list(ELEMENTWISE)) for _ in range(2)]
    rng.shuffle(names)
    # Mostly they share their axes, as in a layer. Every other seed takes the last axis alone.
    usual = _axes(rng) if seed % 2 else (-1,)
    lines, last = [], 0
    for count, name in enumerate(names, len(inputs)):
        axes = usual if rng.random() < 0.85 else _axes(rng)
        lines.append(Line(name, (last, int(rng.integers(count))), axes))
        last = count
    results = [n for n in range(len(inputs), last) if rng.random() < 0.15] + [last]
    program = _with_directions(rng, inputs, lines, results)
    return program._replace(second_order=("forward", "reverse")[seed // 2 % 2])


def generate_views(seed):
    """A chain with two views and a reduction. Its result may be transposed."""
    rng = np.random.default_rng([seed, 2])
    _, inputs = _inputs(rng, [12, 20, 64, 132], ([2, 4], [4, 6, 10]))
    names = [list(VIEWS)[(2 * seed + k * (1 + seed // 5)) % len(VIEWS)] for k in range(2)]
    names += [_pick(rng, list(ROWS)), *(_pick(rng, list(ELEMENTWISE)) for _ in range(2))]
    rng.shuffle(names)
    names += ["transpose"] * (seed % 3 == 2)
    lines, last = [], 0
    for count, name in enumerate(names, len(inputs)):
        axes = (-1,) if rng.random() < 0.6 else _axes(rng)
        lines.append(Line(name, (last, int(rng.integers(count))), axes))
        last = count
    program = _with_directions(rng, inputs, lines, [last])
    return program._replace(second_order=(None, "forward", None, "reverse")[seed % 4])


def generate_loops(seed):
    """A chain with a scan and one more loop. Time may be any axis."""
    rng = np.random.default_rng([seed, 3])
    _, inputs = _inputs(rng, [3, 8, 21], ([2, 5, 19], [3, 4, 16]))
    names = ["scan", list(LOOPS)[seed % len(LOOPS)], _pick(rng, list(ELEMENTWISE))]
    rng.shuffle(names)
    lines, last = [], 0
    for count, name in enumerate(names, len(inputs)):
        detail = Looping(_pick(rng, SMOOTH), int(rng.integers(3)), bool(rng.integers(2)))
        lines.append(Line(name, (last, int(rng.integers(count))), detail))
        last = count
    program = _with_directions(rng, inputs, lines, [last])
    return program._replace(second_order=(None, "forward", None, "reverse")[seed % 4])


def _with_directions(rng, inputs, lines, results):
    program = Program(inputs, lines, results, [], [])
    types = _types(program)
    cotangents = [rng.uniform(-1, 1, types[n].shape).astype(types[n].dtype) for n in results]
    tangents = [rng.uniform(-1, 1, x.shape).astype(x.dtype) for x in inputs]
    return program._replace(cotangents=cotangents, tangents=tangents)


def _types(program):
    with jax.enable_x64(True):
        return jax.eval_shape(lambda inputs: program.run(inputs, UNCHECKED), program.inputs)


def nudged(nudges, ops=lambda operator: operator):
    remaining = iter(nudges)
    return Context(
        ops, lambda x, gap: x + jnp.where(next(remaining), 3 * MARGIN, 0).astype(x.dtype)
    )


def step(program, function, inputs, cotangents, tangents):
    """The results and their derivatives, in each mode that the program allows or asks for."""

    def results(inputs):
        values = function(inputs)
        return [values[number] for number in program.results]

    outputs, pullback = jax.vjp(results, inputs)
    found = {"results": outputs, "gradients": pullback(cotangents)[0]}
    if all(line.name != "custom_vjp" for line in program.lines):
        found["results of jvp"], found["tangents"] = jax.jvp(results, (inputs,), (tangents,))

    def gradients(inputs):
        return jax.vjp(results, inputs)[1](cotangents)[0]

    if program.second_order == "forward":
        found["tangents of gradients"] = jax.jvp(gradients, (inputs,), (tangents,))[1]
    if program.second_order == "reverse":
        found["gradients of gradients"] = jax.vjp(gradients, inputs)[1](tangents)[0]
    return found


def reference(program):
    """Where to nudge, and samples of `step`: exact, and then with every value off by an ulp."""
    types = _types(program)
    inputs, *directions = jax.tree.map(
        np.float64, (program.inputs, program.cotangents, program.tangents)
    )
    run = functools.partial(program.run, cast=lambda x, dtype: x)

    def through_xla(operator):
        return functools.partial(operator, implementation="xla")

    def find_nudges(inputs):
        nudges = []

        def away(x, gap):
            nudges.append(abs(gap) < MARGIN)
            return x + jnp.where(nudges[-1], 3 * MARGIN, 0)

        return run(inputs, Context(through_xla, away)), nudges

    def disturbed(nudges, noise, inputs):
        starts = iter(range(len(noise)))

        def seen(number, x):
            errors = noise[next(starts) :][: x.size].reshape(x.shape)
            return x * (1 + errors * float(jnp.finfo(types[number].dtype).eps))

        return run(inputs, nudged(nudges, through_xla), seen)

    def evaluate(inputs, noise):
        # Under differentiation, since that is where a custom rule gives the value.
        *_, nudges = jax.vjp(find_nudges, inputs, has_aux=True)

        def sample(noise):
            return step(program, functools.partial(disturbed, nudges, noise), inputs, *directions)

        return nudges, jax.vmap(sample)(noise)

    noise = np.random.default_rng(0).uniform(-1, 1, (17, inputs[0].size + 4 * len(types)))
    noise[0] = 0
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(cpu_jit(evaluate)(inputs, noise))
