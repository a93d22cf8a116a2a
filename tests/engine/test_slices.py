"""XLA hands a kernel a slice where it lies, if its size is a multiple of 256 bytes.

So an operand may start at any byte, may move in each turn of a loop, and may be part of the array
that the result is stored in.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests import hlo

SIZE = 2**16


def numbers(*shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(0).integers(-8, 8, shape), dtype)


def assert_agrees_with_jnp(program, *args):
    ours, theirs = (jax.jit(program, static_argnums=0)(library, *args) for library in (jaxops, jnp))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("start", [1, 2, 3])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_slice(dtype, start):
    x = numbers(SIZE + start, dtype=dtype)
    assert_agrees_with_jnp(lambda library, x: library.clip(x[start:], -2, 3), x)


@pytest.mark.gpu
def test_floats_that_start_at_an_odd_byte():
    def program(library, data):
        return library.clip(lax.bitcast_convert_type(data[1:].reshape(-1, 4), "float32"), -2, 3)

    assert_agrees_with_jnp(program, jnp.pad(numbers(SIZE).view("uint8"), (1, 0)))


@pytest.mark.gpu
def test_a_window_that_slides_with_a_loop_and_its_gradients():
    def program(library, x, low):
        def turn(i, totals):
            window = lax.dynamic_slice(x, [i], [SIZE]).reshape(-1, 64)
            result, pullback = jax.vjp(library.maximum, window, low)
            return jax.tree.map(jnp.add, totals, (result, pullback(window)[1]))

        return lax.fori_loop(0, 9, turn, (jnp.zeros((SIZE // 64, 64)), low))

    assert_agrees_with_jnp(program, numbers(SIZE + 8), numbers(64) + 0.5)


def stencil(library, x):
    return x.at[1:-1].set(library.maximum(x[2:], x[:-2]))


@pytest.mark.gpu
def test_a_result_that_is_stored_over_part_of_its_operands():
    assert_agrees_with_jnp(stencil, numbers(2**14 + 2, 1024))


def test_a_barrier_keeps_a_result_out_of_the_array_that_the_kernel_reads():
    lowered = hlo.lower(lambda x: stencil(jaxops, x), numbers(66, 64))
    names = [op.name for op in hlo.operations(lowered)]
    assert names[names.index("jaxops_maximum") + 1] == "stablehlo.optimization_barrier"
