"""XLA inlines a reducer into its own kernel, and aborts on one that holds a custom call."""

import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from tests.gpu_compiler.compiler import array, compile_for_gpu, kernels

pytestmark = pytest.mark.slow

REDUCERS = {
    "maximum": jaxops.maximum,
    "minimum": jaxops.minimum,
    "add": jaxops.add,
    "clip": jaxops.clip,
    "pow": jaxops.pow,
    "fused": jaxops.fuse(lambda a, b: jaxops.pow(jaxops.maximum(a, b), 2.0) + 1),
}
USES = {
    "reduce_window": lambda f, x: lax.reduce_window(x, -jnp.inf, f, (2, 3), (2, 1), "SAME"),
    "reduce": lambda f, x: lax.reduce(x, -jnp.inf, f, (1,)),
    "apply": lambda f, x: x.at[jnp.array([1, 4])].apply(lambda y: f(y, 0.5)),
}


@pytest.mark.parametrize("name", REDUCERS)
@pytest.mark.parametrize("use", USES)
def test_an_operator_may_be_a_reducer(use, name):
    def program(x):
        return USES[use](REDUCERS[name], jaxops.clip(x, 0.0, 1.0))

    assert kernels(compile_for_gpu(program, array(7, 33))) == ["jaxops_clip"]
