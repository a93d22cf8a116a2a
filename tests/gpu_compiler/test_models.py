"""A whole model's training step, with `fuse` around its loss and without."""

import re
from collections import Counter

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.runner import training
from benchmarks.workloads import models
from tests import hlo
from tests.gpu_compiler.compiler import array, compile_for_gpu, gpu_mesh, kernels

pytestmark = pytest.mark.slow

GPT2, TOKENS = models.Gpt2(depth=1, width=512, words=8192), (16, 256)


def compiled_step(variant, mesh=None, spec_of=None, of_tokens=None):
    def placed(spec, x):
        return array(*x.shape, dtype=x.dtype, on=mesh and NamedSharding(mesh, spec))

    tokens = placed(of_tokens, jax.ShapeDtypeStruct(TOKENS, "int32"))
    state = jax.eval_shape(lambda: training.initial_state(GPT2, np.zeros(TOKENS, int)))
    state = jax.tree.map_with_path(
        lambda path, x: placed(mesh and spec_of(jax.tree_util.keystr(path), x.ndim), x), state
    )
    shardings = jax.tree.map(lambda x: x.sharding, state)
    step = training.step(GPT2, variant)
    return compile_for_gpu(step, *state, tokens, out_shardings=(*shardings, None))


def by_columns_then_rows(path, rank):
    """Each pair of products is split along the dimension between them, and the vocabulary too."""
    if re.search(r"Dense_[02]", path):
        return P(*[None] * (rank - 1), "model")
    return P("model") if re.search(r"Dense_[13].*kernel|Embed_0", path) else P()


PARALLEL = {
    "data": ({"data": 8, "model": 1}, lambda *_: P()),
    "tensor": ({"data": 1, "model": 8}, by_columns_then_rows),
    "both": ({"data": 2, "model": 4}, by_columns_then_rows),
}


@pytest.mark.unsampled
@pytest.mark.parametrize("name", PARALLEL)
def test_on_eight_gpus_a_step_keeps_its_kernels_and_sends_no_more(name):
    sizes, spec_of = PARALLEL[name]
    plain, fused = (
        compiled_step(variant, gpu_mesh(**sizes), spec_of, P("data"))
        for variant in ("xla", "fuse-jnp")
    )
    # A sharded row takes two stages, and the split of a sharded axis stays with XLA. So does a
    # sharded embedding, with the norm in its region.
    regions = {"jaxops_fused": 6, "jaxops_fused_backward": 7, "jaxops_scatter_ends": 1}
    if sizes["model"] > 1:
        regions = {"jaxops_fused": 5, "jaxops_fused_backward": 4}
    attention = (f"jaxops_attention{x}" for x in ("", "_mask", "_queries", "_keys"))
    assert Counter(kernels(fused)) == regions | dict.fromkeys(attention, 1)
    assert 0 < hlo.bytes_sent(fused) <= hlo.bytes_sent(plain)
