import pytest

from tests.attention import drawn
from tests.attention.checks import WAYS, as_kernels, assert_accurate
from tests.conftest import GPU

SEEDS = range(96 if GPU else 48)


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_attention_is_accurate(seed):
    _, function, arguments = drawn.attention(seed)
    with as_kernels(list(WAYS)[seed % 2]):
        assert_accurate(function, *drawn.filled(arguments))


@pytest.mark.slow
def test_the_attentions_use_every_step():
    assert {x for seed in SEEDS for x in drawn.attention(seed)[0]} == {
        *drawn.SCORES,
        *drawn.WEIGHTS,
    }
