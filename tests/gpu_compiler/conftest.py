import pytest

from tests.gpu_compiler import compiler


@pytest.fixture(autouse=True)
def _plugin(pytestconfig):
    if not compiler.is_installed():
        required = pytestconfig.getoption("--require-gpu-compiler")
        (pytest.fail if required else pytest.skip)("needs JAX's CUDA plugin")
