"""What the module lowered for CUDA holds, and what a gradient keeps alive."""

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests import hlo
from tests.hlo import Tensor
from tests.transformations.cases import CASES, OPERATORS, operands

SHAPE = (64, 32)
X = jax.ShapeDtypeStruct(SHAPE, jnp.float32)
ROW = jax.ShapeDtypeStruct(SHAPE[1:], jnp.float32)
FULL = Tensor("f32", SHAPE)


def lower_both_passes(f, *args, keep=lambda gradients: gradients):
    """The cotangent is an argument, so that the module holds nothing but the operator's work."""

    def both(g, *args):
        result, pullback = jax.vjp(f, *args)
        return result, keep(pullback(g))

    return hlo.lower(both, jax.eval_shape(f, *args), *args)


@pytest.mark.parametrize("implementation", [None, "cuda"])
@pytest.mark.parametrize("case", CASES)
def test_each_pass_is_one_custom_call(case, implementation):
    calls = hlo.calls(lower_both_passes(CASES[case].ours(implementation), X, ROW))
    assert [call.name for call in calls] == [CASES[case].kernel, f"{CASES[case].kernel}_backward"]


@pytest.mark.parametrize("case", OPERATORS)
def test_the_xla_implementation_has_no_custom_call(case):
    assert not hlo.calls(lower_both_passes(CASES[case].ours("xla"), X, ROW))


@pytest.mark.parametrize("types", [("bfloat16", "float32"), ("float32", "float16")], ids="-".join)
@pytest.mark.parametrize("case", OPERATORS)
def test_nothing_large_is_broadcast_converted_or_summed_beside_the_kernels(case, types):
    args = map(jax.ShapeDtypeStruct, [SHAPE, SHAPE[1:]], types)
    large = {
        op.name
        for op in hlo.operations(lower_both_passes(CASES[case].ours(), *args))
        if any(each.size >= X.size for each in op.operands + op.results)
    }
    name = CASES[case].kernel
    free = {"stablehlo.reshape", "stablehlo.optimization_barrier", "func.return"}
    assert large - free == {name, f"{name}_backward"}


def test_a_gradient_that_is_the_cotangent_needs_no_kernel():
    assert [call.name for call in hlo.calls(lower_both_passes(jaxops.add, X, X))] == ["jaxops_add"]
    _, backward = hlo.calls(lower_both_passes(jaxops.add, X, ROW))
    assert backward.operands == (FULL,)
    assert FULL not in backward.results


@pytest.mark.parametrize("case", ["clip", "maximum", "minimum"])
def test_no_mask_is_written_unless_a_gradient_reads_it(case):
    f = CASES[case].ours()
    for without_gradient in f, lambda *args: jax.vjp(f, *args)[0]:
        (call,) = hlo.calls(hlo.lower(without_gradient, X, ROW))
        assert call.results == (FULL,)


def test_a_forward_pass_whose_value_is_unused_writes_only_the_mask():
    forward, _ = hlo.calls(hlo.lower(jax.grad(lambda x: jaxops.clip(x, 0, 1).sum()), X))
    assert forward.results == (Tensor("ui8", (X.size // 4,)),)


@pytest.mark.parametrize("case", ["clip", "maximum", "pow"])
def test_an_unwanted_gradient_is_not_computed(case):
    f = CASES[case].ours()
    never_asked = lower_both_passes(lambda x, p: f(x, jax.lax.stop_gradient(p)), X, ROW)
    assert hlo.calls(never_asked)[-1].results == (FULL,)
    dropped = lower_both_passes(f, X, ROW, keep=lambda gradients: gradients[0])
    assert hlo.calls(dropped)[-1].results == (FULL,)
    only_summed = lower_both_passes(f, X, ROW, keep=lambda gradients: gradients[1])
    assert FULL not in hlo.calls(only_summed)[-1].results


@pytest.mark.parametrize(
    ("f", "args", "saved"),
    [
        (jaxops.add, [X, ROW], []),
        (jaxops.clip, [X, ROW, ROW], [("uint8", X.size // 4)]),
        (jaxops.clip, [X, ROW], [("uint8", X.size // 4)]),
        (CASES["clip-split"].ours(), [X, ROW], [("uint8", X.size // 2)]),
        (jaxops.maximum, [X] * 2, [("uint8", X.size // 4)]),
        (jaxops.minimum, [X] * 4, [("uint8", X.size // 2)]),
        (jaxops.maximum, [X] * 8, [("uint8", X.size)]),
        (jaxops.maximum, [X] * 9, [("float32", X.size)] * 9),
        (jaxops.pow, [X, ROW], [("float32", X.size), ("float32", ROW.size)]),
        (CASES["linspace"].ours(), [X, ROW], [("uint32", 1)]),
    ],
)
def test_residuals(f, args, saved):
    pullback = jax.eval_shape(lambda *args: jax.vjp(f, *args)[1], *args)
    found = [(each.dtype.name, each.size) for each in jax.tree.leaves(pullback)]
    assert sorted(found) == sorted(saved)


def test_pow_saves_its_inputs_and_not_its_result():
    lowered = hlo.lower(jax.grad(lambda x, y: jaxops.pow(x, y).sum(), (0, 1)), X, ROW)
    assert [call.name for call in hlo.calls(lowered)] == ["jaxops_pow_backward"]


@pytest.mark.parametrize("case", OPERATORS)
def test_cuda_on_the_cpu_is_an_error_that_says_what_to_pass(case):
    args = jax.device_put(operands(), jax.devices("cpu")[0])
    with pytest.raises(ValueError, match=rf"jaxops\.{case}\b.*platform cpu.*implementation=None"):
        CASES[case].ours("cuda")(*args)


def test_the_default_on_other_platforms_is_xla():
    for platform in "cpu", "tpu", "rocm":
        assert not hlo.calls(hlo.lower(jaxops.pow, X, ROW, platform=platform))
