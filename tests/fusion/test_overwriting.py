"""Which operands a kernel overwrites, and which it spares or leaves uncopied."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests import hlo
from tests.fusion.checks import assert_same, uniform, with_gradients
from tests.fusion.neighbours import BOTH, MATRIX, ORDER, W, X, in_place, overwritten, rms


def test_a_kernel_spares_its_operand_if_all_arrays_can_then_borrow_the_results_memory():
    def model(x, w, matrix, depth):
        h = rms(x @ matrix, w)
        for _ in range(depth):
            h = h @ matrix
        return h, x

    models = (jaxops.fuse(functools.partial(model, depth=depth)) for depth in (1, 2, 3))
    assert [overwritten(each, X, W, MATRIX) for each in models] == [1, 0, 1]


def test_a_gather_cannot_overwrite_its_table_so_the_result_is_free_for_a_later_array():
    fused = jaxops.fuse(lambda x, w, matrix, order: rms((x @ matrix)[order] @ matrix, w))
    assert overwritten(fused, X, W, MATRIX, ORDER) == 1


def test_a_kernel_overwrites_what_only_it_needs():
    assert overwritten(jaxops.fuse(in_place), X, W, MATRIX) == 1
    assert overwritten(with_gradients(jaxops.fuse(in_place)), X, W, MATRIX) == 1
    assert not overwritten(jaxops.fuse(lambda x, w, m: (h := x @ m, rms(h, w))), X, W, MATRIX)
    assert not overwritten(jaxops.fuse(rms), X, W)


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
def test_a_row_that_is_read_at_each_pass_may_be_overwritten_at_the_last():
    def function(x, matrix):
        h = x @ matrix
        return jnp.sin(h), jax.nn.standardize(h)

    args = uniform(140, 2), uniform(2, 70_001)
    assert overwritten(jaxops.fuse(function), *args) == 1
    assert_same(function, *args, under=lambda f: f, tolerance=1e-4)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize(
    "shape",
    [(300, 64), *(pytest.param(x, marks=pytest.mark.slow) for x in [(5000, 7), (70, 4099)])],
)
def test_a_row_that_is_read_once_may_be_overwritten_at_any_pass(shape):
    def function(x, w, matrix):
        h = x @ matrix
        return jnp.sin(h), (jax.nn.standardize(h) * w).max(1)

    args = uniform(shape[0], 2), uniform(shape[1]), uniform(2, shape[1])
    assert overwritten(jaxops.fuse(function), *args) == 1
    assert_same(function, *args, under=lambda f: f, tolerance=1e-4)


def beside_its_flip(x, matrix):
    return x @ matrix + jnp.flip(jnp.sin(x @ matrix), 0)


def in_pairs_and_in_halves(x, matrix):
    a, b = jnp.unstack((x @ matrix).reshape(len(x), -1, 2), axis=-1)
    c, d = jnp.split(x @ matrix, 2, -1)
    return jnp.stack([jax.nn.softmax(a + c), b * d], -1).reshape(len(x), -1)


def beside_a_gather(x, matrix):
    h = x @ matrix
    return jax.nn.softmax(h + h[jnp.arange(len(h)) * 7 % len(h)])


@pytest.mark.emulated
@pytest.mark.usefixtures("every_region", "every_index")
@pytest.mark.parametrize(
    "function",
    [
        beside_its_flip,
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in (in_pairs_and_in_halves, beside_a_gather)
        ),
    ],
)
def test_an_array_that_xla_finds_twice_is_not_overwritten_under_its_view(function):
    args = uniform(2048, 2), uniform(2, 64)
    assert not overwritten(jaxops.fuse(function), *args)
    assert_same(function, *args)


def rotated(h, w):
    (a, b), (cos, sin) = jnp.split(h, 2, -1), jnp.split(w, 2)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def swapped(h, w):
    """Neither half of the result depends on the elements that it overwrites."""
    a, b = jnp.split(h, 2, -1)
    return jnp.concatenate([jax.nn.softmax(b), jax.nn.softmax(a)], -1) * w


def interleaved(h, w):
    a, b = jnp.unstack(h.reshape(len(h), -1, 2), axis=-1)
    return rms(jnp.stack([a - b, a + b], -1).reshape(h.shape), w)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("width", [24, pytest.param(2008, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "layer", [swapped, *(pytest.param(x, marks=pytest.mark.slow) for x in (rotated, interleaved))]
)
def test_an_array_is_overwritten_through_the_views_that_it_is_read_through(layer, width):
    def function(x, w, matrix):
        return layer(x @ matrix, w)

    args = uniform(1200, 4), uniform(width) / width**0.5, uniform(4, width) / 32
    assert overwritten(with_gradients(jaxops.fuse(function)), *args) == 1
    assert overwritten(jaxops.fuse(function), *args) == 1
    assert_same(function, *args, tolerance=1e-4)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
def test_an_operand_that_is_passed_on_through_views_is_not_copied():
    def function(x, w):
        return rotated(x, w), x.cumsum(0)

    args = uniform(12, 24), uniform(24)
    (forward,) = jaxops.explain(jaxops.fuse(function), *args).forward
    assert len(forward.writes) == 2  # The halves of one result.
    assert_same(function, *args, tolerance=1e-4)


@pytest.mark.usefixtures("every_region")
def test_a_loss_does_not_overwrite_what_something_else_reads():
    def loss(x, matrix, is_read_again):
        logits = x @ matrix
        return jax.nn.logsumexp(logits, 1).sum(), [jnp.sort(logits)] * is_read_again

    for is_read_again in False, True:
        step = jax.grad(jaxops.fuse(functools.partial(loss, is_read_again=is_read_again)), 1, True)
        assert set(hlo.kernels(step, X, MATRIX)) == set(BOTH)
        assert overwritten(step, X, MATRIX) == (not is_read_again)
