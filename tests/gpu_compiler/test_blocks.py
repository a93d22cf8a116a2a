"""Libraries' own norms and losses, unchanged: what the compiled step moves through memory."""

import re
from math import prod

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.runner import jax_runner
from benchmarks.workloads import blocks
from tests import hlo
from tests.gpu_compiler.compiler import array, compile_for_gpu, gpu_mesh, results_of

pytestmark = pytest.mark.slow

ROWS, WIDTH = 16384, 768
FREE = "parameter", "bitcast", "tuple", "get-tuple-element", "opt-barrier"


def passes(compiled, size, itemsize):
    """The bytes of the large arrays that the module's kernels read and write, in such arrays."""
    entry = compiled.as_text().partition("\nENTRY ")[2]
    moved, sizes = 0, {}
    for name, types, opcode, operands in re.findall(r"(%\S+) = (.*?) ([\w-]+)\((.*?)\)", entry):
        arrays = [
            (prod(x.shape), int([*re.findall(r"\d+", x.dtype), 8][0])) for x in hlo.parsed(types)
        ]
        sizes[name] = sum(count * bits for count, bits in arrays if count >= size // 2)
        if opcode not in FREE:
            moved += sizes[name] + sum(sizes[each] for each in {*re.findall(r"%[\w.-]+", operands)})
    return moved / (8 * size * itemsize)


def step(function):
    def both(parameters, x, cotangent):
        result, pullback, state = jax.vjp(jaxops.fuse(function), parameters, x, has_aux=True)
        result, cotangent = jax.lax.optimization_barrier((result, cotangent))
        return result, state, pullback(cotangent)

    return both


def linen(layer):
    variables = layer.init(jax.random.key(0), jnp.ones((2, WIDTH)))
    return variables["params"], lambda p, x: layer.apply(
        variables | {"params": p}, x, mutable="batch_stats"
    )


def of_nnx(kind):
    definition, parameters, rest = nnx.split(
        kind(WIDTH, dtype="bfloat16", rngs=nnx.Rngs(0)), nnx.Param, ...
    )

    def apply(parameters, x):
        layer = nnx.merge(definition, parameters, rest, copy=True)
        return layer(x), nnx.state(layer, nnx.BatchStat)

    return parameters, apply


def stateless(function, *others):
    return list(others), lambda others, x: (function(x, *others), None)


def wide(x):
    return x.astype("float32")


# Each with its passes. A batch norm needs its statistics before it can write, each way.
LAYERS = {
    "Linen LayerNorm": (lambda: linen(nn.LayerNorm(dtype="bfloat16")), 5),
    "Linen RMSNorm": (lambda: linen(nn.RMSNorm(dtype="bfloat16")), 5),
    "Linen BatchNorm": (lambda: linen(nn.BatchNorm(False, dtype="bfloat16")), 8),
    "Linen GroupNorm": (lambda: linen(nn.GroupNorm(dtype="bfloat16")), 5),
    "NNX LayerNorm": (lambda: of_nnx(nnx.LayerNorm), 5),
    "NNX RMSNorm": (lambda: of_nnx(nnx.RMSNorm), 5),
    "NNX BatchNorm": (lambda: of_nnx(nnx.BatchNorm), 8),
    "softmax": (lambda: stateless(jax.nn.softmax), 5),
    "softmax where": (
        lambda: stateless(lambda x, mask: jax.nn.softmax(x, where=mask), jnp.ones(WIDTH, bool)),
        5,
    ),
    "cross-entropy with integer labels": (
        lambda: stateless(
            lambda x, labels: optax.softmax_cross_entropy_with_integer_labels(wide(x), labels),
            jnp.zeros(ROWS, int),
        ),
        3,
    ),
    "cross-entropy": (
        lambda: stateless(
            lambda x, labels: optax.softmax_cross_entropy(wide(x), jax.nn.one_hot(labels, WIDTH)),
            jnp.zeros(ROWS, int),
        ),
        3,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_librarys_layer_makes_the_fewest_passes(name):
    make, fewest = LAYERS[name]
    parameters, function = make()
    x = jax.ShapeDtypeStruct((ROWS, WIDTH), "bfloat16")
    arguments = parameters, x, jax.eval_shape(function, parameters, x)[0]
    placed = jax.tree.map(lambda each: array(*each.shape, dtype=each.dtype), arguments)
    assert passes(compile_for_gpu(step(function), *placed), x.size, 2) == fewest


# The passes beyond the floor. A variance about the mean needs the mean first, and a group that lies
# along a middle axis is read again for each round, as a batch is.
EXTRA = {"batch norm relu": 1, "group norm silu": 4}
BLOCKS = blocks.blocks("bfloat16")


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.name)
def test_a_benchmarks_block_makes_the_fewest_passes(block):
    x, arguments = (
        block.operands[0],
        [array(*a.shape, dtype=a.dtype) for a in block.arguments("step")],
    )
    compiled = compile_for_gpu(jax_runner.jitted(block, "fuse-jnp", "step"), *arguments)
    assert passes(compiled, x.size, 2) == block.passes + EXTRA.get(block.name, 0)


def loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(wide(logits), labels).mean()


LOSSES = {
    "the loss": lambda h, embedding, labels: jaxops.fuse(loss)(h @ embedding.T, labels),
    "the model": jaxops.fuse(lambda h, embedding, labels: loss(h @ embedding.T, labels)),
}


@pytest.mark.parametrize("fused", LOSSES)
def test_the_gradient_of_a_loss_takes_the_place_of_the_logits(fused):
    h, embedding = array(8, 512, 64, dtype="bfloat16"), array(50304, 64, dtype="bfloat16")
    gradient = jax.value_and_grad(LOSSES[fused], (0, 1))
    compiled = compile_for_gpu(gradient, h, embedding, array(8, 512, dtype="int32"))
    logits = 8 * 512 * 50304
    assert compiled.memory_analysis().temp_size_in_bytes < 1.1 * 2 * logits
    assert all(copy.size < logits for copy in results_of(compiled, "copy"))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_vocabulary_is_never_gathered(kind):
    def by_one_hot(logits, labels):
        chosen = jnp.arange(logits.shape[-1]) == labels[:, None]
        return -jnp.where(chosen, jax.nn.log_softmax(wide(logits)), 0).sum()

    mesh = gpu_mesh(kind, rows=2, words=2)
    logits = array(ROWS, 2048, dtype="bfloat16", on=NamedSharding(mesh, P("rows", "words")))
    labels = array(ROWS, dtype="int32", on=NamedSharding(mesh, P("rows")))
    function = jaxops.fuse(loss if kind is AxisType.Auto else by_one_hot)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = compile_for_gpu(jax.value_and_grad(function), logits, labels)
    calls = hlo.compiled_calls(compiled)
    assert max(x.size for call in calls for x in call.operands) == logits.size // 4
    assert set(hlo.collectives(compiled)) == {"all-reduce"}
    assert all(sent.size <= ROWS for sent in results_of(compiled, *hlo.COLLECTIVES))
