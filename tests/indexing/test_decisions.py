"""Which gathers and scatters become kernels, at real sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ops import segment_max, segment_sum

import jaxops
from tests import hlo
from tests.fusion.checks import abstract, assert_same, uniform, with_gradients
from tests.indexing.spellings import NEGATED

TOKENS = abstract(16, 1024, dtype="int32")


def left_to_xla(function, *args):
    """The types of the terms of XLA's scatters in a step."""
    operations = hlo.operations(hlo.lower(with_gradients(jaxops.fuse(function)), *args))
    return [x.operands[2].dtype for x in operations if x.name == "stablehlo.scatter"]


@pytest.mark.parametrize(
    ("dtype", "options", "left"),
    [
        ("bfloat16", {}, []),
        ("float16", {"mode": "fill"}, []),
        ("bfloat16", {"unique_indices": True}, ["bf16"]),
        ("float32", {}, ["f32"]),
    ],
)
def test_the_type_decides(dtype, options, left):
    def embedded(table, tokens):
        return table.astype(dtype).at[tokens].get(**options)

    assert left_to_xla(embedded, abstract(5000, 256), TOKENS) == left


def test_a_float32_sum_is_sorted_if_its_index_is_sorted_anyway():
    def pooled(x, u, i, j):
        return x.astype("bfloat16")[i], x.at[i].add(u), x.at[j].add(u)

    index = abstract(2**18, dtype="int32")
    assert left_to_xla(pooled, abstract(5000, 16), abstract(2**18, 16), index, index) == ["f32"]


@pytest.mark.parametrize(
    ("entries", "width", "left"), [(2**20, 128, []), (2**18, 128, ["f32"]), (2**24, 8, ["f32"])]
)
def test_a_float32_sum_is_sorted_if_it_has_many_wide_terms(entries, width, left):
    args = abstract(entries, width), abstract(entries, dtype="int32")
    assert left_to_xla(lambda x, i: segment_sum(x, i, 5000), *args) == left


@pytest.mark.emulated
@pytest.mark.usefixtures("every_region", "every_index")
def test_a_scatter_reads_terms_that_are_a_result_too():
    def function(x, y, index):
        terms = jnp.tanh(x) * y
        return terms, segment_sum(terms, index, 50)

    args = uniform(900, 24), uniform(900, 24, seed=1), jnp.arange(900) ** 2 % 50
    _, scatter, *_ = jaxops.explain(jaxops.fuse(function), *args).forward
    assert sum(each.startswith("f32") for each in scatter.reads) == 1
    assert_same(function, *args, tolerance=1e-4)


def test_xla_keeps_a_forward_pass_that_gathers_into_a_sum():
    embedded = jaxops.fuse(lambda table, tokens: table[tokens].mean(1))
    report = jaxops.explain(embedded, abstract(5000, 256, dtype="bfloat16"), TOKENS)
    (launch,) = report.backward
    assert not report.forward and "XLA moves" in launch.notes[-1]
    assert "bf16[16,1,1,256]" in launch.reads  # The cotangent of the mean itself.


def test_a_scatter_stays_a_kernel_beside_a_gradient_of_xlas():
    def pooled(x, index):
        return segment_sum(jnp.exp(x), index, 100), segment_max(x, index, 100)

    fused, args = (
        jaxops.fuse(pooled),
        (abstract(2**15, 128, dtype="bfloat16"), abstract(2**15, dtype="int32")),
    )
    report = jaxops.explain(fused, *args)
    assert {x.operations[-1] for x in report.forward} == {"scatter-add", "scatter-max"}
    assert not report.backward


@pytest.mark.parametrize(("depth", "left"), [(1, ["bf16"]), (64, [])])
def test_a_deep_model_can_afford_to_store_a_cotangent(depth, left):
    def model(table, w, tokens):
        x = jnp.roll(table[tokens], 1, axis=1)
        for _ in range(depth):
            x = x @ w
        return x

    table, w = (abstract(n, 256, dtype="bfloat16") for n in (5000, 256))
    assert left_to_xla(model, table, w, TOKENS) == left


def test_a_table_that_is_made_is_not_kept_for_a_few_rows():
    def model(x, w, tokens):
        return jax.nn.standardize((x @ w)[tokens])

    x, w = (abstract(n, 256, dtype="bfloat16") for n in (10**6, 256))
    report = jaxops.explain(jaxops.fuse(model), x, w, TOKENS)
    assert report.residual_bytes < 1.5 * x.size * 2


@pytest.mark.parametrize("name", NEGATED)
def test_negated_terms_keep_every_normal_number(name):
    """The GPU's atomic addition flushes subnormal ones."""
    values = jnp.float32([0.0, -0.0, 1e-40, -3.7, 0.1, jnp.inf, jnp.nan, 2e38])
    x, u = jnp.tile(values, (8, 1)), jnp.tile(values, (8, 1)).T
    ours, plain = (
        jax.jit(with_gradients(f))(x, u, jnp.arange(8))
        for f in (jaxops.fuse(NEGATED[name]), NEGATED[name])
    )
    for a, b in zip(*map(jax.tree.leaves, (ours, plain)), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=np.finfo("float32").tiny)
