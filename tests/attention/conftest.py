import pytest

from tests.attention.checks import as_kernels


@pytest.fixture(params=["wgmma", "mma.sync"])
def way(request):
    with as_kernels(request.param):
        yield request.param


@pytest.fixture
def at_any_size():
    with as_kernels():
        yield
