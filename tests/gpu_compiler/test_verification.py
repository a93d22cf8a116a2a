"""XLA's GPU compiler has the real handler verify a call, which takes no GPU."""

import jax
import pytest

from jaxops.cuda import runtime
from tests.engine.test_damage import DAMAGE, new
from tests.gpu_compiler.compiler import array, compile_for_gpu, kernels

pytestmark = pytest.mark.slow


def compiled(**changes):
    launch, (x,) = new()
    call = jax.ffi.ffi_call(runtime.TARGET, launch.results)
    with jax.enable_x64(True):
        return compile_for_gpu(lambda x: call(x, **launch.attributes | changes), array(*x.shape))


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_refused_when_the_program_is_compiled(damage):
    assert kernels(compiled()) == ["jaxops_probe"]
    key, change = DAMAGE[damage]
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"does not match its.*Lower or export"):
        compiled(**{key: change(new().launch.attributes[key])})
