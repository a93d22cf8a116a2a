"""Every operation that a region can hold, in a kernel, against JAX's own on the CPU."""

import functools
import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import jaxops
from jaxops.translate import limits, primitives
from tests import hlo
from tests.fusion.checks import cpu_jit, jit, uniform

pytestmark = pytest.mark.emulated

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
OF_NUMBERS = {
    **COMPARISONS,
    **{name: getattr(lax, name) for name in ("add", "sub", "mul", "max", "min")},
    "where": lambda x, y: jnp.where((x > 0) & ~(y > 0) | (x > y) ^ (y > 1), x, y),
    "select_n": lambda x, y: lax.select_n((x > 0).astype("int32") + (y > 1), x, y, -x),
    "clamp": lambda x, y: lax.clamp(x.dtype.type(1), x, y),
    "abs": lambda x, y: abs(x),
    "neg": lambda x, y: -x,
    "sign": lambda x, y: jnp.sign(x),
    "square": lambda x, y: jnp.square(x),
    "cube": lambda x, y: x**3,
    "zeroth power": lambda x, y: x**0,
    "to bool": lambda x, y: x.astype(bool),
}
UNARY = [
    *(jnp.floor, jnp.ceil, jnp.rint, lax.round, jnp.sqrt, lax.rsqrt, jnp.exp, jnp.expm1, jnp.log),
    *(jnp.log1p, jnp.tanh, jax.nn.sigmoid, lax.erf, jnp.sin, jnp.cos, lax.stop_gradient),
    *(jnp.isfinite, jnp.reciprocal, lax.tan, lax.asin, lax.acos, lax.atan, lax.cbrt),
]
OF_FLOATS = {
    **OF_NUMBERS,
    **{f.__name__: lambda x, y, f=f: f(x) for f in UNARY},
    **{name: getattr(lax, name) for name in ("div", "pow")},
    # JAX's formulas for these lose digits in proportion to the argument.
    "exp2": lambda x, y: jnp.exp2(jnp.clip(x, -2, 2)),
    "erfc": lambda x, y: lax.erfc(jnp.minimum(x, 1)),
    # Its derivative by y is a floor of x / y, which 16 bits round and float64 does not.
    "rem": lambda x, y: lax.rem(x, lax.stop_gradient(y)),
    "to int8": lambda x, y: x.astype("int8"),
    "to uint32": lambda x, y: x.astype("uint32"),
}
OF_INTEGERS = {
    **OF_NUMBERS,
    **{name: getattr(operator, name) for name in ("and_", "or_", "xor")},
    **{
        f.__name__: f for f in (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
    },
    "div": lax.div,
    "rem": lax.rem,
    "mulhi": lax.mulhi,
    "clz": lambda x, y: lax.clz(x),
    "population_count": lambda x, y: lax.population_count(x),
    "to signed bits": lambda x, y: x.view(f"i{x.itemsize}"),
    "not": lambda x, y: ~x,
    "to int16": lambda x, y: x.astype("int16"),
    "to float32": lambda x, y: x.astype("float32"),
    "to bfloat16": lambda x, y: x.astype("bfloat16"),
}
PLUMBING = {
    "func.return",
    "stablehlo.optimization_barrier",
    "stablehlo.constant",
    "stablehlo.broadcast_in_dim",
    "stablehlo.reshape",
}
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, -0.5, 2, 2.5, -1.5, 3, 0.01, -7.3, 200]


def each(table, operands):
    return {name: table[name](*pair) for name, pair in operands.items()}


def in_one_kernel(table, operands):
    """A condition that is always true joins the operations, and demands a kernel for them."""
    always = (
        jaxops.clip(jnp.ones(next(iter(operands.values()))[0].shape), implementation="cuda") > 0
    )
    return each(table, jax.tree.map(lambda x: jnp.where(always, x, x.dtype.type(0)), operands))


def values_and_gradients(function, operands):
    def floats(operands):
        values = function(operands)
        return [y for y in values.values() if jnp.issubdtype(y.dtype, jnp.floating)], values

    results, pullback, values = jax.vjp(floats, operands, has_aux=True)
    return values, pullback([np.full(y.shape, 0.75, y.dtype) for y in results])[0]


def on_the_cpu(function, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(cpu_jit(function)(*args))


@pytest.fixture
def unlimited(monkeypatch):
    for limit in "COST", "OPERATIONS", "LOADS":
        monkeypatch.setattr(limits, limit, 10_000)
    with jax.enable_x64(True):
        yield


def pairs(values, dtype):
    return tuple(np.array(list(itertools.product(values, values)), jnp.dtype(dtype)).T)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.slow
@pytest.mark.unsampled
def test_floats_have_jaxs_values_and_gradients(dtype, unlimited):
    operands = dict.fromkeys(OF_FLOATS, pairs(SPECIAL, dtype))
    fused = jaxops.fuse(functools.partial(in_one_kernel, OF_FLOATS))
    lowered = jit(functools.partial(values_and_gradients, fused)).lower(operands)
    work = [op.name for op in hlo.operations(lowered) if op.name not in PLUMBING]
    assert work == ["jaxops_fused", "jaxops_fused_backward"]
    values, gradients = jax.device_get(lowered.compile()(operands))

    exact = functools.partial(values_and_gradients, functools.partial(each, OF_FLOATS))
    exact_values, exact_gradients = on_the_cpu(exact, jax.tree.map(np.float64, operands))

    # One rounding of a 16-bit result, after the hardware's approximations. Wider ones have the few
    # ulp of the mathematical libraries, which in a derivative such as 1 - tanh**2 are absolute.
    info, register = jnp.finfo(dtype), jnp.finfo("float64" if dtype == "float64" else "float32")
    relative = max(0.6 * float(info.eps), 8 * float(register.eps))
    tiny = float(info.smallest_subnormal + register.tiny)
    for name in OF_FLOATS:
        comparisons = [(values[name], exact_values[name], tiny)]
        for pair in zip(gradients[name], exact_gradients[name], strict=True):
            comparisons.append((*pair, tiny + 4 * float(register.eps)))
        for ours, theirs, absolute in comparisons:
            if theirs.dtype != np.float64:
                np.testing.assert_array_equal(ours, theirs, name, strict=True)
                continue
            assert ours.dtype == dtype
            with np.errstate(over="ignore"):
                rounded = theirs.astype(ours.dtype).astype(np.float64)
            theirs = np.where(np.isinf(rounded), rounded, theirs)
            np.testing.assert_allclose(np.float64(ours), theirs, relative, absolute, err_msg=name)
        zero = exact_values[name] == 0
        signs = (np.signbit(np.float64(y[name][zero])) for y in (values, exact_values))
        np.testing.assert_array_equal(*signs, f"the zeros of {name}")


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
def test_integers_have_jaxs_values(dtype, unlimited):
    info = np.iinfo(dtype)
    values = [
        info.min,
        info.min + 1,
        info.min // 40,
        max(info.min, -1),
        0,
        1,
        2,
        100,
        info.max - 1,
        info.max,
    ]
    operands = dict.fromkeys(OF_INTEGERS, pairs(values, dtype))
    fused = jaxops.fuse(functools.partial(in_one_kernel, OF_INTEGERS))
    (launch,) = jaxops.explain(fused, operands).forward
    assert len(launch.writes) >= len(OF_INTEGERS) - 2  # `x**0`, and `abs` or the view, are no work.
    actual, expected = fused(operands), on_the_cpu(functools.partial(each, OF_INTEGERS), operands)
    for name in OF_INTEGERS:
        np.testing.assert_array_equal(actual[name], expected[name], name, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_values_stay_in_float32_until_a_cast(dtype):
    @jaxops.fuse
    def detours(x, wide):
        there = jaxops.add(x, 4096.0)
        cast = (there.astype("float32") + wide).astype(dtype)
        return there - 4096, cast - 4096

    x = uniform(8, high=1.9, dtype=dtype)
    kept, rounded = detours(x, jnp.zeros(8))
    np.testing.assert_array_equal(kept, x)
    np.testing.assert_array_equal(rounded, np.zeros(8, x.dtype))


def test_a_python_number_is_compared_as_a_16_bit_one():
    x = jnp.array([0.1, 0.2], "bfloat16")
    equal = jaxops.fuse(lambda x: jaxops.clip(x, 0.0, 1.0) == 0.1)(x)
    assert equal.tolist() == [True, False]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_base_that_only_looks_positive_keeps_its_zeros_and_signs(dtype):
    """Kernels expect a sum with a positive constant to be above 0, and must not rely on it."""

    def step(power):
        def gradients(x, y):
            value, pullback = jax.vjp(power, x, y)
            return value, *pullback(jnp.ones_like(value))

        return jit(gradients)

    def power(x, y):
        return jaxops.pow(x + 1, y)

    pairs = itertools.product([-3, -2, -1, 0, 1], [-1, 0, 0.5, 1, 2, 5])
    x, y = jnp.array(list(pairs), dtype).T
    for fused, plain in zip(step(jaxops.fuse(power))(x, y), step(power)(x, y), strict=True):
        np.testing.assert_array_equal(np.float32(fused), np.float32(plain))


def test_a_line_in_the_table_adds_a_primitive_to_regions_and_loops(every_region, monkeypatch):
    primitive = Primitive("tgamma")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(jax.scipy.special.gamma, False))
    ad.defjvp2(primitive, lambda t, y, x: t * y * lax.digamma(x))
    monkeypatch.setitem(primitives.RULES, "tgamma", primitives._math("tgamma", 60))
    monkeypatch.setattr(lax, "tgamma", primitive.bind, raising=False)
    f, x = primitive.bind, 2 + uniform(4, 64) / 4

    def loop(x):
        return lax.scan(lambda h, x: (f(h / 8 + x), h), x[0], x)[1]

    for function, kernel in (lambda x: f(x) * x, "jaxops_fused"), (loop, "jaxops_loop"):
        ours, theirs = (
            jax.value_and_grad(lambda x, g=g: g(x).sum()) for g in (jaxops.fuse(function), function)
        )
        launched = {op.name for op in hlo.operations(jit(ours).lower(x))}
        assert {kernel, f"{kernel}_backward"} <= launched
        assert not launched & {"chlo.lgamma", "chlo.digamma"}
        for a, b in zip(jit(ours)(x), on_the_cpu(theirs, x), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5)
