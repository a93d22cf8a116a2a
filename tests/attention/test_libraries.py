import pytest

from tests.attention.checks import assert_accurate
from tests.attention.libraries import LAYERS


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_librarys_attention_is_accurate(name, dtype, at_any_size):
    function, args = LAYERS[name](2, 72, dtype)
    assert_accurate(function, *args)
