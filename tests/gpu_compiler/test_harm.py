"""With `fuse`, no program moves more bytes or needs more memory than it does without."""

import jax
import jax.numpy as jnp
import pytest

from tests.gpu_compiler import harm, public
from tests.gpu_compiler.mixtures import ENDINGS, FUSING, OTHERS, mixture

pytestmark = pytest.mark.slow

SEEDS = range(2, 62)  # In JAX 0.11.2, XLA fails on seed 1, with `fuse` or without.


def assert_no_harm(function, arguments, gradients=(False, True)):
    for gradient in gradients:
        ours, plain = harm.compared(function, arguments, gradient)
        assert not ours.exceed(plain), f"gradient={gradient}"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program(seed):
    assert_no_harm(*mixture(seed)[1:])


# Each is the program that first showed a kind of harm, and whether that takes its gradient.
KINDS = {
    "a product adds up what several stages read": (5004, False),
    "XLA moves on to the memory of a result": (5185, False),
    "XLA moves on to make room for an FFT": (5141, False),
    "XLA moves on after a reduction of columns": (5226, False),
    "XLA overwrites the other operand": (5121, False),
    "XLA reduces rows inside a softmax": (7207, False),
    "a result is returned twice": (633, True),
    "XLA writes both copies of such a result at once": (8098, False),
    "an argument is returned too": (9077, True),
    "XLA saves a narrower cast": (483, True),
    "XLA overwrites an array that a kernel sees in halves": (10061, True),
    "or transposed": (9163, True),
    "an argument that is returned lends its memory": (10054, False),
    "XLA goes on from an array that it stores": (10122, False),
    "a product that is returned cannot be written transposed": (10005, True),
    "XLA stores more once calls are written out": (11033, True),
    "the parts of sums outgrow the arrays": (5249, True),
    "a weight's gradient ties with its input's in XLA's order": (10099, True),
    "a table that is cast is returned too": (12278, True),
    "the terms of two scatters are a result too": (10081, True),
    "XLA puts off a large gradient": (12212, True),
    "or adds it to another on the way": (10496, True),
    "a row's first pass writes a result": (10196, False),
    "XLA does not overwrite a product's result": (11164, False),
    "a sort needs room for its places": (11147, False),
    "a kernel follows a scatter of ours": (13289, False),
}


@pytest.mark.unsampled
@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_harm(kind):
    seed, gradient = KINDS[kind]
    assert_no_harm(*mixture(seed)[1:], gradients=[gradient])


@pytest.mark.parametrize("name", public.CASES)
def test_a_public_function(name):
    function, arguments = public.CASES[name]
    try:
        jax.eval_shape(harm.stepped(function, arguments)[0], *harm.stepped(function, arguments)[1])
    except (ValueError, TypeError, NotImplementedError):  # JAX has no such gradient.
        assert_no_harm(function, arguments, gradients=[False])
    else:
        assert_no_harm(function, arguments)


def test_the_random_programs_use_every_operation():
    used = {step for seed in SEEDS for step in mixture(seed).steps}
    assert used == {*FUSING, *OTHERS, *ENDINGS}


def test_a_kernel_that_costs_more_would_be_noticed(every_region):
    def function(x, w, order):
        return (x[order] * w).cumsum(0)

    arguments = [public.X, public.ROW, public.integers(public.ROWS)]
    with pytest.raises(AssertionError):
        assert_no_harm(function, arguments)


def test_attention_in_bfloat16():
    assert_no_harm(
        jax.nn.dot_product_attention, [jax.ShapeDtypeStruct((8, 512, 8, 64), "bfloat16")] * 3
    )


def test_a_contrastive_loss():
    def loss(x, y):
        return sum(jnp.diag(jax.nn.log_softmax(x @ y.T, axis)).mean() for axis in (0, 1))

    assert_no_harm(loss, [public.floats(4096, 128)] * 2)
