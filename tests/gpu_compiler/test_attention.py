"""What XLA's GPU compiler leaves of the scores, and around the kernels."""

import re
from collections import Counter

import jax
import pytest
from jax.sharding import NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.workloads.attention import ATTENTIONS
from tests import hlo
from tests.attention import drawn
from tests.attention.libraries import HEADS, LAYERS
from tests.gpu_compiler import harm
from tests.gpu_compiler.compiler import (
    CARDS,
    array,
    compile_for_gpu,
    gpu_mesh,
    gpus,
    kernels,
    results_of,
)
from tests.gpu_compiler.subjects import step

pytestmark = pytest.mark.slow

PASSES = {"jaxops_attention", "jaxops_attention_queries", "jaxops_attention_keys"}
CAUSAL = jaxops.fuse(lambda *xs: jax.nn.dot_product_attention(*xs, is_causal=True))


def stored(compiled):
    """The arrays that the program's launches write, but for cuBLAS's workspace."""
    entry = compiled.as_text().partition("\nENTRY ")[2]
    launches = re.findall(r" = (.*?) (?:fusion|custom-call|copy)\(", entry)
    return [x for types in launches for x in hlo.parsed(types) if x.dtype != "s8"]


@pytest.mark.unsampled
@pytest.mark.parametrize("name", LAYERS)
def test_a_librarys_attention_stores_no_scores_but_a_dropout_mask(name):
    batch, length = 4, 1024
    function, args = LAYERS[name](batch, length, "bfloat16")
    compiled = harm.compiled(jaxops.fuse(function), args, gradient=True)
    assert set(kernels(compiled)) >= PASSES
    large = [x.dtype for x in stored(compiled) if x.size >= batch * HEADS * length**2]
    assert large in ([], ["pred"])


@pytest.mark.parametrize("workload", ATTENTIONS, ids=lambda x: f"{x.name}, {x.dtype}")
def test_nothing_is_transposed_beside_the_kernels(workload):
    compiled = harm.compiled(jaxops.fuse(workload.function), list(workload.operands), gradient=True)
    assert set(kernels(compiled)) >= PASSES
    smallest = min(x.size for x in workload.operands[:3])
    assert not [x for x in results_of(compiled, "transpose", "copy") if x.size >= smallest]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_attention_does_no_harm(seed):
    _, function, arguments = drawn.attention(seed, large=True)
    for gradient in False, True:
        ours, plain = harm.compared(function, arguments, gradient)
        assert not ours.exceed(plain), f"gradient={gradient}"


def test_layers_and_passes_share_one_table_of_masked_tiles():
    def layers(q, k, v):
        return CAUSAL(CAUSAL(q, k, v), k, v)

    compiled = compile_for_gpu(step(layers), *[array(8, 1024, 8, 64, dtype="bfloat16")] * 3)
    assert Counter(kernels(compiled)) == dict.fromkeys(PASSES, 2) | {"jaxops_attention_mask": 1}


def test_a_causal_step_of_131072_tokens_needs_under_4_gib():
    compiled = compile_for_gpu(step(CAUSAL), *[array(1, 2**17, 8, 128, dtype="bfloat16")] * 3)
    memory = compiled.memory_analysis()
    assert (
        memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        < 2**32
    )


@pytest.mark.unsampled
@pytest.mark.parametrize("card", CARDS)
def test_only_hopper_gets_its_own_instructions(card):
    x = array(8, 1024, 8, 128, dtype="bfloat16", on=SingleDeviceSharding(gpus(1, card)[0]))
    compiled = compile_for_gpu(step(CAUSAL), x, x, x)
    assert set(kernels(compiled)) >= PASSES
    assert ("kWarpgroups = 1" in compiled.as_text()) == (card == "H200")


def test_sharded_keys_are_not_gathered():
    mesh = gpu_mesh(keys=4)
    q = array(4, 256, 8, 64, dtype="bfloat16", on=NamedSharding(mesh, P()))
    k = array(4, 2**14, 8, 64, dtype="bfloat16", on=NamedSharding(mesh, P(None, "keys")))
    plain = jax.nn.dot_product_attention
    ours, theirs = (compile_for_gpu(f, q, k, k) for f in (jaxops.fuse(plain), plain))
    assert hlo.collectives(ours) == hlo.collectives(theirs)


def test_a_sharded_batch_and_heads_send_nothing():
    placed = NamedSharding(gpu_mesh(data=2, model=2), P("data", None, "model"))
    q, k = (array(8, 1024, heads, 64, dtype="bfloat16", on=placed) for heads in (16, 4))
    compiled = compile_for_gpu(step(CAUSAL), q, k, k)
    assert set(kernels(compiled)) >= PASSES
    assert not hlo.collectives(compiled)
