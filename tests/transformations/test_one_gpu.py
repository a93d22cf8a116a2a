"""CUDA graphs, threads, and as much of a mesh as one device shows."""

import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from tests import hlo
from tests.transformations.cases import CASES, assert_agree, operands, value_and_gradients

SPECS = P("data"), P()


def chain(library):
    """Three kernels each way. Sums over this many rows take two launches."""
    return value_and_gradients(
        lambda x, p: library.add(library.pow(library.clip(x, p, 1.75), p), p)
    )


def captured_and_not(thunks):
    """Counts the custom calls in XLA's listing, which indents those inside a command buffer."""
    counts, inside = {True: 0, False: 0}, False
    for indent, kind in re.findall(r"^([ \t]*)(?:\d+: )?(k[A-Z]\w+)", thunks, re.MULTILINE):
        inside = inside if indent else kind == "kCommandBuffer"
        counts[inside] += kind == "kCustomCall"
    return counts[True], counts[False]


@pytest.mark.gpu
def test_calls_are_captured_in_a_cuda_graph_and_replay_on_new_inputs(tmp_path):
    inputs = [jax.device_put(operands((4096, 24), seed=seed)) for seed in range(3)]
    options = {"xla_gpu_graph_min_graph_size": 1, "xla_dump_to": str(tmp_path)}
    compiled = jax.jit(chain(jaxops)).lower(*inputs[0]).compile(compiler_options=options)

    # XLA records a graph on an early run, and later replays it or updates its addresses.
    twin = jax.jit(chain(jnp))
    for args in [inputs[0]] * 3 + inputs * 2:
        assert_agree(compiled(*args), twin(*args))

    listings = [*tmp_path.glob("*thunk_sequence_after_thunk_passes*.txt")]
    assert listings, f"XLA made no command buffer; it dumped {[*tmp_path.iterdir()]}"
    thunks = listings[0].read_text()
    captured, left_out = captured_and_not(thunks)
    assert captured >= 6 and not left_out, thunks


@pytest.mark.emulated
def test_threads_compile_and_launch_side_by_side():
    def run(f, seed):
        return jax.block_until_ready(jax.jit(value_and_gradients(f))(*operands(seed=seed)))

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, [CASES["pow"].ours("cuda")] * 4, range(4)))
    twin = jax.jit(value_and_gradients(jnp.power))
    assert_agree(results, [twin(*operands(seed=seed)) for seed in range(4)])


@pytest.mark.emulated
@pytest.mark.parametrize("manual", [False, True], ids=["jit", "shard_map"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_mesh_of_one_device_runs_the_kernels(kind, manual):
    f, args = CASES["clip"].ours("cuda"), operands()
    expected = jax.jit(value_and_gradients(CASES["clip"].twin))(*args)
    with jax.set_mesh(jax.make_mesh((1,), ("data",), (kind,), devices=jax.devices()[:1])):
        if manual:
            f = jax.shard_map(f, in_specs=SPECS, out_specs=SPECS[0])
        args = jax.device_put(args, SPECS)
        lowered = jax.jit(value_and_gradients(f)).lower(*args)
        assert_agree(lowered.compile()(*args), expected)
    assert {call.name for call in hlo.calls(lowered)} == {"jaxops_clip", "jaxops_clip_backward"}
