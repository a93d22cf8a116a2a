"""Which regions of plain jax.numpy become kernels, and what `explain` says of the others."""

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests import hlo
from tests.fusion.checks import abstract, with_gradients

X, W = abstract(2048, 1024), abstract(1024)


def rms(x, w):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True)) * w


LEFT = {
    "XLA makes one pass": lambda x, w: jax.nn.silu(x) * x,
    "where XLA moves": lambda x, w: jax.nn.relu(x @ jnp.diag(w) + w),
    "the second product adds it": lambda x, w: x @ jnp.diag(w) + x @ jnp.diag(-w),
    "merges with the concatenate": lambda x, w: jnp.tanh(jnp.concatenate([x[1:], w[None]]) * w),
    "on the way to what follows": lambda x, w: jax.lax.rev(x, [0]),
    "fewer than 4 elements": lambda x, w: rms(x, w).T,
    "no kernel has cumsum": lambda x, w: jax.lax.cumsum(x),
    "no kernel has the type complex64": lambda x, w: x.astype(jnp.complex64),
}


@pytest.mark.parametrize("reason", LEFT)
def test_explain_says_why_xla_keeps_a_large_computation(reason):
    function = LEFT[reason]
    report = jaxops.explain(jaxops.fuse(function), X, W)
    assert report.forward == report.backward == ()
    (left,) = (each for each in report.left_to_xla if reason in each.reason)
    assert left.array.endswith(("[2048,1024]", "[1024,2048]"))
    assert left.source.startswith(f"{__file__}:")
    assert f"\n{left}" in str(report)


def test_small_arrays_stay_with_xla():
    assert hlo.kernels(jaxops.fuse(rms), X, W) == ["jaxops_fused"]
    assert hlo.kernels(jaxops.fuse(rms), abstract(2047, 1024), W) == []


def test_a_batch_of_small_arrays_is_a_large_one():
    def batched(count):
        mapped = jax.vmap(jaxops.fuse(rms), (0, None))
        return hlo.kernels(with_gradients(mapped), abstract(count, 1024), W)

    assert (batched(2047), batched(2048)) == ([], ["jaxops_fused", "jaxops_fused_backward"])


def test_a_lone_pick_stays_a_gather():
    fused = jaxops.fuse(lambda x, w, i: jnp.take_along_axis(x + w, i, -1))
    lowered = hlo.lower(fused, X, W, abstract(len(X), 1, dtype="int32"))
    assert "stablehlo.gather" in {op.name for op in hlo.operations(lowered)}


@pytest.mark.usefixtures("every_trial_won")
def test_an_unbatched_long_row_beside_a_batched_one():
    def entropy(x, teacher):
        return (jax.nn.softmax(teacher) * jax.nn.log_softmax(x)).sum(-1)

    mapped = jax.vmap(jaxops.fuse(entropy), (0, None))
    assert "jaxops_fused" in hlo.kernels(mapped, abstract(4, 256, 2**15), abstract(256, 2**15))


def test_elementwise_work_is_a_kernel_only_for_the_sum_in_a_parameters_gradient():
    fused = jaxops.fuse(lambda x, w: jax.nn.gelu(x + w))
    frozen = with_gradients(lambda x: fused(x, jnp.ones(W.shape)))
    assert hlo.kernels(fused, X, W) == hlo.kernels(frozen, X) == []
    assert hlo.kernels(with_gradients(fused), X, W) == ["jaxops_fused", "jaxops_fused_backward"]


def test_a_kernel_sums_columns_as_it_writes_however_little_it_computes():
    gated, biased = (with_gradients(jaxops.fuse(each)) for each in (jnp.multiply, jnp.add))
    assert hlo.kernels(gated, X, W) == ["jaxops_fused", "jaxops_fused_backward"]
    assert hlo.kernels(biased, X, W) == []  # The gradient of x is the cotangent itself.


def test_a_norm_saves_its_inputs_and_a_few_numbers_a_row():
    report = jaxops.explain(jaxops.fuse(rms), X, W)
    assert report.residual_bytes == 4 * (X.size + W.size + 2 * len(X))


def test_a_sum_that_is_a_result_is_saved_in_place_of_its_terms():
    report = jaxops.explain(jaxops.fuse(lambda x, y, w: (h := x + y, rms(h, w))), X, X, W)
    assert report.backward[0].reads.count("f32[2048,1024]") == 3  # With the two cotangents.
