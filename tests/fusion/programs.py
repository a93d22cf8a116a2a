"""Random programs, and their float64 results with a bound on what rounding can do to them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tests.fusion.checks import cpu_jit
from tests.fusion.vocabulary import (
    ANCHORS,
    BARRIERS,
    BOUND,
    ELEMENTWISE,
    HARD,
    HARD_VALUES,
    INDEXED,
    LOOPS,
    MARGIN,
    ROWS,
    SMOOTH,
    UNCHECKED,
    VIEWS,
    Context,
    Looping,
    count_along,
)

LENGTH = 9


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
        total = a.sum(axes) / count_along(a, axes) if name == "sum" else a.mean(axes)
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
    function, bound = {**ANCHORS, **ELEMENTWISE, **HARD, **ROWS, **VIEWS, **INDEXED, **LOOPS}[name]
    result = function(context, a, b, *[detail] * (name in ROWS | VIEWS | INDEXED | LOOPS))
    return result if bound <= BOUND else result * (BOUND / 2 ** np.ceil(np.log2(bound))).item()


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


def _chain(rng, inputs, names, draw_detail):
    """Lines that each read the one before and any earlier value, and the number of the last."""
    lines, last = [], 0
    for count, name in enumerate(names, len(inputs)):
        detail = draw_detail()
        lines.append(Line(name, (last, int(rng.integers(count))), detail))
        last = count
    return lines, last


def generate_rows(seed):
    """A chain with three reductions whose results are used again, and no jaxops operator."""
    rng = np.random.default_rng([seed, 1])
    _, inputs = _inputs(rng, [2, 8, 33, 130])
    names = [list(ROWS)[(3 * seed + k + seed // 4) % len(ROWS)] for k in range(3)]
    names += [_pick(rng, list(ELEMENTWISE)) for _ in range(2)]
    rng.shuffle(names)
    # Mostly they share their axes, as in a layer. Every other seed takes the last axis alone.
    usual = _axes(rng) if seed % 2 else (-1,)
    lines, last = _chain(rng, inputs, names, lambda: usual if rng.random() < 0.85 else _axes(rng))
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
    lines, last = _chain(rng, inputs, names, lambda: (-1,) if rng.random() < 0.6 else _axes(rng))
    return _ending_in(last, rng, inputs, lines, seed)


def generate_indexed(seed):
    """A chain with two gathers or scatters, a reduction and a view."""
    rng = np.random.default_rng([seed, 4])
    _, inputs = _inputs(rng, [6, 12, 64, 70], ([2, 4], [4, 6, 10]))
    names = [list(INDEXED)[(2 * seed + k * (1 + seed // 7)) % len(INDEXED)] for k in range(2)]
    names += [_pick(rng, list(each)) for each in (ROWS, VIEWS, ELEMENTWISE)]
    rng.shuffle(names)
    lines, last = _chain(rng, inputs, names, lambda: _axes(rng))
    return _ending_in(last, rng, inputs, lines, seed)


def generate_loops(seed):
    """A chain with a scan and one more loop. Time may be any axis."""
    rng = np.random.default_rng([seed, 3])
    _, inputs = _inputs(rng, [3, 8, 21], ([2, 5, 19], [3, 4, 16]))
    names = ["scan", list(LOOPS)[seed % len(LOOPS)], _pick(rng, list(ELEMENTWISE))]
    rng.shuffle(names)
    lines, last = _chain(
        rng,
        inputs,
        names,
        lambda: Looping(_pick(rng, SMOOTH), int(rng.integers(3)), bool(rng.integers(2))),
    )
    return _ending_in(last, rng, inputs, lines, seed)


def _ending_in(last, rng, inputs, lines, seed):
    """Every other one is differentiated twice."""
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
