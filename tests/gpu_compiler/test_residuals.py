"""XLA may do to a mask whatever it does to any array, and the mask stays small."""

import jax
import jax.numpy as jnp
import pytest
from jax import ad_checkpoint, lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests import hlo
from tests.gpu_compiler.compiler import array, compile_for_gpu, gpu_mesh, kernels, results_of
from tests.gpu_compiler.subjects import SUBJECTS

pytestmark = pytest.mark.slow


def bounded(x, **how):
    """Three operators, each with a mask."""
    return jaxops.minimum(jaxops.maximum(jaxops.clip(x, 0.0, 1.0, **how), x / 2, **how), -x, **how)


def maxout(x):
    """A region that saves a mask. A scalar runs as XLA operations, and any other size as asked."""
    return jaxops.maximum(x + 1, -x, implementation="cuda" if x.ndim else None)


BOUNDED = {
    "kernels": bounded,
    "fused": jaxops.fuse(maxout),
    "xla": lambda x: bounded(x, implementation="xla"),
}
LOOPS = {
    "scan": lambda f, x: lax.scan(lambda c, row: (f(c + row), None), x[0], x)[0],
    "fori_loop": lambda f, x: lax.fori_loop(0, len(x), lambda k, c: f(c + x[k]), x[0]),
    "map": lax.map,
}


def test_the_gradient_of_a_clipped_recurrence_compiles():
    def loss(x):
        return lax.scan(lambda c, r: (jaxops.clip(c + r, 0.0, 1.0), None), x[0], x)[0].sum()

    compiled = compile_for_gpu(jax.grad(loss), array(7, 3))
    assert set(kernels(compiled)) == {"jaxops_clip", "jaxops_clip_backward"}


@pytest.mark.parametrize("carry", [(), (3,), (10,), (3, 5)], ids=str)
@pytest.mark.parametrize("how", BOUNDED)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_stacks_masks_that_are_not_whole_bytes(loop, how, carry):
    gradient = jax.grad(lambda x: LOOPS[loop](BOUNDED[how], x).sum())
    compiled = compile_for_gpu(gradient, array(7, *carry))
    assert bool(kernels(compiled)) == (how != "xla" and carry != ())


# By the subject's name, the bits that its mask takes for each element.
MASKS = {"clip": 2, "clip-split": 4, "minimum": 4, "fused-maxout": 2}
# Each takes a stack of five residuals, and gives a stack of five.
MOVES = {
    "slice and pad": lambda r: jnp.pad(r[1:4], [(1, 1)] + [(0, 0)] * (r.ndim - 1)),
    "stack": lambda r: jnp.stack([r[k] for k in (3, 1, 4, 1, 0)]),
    "reverse": lambda r: r[::-1],
    "transpose": lambda r: lax.optimization_barrier(r.T).T,
    "gather": lambda r: r[lax.optimization_barrier(jnp.array([3, 1, 4, 1, 0]))],
    "scatter": lambda r: r.at[lax.optimization_barrier(jnp.array([3, 1]))].set(r[:2]),
    "offload": lambda r: jax.device_put(
        lax.optimization_barrier(jax.device_put(r, jax.memory.Space.Host)), jax.memory.Space.Device
    ),
}


def moving_residuals(f, move):
    """The gradients of each `f(x[k], p)`, with `move` applied to what the passes share."""

    def gradients(x, p):
        y, pullbacks = jax.vmap(lambda x: jax.vjp(f, x, p))(x)
        return jax.vmap(lambda pullback, y: pullback(y))(jax.tree.map(move, pullbacks), y)

    return gradients


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("move", MOVES)
def test_a_residual_may_be_moved_like_any_array(move, name):
    program = moving_residuals(SUBJECTS[name].ours("cuda"), MOVES[move])
    compiled = compile_for_gpu(program, array(5, 3, 7), array(7))
    assert SUBJECTS[name].kernel + "_backward" in kernels(compiled)


@pytest.mark.parametrize("name", MASKS)
def test_a_checkpoint_may_offload_a_loops_masks(name):
    def offload_everything(*_, **__):
        return ad_checkpoint.Offloadable("device", "pinned_host")

    f = jax.checkpoint(SUBJECTS[name].ours("cuda"), policy=offload_everything, prevent_cse=False)
    gradient = jax.grad(lambda x, p: lax.map(lambda row: f(row, p), x).sum())
    compiled = compile_for_gpu(gradient, array(5, 3, 7), array(7))
    assert SUBJECTS[name].kernel + "_backward" in kernels(compiled)
    assert "S(5)" in compiled.as_text()  # The host's memory space.


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_stays_packed(name):
    x, f = array(1024, 1024), SUBJECTS[name].ours("cuda")
    compiled = compile_for_gpu(lambda x, p: jax.vjp(f, x, p)[1], x, array(1024))
    saved = compiled.memory_analysis().output_size_in_bytes
    assert saved == pytest.approx(x.size * MASKS[name] / 8, rel=0.02)


def test_a_gradient_may_be_sharded_unlike_its_argument():
    mesh = gpu_mesh(x=4)
    compiled = compile_for_gpu(
        jax.grad(lambda x: (jaxops.clip(x, 0, 1) ** 2).sum()),
        jax.ShapeDtypeStruct((64, 64), "float32"),
        in_shardings=NamedSharding(mesh, P("x")),
        out_shardings=NamedSharding(mesh, P(None, "x")),
    )
    assert kernels(compiled) == ["jaxops_clip", "jaxops_clip_backward"]
    assert "all-gather" not in hlo.collectives(compiled)


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_a_residual_may_be_gathered_from_every_gpu(kind, name):
    mesh, f = gpu_mesh(kind, x=4), SUBJECTS[name].ours("cuda")
    x, p = array(12, 7, on=NamedSharding(mesh, P("x"))), array(7, on=NamedSharding(mesh, P()))
    compiled = compile_for_gpu(lambda x, p: jax.vjp(f, x, p)[1], x, p, out_shardings=p.sharding)
    assert kernels(compiled) == [SUBJECTS[name].kernel]
    assert "all-gather" in hlo.collectives(compiled)


@pytest.mark.parametrize("name", MASKS)
def test_a_pipeline_may_send_a_residual_to_the_next_gpu(name):
    mesh = gpu_mesh(AxisType.Explicit, x=4)

    def send(residual):
        return lax.ppermute(residual, "x", [(k, (k + 1) % 4) for k in range(4)])

    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def stage(x, p):
        return moving_residuals(SUBJECTS[name].ours("cuda"), send)(x, p)

    x, p = (array(*shape, on=NamedSharding(mesh, P("x"))) for shape in ((20, 3, 7), (28,)))
    compiled = compile_for_gpu(stage, x, p)
    assert SUBJECTS[name].kernel + "_backward" in kernels(compiled)
    assert {sent.dtype for sent in results_of(compiled, "collective-permute")} == {"u8"}
