"""XLA hands a kernel a slice where it lies, if its size is a multiple of 256 bytes.

So an operand may start at any byte, may move in each turn of a loop, and may be part of the array
that the result is stored in.
"""

import functools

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


def reversed_rows(x, dtype):
    """No block of its kernel writes the rows that it reads."""
    x = x[::-1].astype("float32")
    return (x - x.max(-1, keepdims=True)).astype(dtype)


# Each stores the result of `f` over the operand, which has another type.
THROUGH_BITCASTS = {
    "the result": lambda f, x: x.at[1].set(f(x[1], "int32").view("float32")),
    "the operand": lambda f, x: x.at[1].set(f(x[1].view("int32"), "float32")),
    "another width": lambda f, x: x.at[1, : x.shape[1] // 2].set(
        lax.bitcast_convert_type(f(x[1], "bfloat16").reshape(-1, x.shape[2], 2), "float32")
    ),
}


def in_place(name):
    def fused(x, dtype):
        return jaxops.fuse(lambda x: reversed_rows(x, dtype))(x)

    return jax.jit(functools.partial(THROUGH_BITCASTS[name], fused), donate_argnums=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", THROUGH_BITCASTS)
def test_a_result_that_is_stored_over_its_operand_through_a_bitcast(name):
    x = abs(numbers(3, 2**14, 1024)) + 1
    assert hlo.kernels(in_place(name), x) == ["jaxops_fused"]
    expected = np.asarray(THROUGH_BITCASTS[name](reversed_rows, x))
    np.testing.assert_array_equal(np.asarray(in_place(name)(x)).view("i4"), expected.view("i4"))


def test_a_barrier_keeps_a_result_out_of_the_array_that_the_kernel_reads():
    lowered = hlo.lower(lambda x: stencil(jaxops, x), numbers(66, 64))
    names = [op.name for op in hlo.operations(lowered) if op.name != "func.return"]
    assert names[names.index("jaxops_maximum") + 1] == "stablehlo.optimization_barrier"


def test_a_mask_has_no_barrier_so_that_a_scan_can_write_it_into_its_stack():
    lowered = hlo.lower(lambda x: jax.vjp(lambda x: jaxops.clip(x, 0, 1), x), numbers(64, 64))
    (kernel,) = hlo.calls(lowered)
    barriers = [op for op in hlo.operations(lowered) if op.name.endswith("optimization_barrier")]
    assert [x.dtype for x in kernel.results] == ["f32", "ui8"]
    assert [x.dtype for op in barriers for x in op.operands] == ["f32"]
