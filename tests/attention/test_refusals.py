"""What looks like an attention and stays with XLA, and what `explain` says of both."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import dot_product_attention, softmax

import jaxops
from tests import hlo
from tests.attention.checks import cotangents_for, jit, kernels_of, qkv, step
from tests.attention.spellings import mixed, plain, scores
from tests.fusion.checks import abstract, assert_same


def arrays(batch=8, queries=1024, keys=1024, width=64, dtype="bfloat16"):
    return [abstract(batch, n, 8, width, dtype=dtype) for n in (queries, keys, keys)]


def precisely(q, k, v):
    with jax.default_matmul_precision("highest"):
        return plain(q, k, v)


def with_its_weights(q, k, v):
    weights = softmax(scores(q, k))
    return mixed(weights, v), weights


def with_an_epsilon(q, k, v):
    e = jnp.exp((s := scores(q, k)) - s.max(-1, keepdims=True))
    return mixed(e / (e.sum(-1, keepdims=True) + 1), v)


def sharpened_late(q, k, v):
    e = jnp.exp(2 * ((s := scores(q, k)) - lax.stop_gradient(s.max(-1, keepdims=True))))
    return mixed(e / e.sum(-1, keepdims=True), v)


def shifted_by_another_maximum(q, k, v):
    e = jnp.exp((s := scores(q, k)) - lax.stop_gradient((s / 2).max(-1, keepdims=True)))
    return mixed(e / e.sum(-1, keepdims=True), v)


def with_running_sums(q, k, v):
    weights = softmax(scores(q, k))
    return mixed(weights, v), weights.cumsum(3)[..., 5]


def talking_heads(q, k, v):
    weights = softmax(scores(q, k))
    return mixed(weights * weights.mean(1, keepdims=True), v)


def unnormalised(q, k, v):
    e = jnp.exp((s := scores(q, k)) - s.max(-1, keepdims=True))
    return mixed(e, v), e.sum(-1).mT[..., None]


def pooled(*args):
    result, total = unnormalised(*args)
    return result.sum(1) / total.sum(1)


def over_another_rows_sum(*args):
    result, total = unnormalised(*args)
    return result[:, 1:] / total[:, :-1]


def over_a_transposed_sum(*args):
    result, total = unnormalised(*args)
    return result / total.swapaxes(1, 2).reshape(total.shape)


def with_factors(factor, shift):
    def attention(q, k, v):
        e = jnp.exp((s := scores(q, k)) - shift(s)) * factor(k.shape[1])
        return mixed(e / e.sum(-1, keepdims=True), v)

    return attention


REFUSED = {
    "a single query": (plain, arrays(batch=256, queries=1), "a single query"),
    "few queries": (plain, arrays(batch=64, queries=4), "times as long"),
    "few rows": (plain, arrays(batch=1, queries=64, keys=2**16), "too few"),
    "wide heads": (plain, arrays(width=512), "wider than 256"),
    "wide heads in float32": (plain, arrays(width=256, dtype="float32"), "times as long"),
    "narrow heads in float32": (plain, arrays(width=3, dtype="float32"), "in full float32"),
    "few keys": (plain, arrays(queries=4096, keys=32, width=100), "less memory|times as long"),
    "a transposed cache": (
        lambda q, k, v: plain(q, *(x.transpose(0, 3, 1, 2) for x in (k, v))),
        [
            abstract(64, 48, 8, 64, dtype="bfloat16"),
            *[abstract(64, 8, 64, 4096, dtype="bfloat16")] * 2,
        ],
        "less memory",
    ),
    "large weights": (
        lambda q, k, v: mixed(softmax(scores(q, k)) * 1e5, v),
        arrays(dtype="float16"),
        "overflow",
    ),
    "highest": (precisely, arrays(dtype="float32"), "HIGHEST"),
    "weights returned": (with_its_weights, arrays(), "a result of the function"),
    "over the queries": (
        lambda q, k, v: mixed(softmax(scores(q, k), 2), v),
        arrays(),
        "other axes",
    ),
    "squared": (lambda q, k, v: mixed(softmax(scores(q, k)) ** 2, v), arrays(), "not linear"),
    "running sums": (with_running_sums, arrays(), "cumsum reads"),
    "talking heads": (talking_heads, arrays(), "other axes"),
    "an epsilon": (with_an_epsilon, arrays(), "a gradient flows through its maximum"),
    "pooled": (pooled, arrays(), "a gradient flows"),
    "another row's sum": (over_another_rows_sum, arrays(), "a gradient flows"),
    "a transposed sum": (over_a_transposed_sum, arrays(), "a gradient flows"),
    "masked, and not shifted": (
        with_factors(lambda n: jnp.arange(n) > 0, lambda _: 0),
        arrays(),
        "its sum leaves out",
    ),
    "signed terms": (
        with_factors(lambda n: jnp.linspace(-3, 1, n), lambda s: s.max(-1, keepdims=True)),
        arrays(),
        "its sum leaves out",
    ),
    "sharpened late": (sharpened_late, arrays(), "between its shift and its exponential"),
    "another maximum": (shifted_by_another_maximum, arrays(), "its maximum is not that of"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_explain_says_why_an_attention_stays_outside(name):
    fn, args, reason = REFUSED[name]
    report = jaxops.explain(jaxops.fuse(fn), *args)
    assert not any("attention" in each.name for each in report.forward)
    assert any(re.search(reason, each.reason) for each in report.left_to_xla), report


@pytest.mark.slow
@pytest.mark.parametrize("name", list(REFUSED)[list(REFUSED).index("highest") :])
def test_what_stays_outside_is_right(name, at_any_size, every_region):
    assert_same(REFUSED[name][0], *qkv(dtype="float32"), tolerance=2e-4)


def test_weak_types_stay_weak(at_any_size):
    def attention(x):
        return lax.dot(jnp.tanh(lax.dot(x, x)), x)

    weak = jnp.broadcast_to(0.1, (64, 64))
    assert jax.typeof(jaxops.fuse(attention)(weak)) == jax.typeof(attention(weak))


def test_projections_do_not_take_an_attentions_products():
    def layer(x, *weights):
        q, k, v = (jnp.einsum("btc,chd->bthd", x, w) for w in weights[:3])
        return jnp.einsum("bthd,chd->btc", plain(q, k, v), weights[3])

    x, w = abstract(512, 128, 128, dtype="bfloat16"), abstract(128, 2, 64, dtype="bfloat16")
    (launch,) = jaxops.explain(jaxops.fuse(layer), x, *[w] * 4).forward
    assert "softmax" in launch.operations


def test_a_wide_mlp_is_no_attention():
    def mlp(x, up, down):
        return jax.nn.gelu(x @ up) @ down

    shapes = (2**15, 256), (256, 1024), (1024, 256)
    assert not kernels_of(jaxops.fuse(mlp), *(abstract(*x, dtype="bfloat16") for x in shapes))


def test_a_batch_that_vmap_adds_later_counts():
    one = [abstract(1, 256, 2, 64, dtype="bfloat16")] * 3
    many = [abstract(64, 1, 256, 2, 64, dtype="bfloat16")] * 3
    assert not hlo.kernels(jaxops.fuse(plain), *one)
    assert hlo.kernels(jax.vmap(jaxops.fuse(plain)), *many) == ["jaxops_attention"]


def test_explain_lists_the_kernels_and_no_residual_of_the_scores_size():
    q, k, v = arrays()
    report = jaxops.explain(
        jaxops.fuse(lambda *xs: dot_product_attention(*xs, is_causal=True)), q, k, v
    )
    names = [
        each.name.removeprefix("jaxops_attention") for each in report.forward + report.backward
    ]
    assert names == ["_mask", "", "_mask", "_queries", "_keys"]
    assert report.forward[1].operations[-2:] == ("softmax", "dot_general")
    assert report.residual_bytes == 5 * 2 * q.size + 2 * 4 * q.size // 64
    assert not report.left_to_xla
    assert all(__file__ in each.source for each in report.forward + report.backward)


def test_equal_layers_share_their_kernels():
    def layers(q, k, v):
        for _ in range(3):
            q = plain(q, k, v)
        return q

    assert hlo.lower(jaxops.fuse(layers), *arrays()).as_text().count("stablehlo.custom_call") == 1


def test_effects_keep_their_order(at_any_size):
    seen = []

    def attention(q, k, v):
        s = scores(q, k)
        total = jax.nn.logsumexp(s, -1, keepdims=True)
        jax.debug.callback(lambda _: seen.append("total"), total, ordered=True)
        weights = jnp.exp(s - total)
        jax.debug.callback(lambda: seen.append("values"), ordered=True)
        return mixed(weights, jnp.sort(v, 1))

    jax.block_until_ready(jax.jit(jaxops.fuse(attention))(*qkv(dtype="float32")))
    jax.effects_barrier()
    assert seen == ["total", "values"]


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.vmap, jax.checkpoint], ids=["alone", "vmap", "checkpoint"]
)
def test_a_small_attention_runs_as_it_was_written(transform):
    fn, args = transform(plain), qkv(queries=64, dtype="float32")
    args = [jnp.stack([x, -x]) for x in args] if transform is jax.vmap else args
    fused = transform(jaxops.fuse(plain))
    assert "on_trial" in str(jax.make_jaxpr(fused)(*args))
    given = cotangents_for(fn, args)
    for ours, theirs in zip(*(jit(step(f))(args, given) for f in (fused, fn)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_the_gradient_of_a_bias_that_heads_share_is_no_larger_than_the_bias():
    def attention(q, k, v, bias):
        weights = softmax(jnp.einsum("bqhd,bkd->bhqk", q, k) + bias[:, None])
        return jnp.einsum("bhqk,bkd->bqhd", weights, v)

    shapes = (32, 384, 16, 64), (32, 384, 64), (32, 384, 64), (32, 384, 384)
    report = jaxops.explain(
        jaxops.fuse(attention), *(abstract(*x, dtype="bfloat16") for x in shapes)
    )
    assert report.backward[-1].writes == ("bf16[1,32,384,384]",)
