"""Each spelling runs as kernels, and keeps the accuracy rule."""

import pytest

from tests.attention.checks import as_kernels, assert_accurate
from tests.attention.spellings import SPELLINGS


def check(name, **sizes):
    fn, arguments = SPELLINGS[name]
    assert_accurate(fn, *arguments(**sizes))


@pytest.mark.emulated
def test_the_commonest_spelling_is_accurate(at_any_size):
    check("causal_with_grouped_heads")


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_accurate(name, way):
    check(name)


@pytest.mark.slow
@pytest.mark.parametrize("either_way", ["xla"], indirect=True)
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_accurate_off_the_gpu(name, either_way, at_any_size):
    check(name)


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", ["local_window", "learned_bias", "dropout", "sigmoid"])
def test_other_types_are_accurate(name, dtype, way):
    check(name, dtype=dtype)


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize(
    ("width", "values", "dtype"),
    [(n, n, "bfloat16") for n in (40, 64, 72, 96, 128, 256)]
    + [(192, 128, "bfloat16"), (32, 256, "bfloat16"), (72, 72, "float32"), (128, 128, "float32")],
)
def test_wide_heads_are_accurate(width, values, dtype, way):
    check("with_where", queries=136, heads=1, width=width, values=values, dtype=dtype)


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize("width", [64, 128])
def test_the_plans_for_an_export_are_accurate(width):
    with as_kernels("any card"):
        check("learned_bias", width=width)
