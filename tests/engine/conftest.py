import pytest

from jaxops import _native
from jaxops.cuda import runtime


@pytest.fixture
def nvrtc():
    """Has the native module use NVRTC, with or without a GPU. A test may name another library."""
    runtime.locate_nvrtc()
    yield _native
    runtime.locate_nvrtc()
