"""Rows that hand-written kernels get wrong, against unfused JAX in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests import hlo
from tests.fusion.checks import cpu_jit, jit

pytestmark = [pytest.mark.slow, pytest.mark.emulated, pytest.mark.usefixtures("every_region")]

SHORT, ODD, VOCABULARY = 8, 1001, 50257
SIZES = [(SHORT, "float32"), (ODD, "bfloat16"), (VOCABULARY, "bfloat16")]
each_size = pytest.mark.parametrize(("width", "dtype"), SIZES)


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(jnp.dtype(dtype))


def weights(width):
    """Some are 0, so that the normalised row cannot be had back from the result."""
    return normal(width) * (np.arange(width) % 3 != 1)


def widen(x):
    return x.astype(jnp.promote_types(x.dtype, "float32"))


def softmax(x):
    return jax.nn.softmax(widen(x)).astype(x.dtype)


def log_softmax(x):
    return jax.nn.log_softmax(widen(x)).astype(x.dtype)


def logsumexp(x):
    return jax.nn.logsumexp(widen(x), -1, keepdims=True)


def rms_norm(x, w):
    wide = widen(x)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6) * w).astype(x.dtype)


def layer_norm(x, w):
    centred = widen(x) - widen(x).mean(-1, keepdims=True)
    return (rms_norm(centred, w) + 1).astype(x.dtype)


def cross_entropy(x, labels):
    return logsumexp(x) - jnp.take_along_axis(widen(x), labels, -1)


def cross_entropy_by_one_hot(x, labels):
    chosen = jax.nn.one_hot(labels[:, 0], x.shape[-1])
    return -(chosen * jax.nn.log_softmax(widen(x))).sum(-1, keepdims=True)


def padded_cross_entropy(x, labels):
    return jnp.where((labels >= 0) & (labels < x.shape[-1]), cross_entropy(x, labels), 0)


def direction(x):
    """A cotangent or a tangent, which is the same in every type."""
    return normal(*x.shape, dtype="bfloat16", seed=1).astype(x.dtype)


def value_and_gradients(f):
    def program(*args):
        value, pullback = jax.vjp(f, *args)
        return value, [g for g in pullback(direction(value)) if g.dtype != jax.float0]

    return program


def both_modes(f):
    def program(x, *others):
        tangent = jax.jvp(lambda x: f(x, *others), (x,), (direction(x),))[1]
        return value_and_gradients(f)(x, *others), tangent

    return program


def assert_kernels_reduce(program, *args):
    """Whatever reduces, gathers or scatters an array of the rows' size is a kernel."""
    operations = hlo.operations(hlo.lower(program, *args))
    assert any(op.name.startswith("jaxops_fused") for op in operations)
    for op in operations:
        if op.name in ("stablehlo.reduce", "stablehlo.gather", "stablehlo.scatter"):
            assert op.operands[0].size < args[0].size, op


def assert_as_near(ours, unfused, truth, tolerance, label):
    """In each row: at most twice as far from the truth as unfused JAX is, plus a rounding."""
    assert (ours.shape, ours.dtype) == (unfused.shape, unfused.dtype), label
    rounding = max(float(jnp.finfo(ours.dtype).eps), tolerance)
    least = float(jnp.finfo(ours.dtype).smallest_subnormal)
    ours, unfused, truth = (np.atleast_2d(np.float64(y)) for y in (ours, unfused, truth))
    finite = np.isfinite(truth)
    np.testing.assert_array_equal(ours[~finite], truth[~finite], label)
    ours, unfused, truth = (np.where(finite, y, 0) for y in (ours, unfused, truth))
    error, theirs, size = (
        abs(y).max(-1, initial=0)
        for y in (ours - truth, np.nan_to_num(unfused - truth, posinf=0, neginf=0), truth)
    )
    assert (error <= 2 * theirs + rounding * size + least).all(), f"{label}: {error} of {size}"


def check(function, cases, under=value_and_gradients, tolerance=1e-5, kernels=True):
    """`cases` has lists of arguments by name, all of the same shapes and types."""
    ours, plain = jit(under(jaxops.fuse(function))), cpu_jit(under(function))
    if kernels:
        assert_kernels_reduce(ours, *next(iter(cases.values())))
    for name, args in cases.items():
        actual = ours(*args)
        with jax.default_device(jax.devices("cpu")[0]):
            unfused = plain(*args)
            with jax.enable_x64(True):
                truth = plain(*(np.float64(x) if x.dtype.kind in "fV" else x for x in args))
        for arrays in zip(
            *map(jax.tree.leaves, jax.device_get((actual, unfused, truth))), strict=True
        ):
            assert_as_near(*arrays, tolerance, name)


def hard_rows(width, dtype):
    """Each between two ordinary rows, which it must not spoil."""
    first, row, last = normal(3, width)
    column = np.arange(width)
    rows = {
        "ordinary": row,
        "all -inf": np.full(width, -np.inf),
        "-inf and then finite": np.where(column < 0.75 * width, -np.inf, row),
        "finite and then -inf": np.where(column > 0, -np.inf, row),
        "one +inf": np.where(column == width // 2, np.inf, row),
        "one NaN, first": np.where(column == 0, np.nan, row),
        "one NaN, last": np.where(column == width - 1, np.nan, row),
        "all -1e9": np.full(width, -1e9),
        "rising": np.linspace(-200, 200, width),
        "mean 1000": 1000 + row,
        "constant": np.full(width, 3.0),
        "zeros": np.zeros(width),
        "equal maxima": np.where(np.isin(column, [0, 2, width // 2, width - 1]), 9, row),
    }
    return {
        name: np.stack([first, each, last]).astype(jnp.dtype(dtype)) for name, each in rows.items()
    }


@pytest.mark.parametrize(("width", "dtype"), [*SIZES, (2**17, "float32")])
@pytest.mark.parametrize("function", [softmax, log_softmax, logsumexp])
def test_hard_rows_of_logits(function, width, dtype):
    cases = {name: [x] for name, x in hard_rows(width, dtype).items()}
    check(function, cases, both_modes if width <= ODD else value_and_gradients)


@pytest.mark.parametrize(("width", "dtype"), [*SIZES, (VOCABULARY, "float32")])
@pytest.mark.parametrize("function", [rms_norm, layer_norm])
def test_hard_rows_of_activations_with_weights_of_zero(function, width, dtype):
    cases = {name: [x, weights(width)] for name, x in hard_rows(width, dtype).items()}
    del cases["all -1e9"]  # Its mean's rounding error is all that is left to normalise.
    # A mean of 1000 is rounded by 3e-5 of the deviation, and its sum by more.
    check(function, cases, both_modes if width <= ODD else value_and_gradients, tolerance=5e-4)


@each_size
def test_max_keeps_nan_and_splits_its_gradient_between_equals(width, dtype):
    """NumPy is the oracle, since XLA's CPU backend drops NaN from the maximum of a long row."""
    program = jit(value_and_gradients(jaxops.fuse(lambda x: (2 * widen(x)).max(-1, keepdims=True))))
    rows = hard_rows(width, dtype)
    assert_kernels_reduce(program, rows["ordinary"])
    for name, x in rows.items():
        value, (gradient,) = program(x)
        largest = np.float64(x).max(-1, keepdims=True)
        leads = np.float64(x) == largest
        np.testing.assert_array_equal(value, 2 * largest, name)
        # A row with NaN has no leader, and JAX gives it zeros under `jit` and NaN outside.
        led = leads.any(-1)
        expected = (2 * direction(largest) * leads)[led] / leads[led].sum(-1, keepdims=True)
        rounding = 2 * float(jnp.finfo(dtype).eps)
        np.testing.assert_allclose(np.float64(gradient)[led], expected, rounding, err_msg=name)


@each_size
def test_the_leader_of_a_scaled_row_differs_from_the_maximum_by_zero(width, dtype):
    program = jit(value_and_gradients(jaxops.fuse(lambda x: softmax(widen(x) * 3e10))))
    x = normal(3, width, dtype=dtype)
    leads = np.arange(width) == np.array([[0], [width // 2], [width - 1]])
    x[leads] = [5.3, 6.7, 7.1]
    assert_kernels_reduce(program, x)
    value, (gradient,) = program(x)
    np.testing.assert_array_equal(value, leads)
    np.testing.assert_array_equal(np.float32(gradient), 0)


@pytest.mark.parametrize("width", [SHORT, ODD, VOCABULARY])
def test_float16_that_the_user_widens_does_not_overflow(width):
    x = 60000 + 1000 * normal(3, width).clip(-4, 4)
    check(rms_norm, {"near 60000": [np.float16(x), weights(width)]})


@each_size
@pytest.mark.parametrize("loss", [cross_entropy, cross_entropy_by_one_hot, padded_cross_entropy])
def test_labels_beyond_the_row_and_hard_rows_of_a_loss(loss, width, dtype):
    rows = hard_rows(width, dtype)
    within = np.int32([[0], [width - 1], [width // 2]])
    cases = {name: [x, within] for name, x in rows.items()}
    for label in -1, -100, -width, -width - 1, width, 2**31 - 1, -(2**31):
        cases[f"label {label}"] = [rows["ordinary"], np.int32([[label], [1], [label]])]
    check(loss, cases)


@each_size
def test_a_softmax_with_columns_and_a_whole_row_masked_out(width, dtype):
    visible = normal(3, width, seed=2) > 0
    visible[:, 0], visible[2] = True, False
    rows = hard_rows(width, dtype)
    cases = {name: [rows[name], visible] for name in ("ordinary", "all -1e9", "one NaN, last")}
    check(lambda x, visible: jax.nn.softmax(widen(x), where=visible).astype(x.dtype), cases)


@each_size
def test_a_gradient_overwrites_no_logits_that_are_needed_again(width, dtype):
    def twice(loss):
        def program(x, labels):
            logits = lax.optimization_barrier(-x)  # A temporary, which XLA is free to reuse.
            value, pullback = jax.vjp(lambda z: loss(z, labels), logits)
            (first,) = pullback(direction(value))
            first, logits, value = lax.optimization_barrier((first, logits, value))
            return first, pullback(value), jnp.flip(logits)

        return program

    x, labels = normal(3, width, dtype=dtype), np.int32([[0], [width - 1], [3]])
    check(cross_entropy, {"in one program": [x, labels]}, twice)

    logits = jnp.array(x)
    value, pullback = jax.vjp(lambda z: jaxops.fuse(cross_entropy)(z, labels), logits)
    first, second = (np.float32(pullback(direction(value))[0]) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(np.float32(logits), np.float32(x))


def add_and_norm(x, residual, w):
    total = widen(x) + residual
    return total, rms_norm(total, w)


def _weighted(y):
    return (y * direction(y)).sum()


PARTIAL_USES = {
    "a frozen weight": lambda f: jax.grad(lambda *xs: _weighted(f(*xs)[1]), 0),
    "only the weight": lambda f: jax.grad(lambda *xs: _weighted(f(*xs)[1]), 2),
    "an unused norm": lambda f: jax.grad(lambda *xs: _weighted(f(*xs)[0]), (0, 1, 2)),
    "a broadcast cotangent": lambda f: jax.grad(lambda *xs: sum(f(*xs)).sum(), (0, 1, 2)),
}


@each_size
@pytest.mark.parametrize("use", PARTIAL_USES)
def test_each_gradient_that_is_wanted_is_summed_afresh(use, width, dtype):
    def arguments(seed):
        return [normal(3, width, dtype=dtype, seed=seed), normal(3, width, seed=9), weights(width)]

    cases = {"first call": arguments(2), "second call": arguments(3)}
    # With the norm unused, nothing is left for a kernel to do.
    check(add_and_norm, cases, PARTIAL_USES[use], kernels=use != "an unused norm")


@pytest.mark.parametrize(
    "shape", [(0, ODD), (1, SHORT), (1, ODD), (1, VOCABULARY), (5, 1)], ids=str
)
def test_no_rows_one_row_and_one_column(shape):
    def layer(x, w):
        return log_softmax(rms_norm(x, w))

    check(layer, {str(shape): [normal(*shape), normal(shape[1])]}, kernels=shape[0] == 1)
