"""Drawn shapes, axes, types, options and values, against the oracle in values and gradients."""

import hypothesis
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies

from tests import oracle
from tests.operators.samples import (
    FLOATS,
    INF,
    INTEGERS,
    NAN,
    array,
    special_values,
    uniform,
    whole_numbers,
)

# Each example is a compilation, which is why there are few, and why each fills whole arrays.
quick = hypothesis.settings(
    max_examples=15,
    derandomize=True,
    database=None,
    deadline=None,
    # `check` keeps no state between examples.
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.differing_executors,
        hypothesis.HealthCheck.too_slow,
    ],
)
# Floats have gradients, so they are drawn more often than their number would have it.
types = st.sampled_from(FLOATS * 4 + INTEGERS)
seeds = st.integers(0, 2**16)
extents = st.sampled_from([7, 8, 3, 17, 2, 4, 12] * 3 + [1, 0])


@st.composite
def arrays(draw, shape, dtype, specials=True):
    """Whole numbers that tie, mixed with fractions and a drawn share of special values."""
    seed = draw(seeds)
    rng, values = np.random.default_rng(seed), whole_numbers(shape, dtype, seed)
    if dtype in FLOATS:
        values = np.where(rng.random(shape) < 0.3, uniform(-4, 4, shape, dtype, seed), values)
    share = draw(st.sampled_from([0.1, 0, 0.5])) if specials else 0
    edges = special_values(dtype)
    if dtype in FLOATS:
        # Subnormals would leave most sums unspecified where they flush; the grids cover them.
        edges = edges[~oracle.is_subnormal(edges, edges.dtype)]
    return np.where(rng.random(shape) < share, array(rng.choice(edges, shape), dtype), values)


@st.composite
def operands(draw, shapes):
    """Arrays of these shapes: mostly of one type, sometimes of several."""
    common = st.just(draw(types))
    return [draw(arrays(shape, draw(st.one_of(common, common, types)))) for shape in shapes]


@st.composite
def shapes_that_broadcast(draw, count):
    full = tuple(draw(st.lists(extents, min_size=2, max_size=4)))
    masks = st.lists(st.sampled_from([False, False, True]), min_size=len(full), max_size=len(full))
    shapes = [np.where(draw(masks), 1, full).tolist() for _ in range(count)]
    return [tuple(shape[draw(st.integers(0, len(full))) // 2 :]) for shape in shapes]


@st.composite
def shapes_and_axis(draw):
    if draw(st.booleans()):
        return draw(shapes_that_broadcast(2)), draw(st.sampled_from([None, -1]))
    full = draw(array_strategies.array_shapes(min_dims=2, max_dims=4, min_side=3, max_side=9))
    axis = draw(st.integers(0, len(full) - 1))
    part = full[axis : axis + draw(st.integers(1, len(full) - 1))]
    part += (1,) * draw(st.integers(0, len(full) - 1 - len(part)))
    return draw(st.permutations([full, part])), axis


def draw_cotangent(data, shapes):
    """The harness's whole numbers, or the same with zeros and non-finite values among them."""
    if not data.draw(st.booleans()):
        return None
    rng = np.random.default_rng(data.draw(seeds))
    return rng.choice([1, -2, 3] * 5 + [0, INF, NAN], np.broadcast_shapes(*shapes))


@quick
@hypothesis.given(data=st.data(), at_bounds=st.sampled_from(["zero", "pass", "split"]))
def test_clip(check, data, at_bounds):
    x, *bounds = data.draw(shapes_that_broadcast(3).flatmap(operands))
    python_bounds = st.none() | st.integers(-300, 300) | st.sampled_from([-1.5, 2.0, INF])
    bounds = [data.draw(st.one_of(st.just(b), st.just(b), python_bounds)) for b in bounds]
    cotangent = draw_cotangent(data, [np.shape(operand) for operand in (x, *bounds)])
    check("clip", x, *bounds, cotangent=cotangent, at_bounds=at_bounds)


@quick
@hypothesis.given(
    data=st.data(),
    operator=st.sampled_from(["maximum", "minimum"]),
    count=st.sampled_from([2, 3, 1, 4, 5, 8, 9]),
    ties=st.sampled_from(["all", "split", "first"]),
)
def test_maximum_and_minimum(check, data, operator, count, ties):
    shapes = data.draw(shapes_that_broadcast(count))
    inputs = data.draw(operands(shapes))
    check(operator, *inputs, cotangent=draw_cotangent(data, shapes), ties=ties)


@quick
@hypothesis.given(data=st.data(), layout=shapes_and_axis())
def test_add(check, data, layout):
    shapes, axis = layout
    check("add", *data.draw(operands(shapes)), axis=axis)


@quick
@hypothesis.given(data=st.data(), layout=shapes_and_axis(), positive=st.booleans())
def test_pow(check, data, layout, positive):
    shapes, axis = layout
    x, y = data.draw(operands(shapes))
    # One negative base makes a whole sum NaN, which would hide the rest of its terms.
    check("pow", np.abs(x) if positive else x, y, axis=axis)


@quick
@hypothesis.given(
    data=st.data(),
    shapes=shapes_that_broadcast(2),
    dtype=types,
    num=st.sampled_from([17, 40, 5, 64, 2, 1]),
    endpoint=st.booleans(),
)
def test_linspace(check, data, shapes, dtype, num, endpoint):
    # Gradients are specified for finite ends only.
    specials = data.draw(st.booleans())
    ends = [data.draw(arrays(shape[-2:], dtype, specials)) for shape in shapes]
    check("linspace", *ends, num=num, endpoint=endpoint, dtype=dtype, wrt=() if specials else None)
