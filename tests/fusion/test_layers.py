"""The benchmark's layers at full size, lowered for CUDA."""

import jax
import pytest

from benchmarks.runner import jax_runner, namespaces
from benchmarks.workloads import layers
from tests import hlo

# These move no data.
FREE = {"stablehlo.reshape", "stablehlo.optimization_barrier", "func.return"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [layer.name for layer in layers.layers("float32")])
def test_a_layer_makes_one_pass_each_way_and_xla_makes_none(name, dtype):
    (layer,) = (each for each in layers.layers(dtype) if each.name == name)
    step = jax_runner.program(namespaces.build("fuse", layer.bind), layer.wanted, "step")
    arguments = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in layer.arguments("step")]
    large = layer.operands[0].size // 16

    passes = [
        op.name
        for op in hlo.operations(hlo.lower(step, *arguments))
        if op.name not in FREE and any(x.size >= large for x in op.operands + op.results)
    ]
    assert passes == ["jaxops_fused", "jaxops_fused_backward"]
