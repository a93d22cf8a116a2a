"""What XLA's GPU compiler leaves around a loop's kernels."""

import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.runner import jax_runner
from benchmarks.workloads import loops
from tests import hlo
from tests.gpu_compiler.compiler import array, compile_for_gpu, gpu_mesh, kernels, results_of

pytestmark = [pytest.mark.slow, pytest.mark.unsampled]

STEP = jax_runner.program(jaxops.fuse(loops.recurrence), (0, 1), "step")


def test_the_transposes_around_a_scan_move_nothing():
    x = array(8, 512, 256, dtype="bfloat16")
    compiled = compile_for_gpu(STEP, x, x, x)
    assert kernels(compiled) == ["jaxops_loop", "jaxops_loop_backward"]
    assert all(y.size == 1 for y in results_of(compiled, "copy", "transpose", "fusion", "while"))


def test_sharded_sequences_send_nothing():
    sharding = NamedSharding(gpu_mesh(batch=2, width=2), P("batch", None, "width"))
    x = array(8, 512, 256, dtype="bfloat16", on=sharding)
    compiled = compile_for_gpu(STEP, x, x, x)
    assert {call.results[0].shape[:3] for call in hlo.compiled_calls(compiled)} == {(4, 512, 128)}
    assert not hlo.collectives(compiled)
