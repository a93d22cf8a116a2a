"""Any plan that fits gives the right answer, and the chosen one is near the fastest."""

import random
from unittest import mock

import pytest

from benchmarks import attention_plans
from jaxops.cuda.attention import plan as planner
from jaxops.cuda.attention.kernel import Role
from tests.attention.checks import assert_accurate
from tests.attention.spellings import SPELLINGS

CASES = [
    ("causal_with_grouped_heads", {"queries": 270, "heads": 2}),
    ("heads_first", {"queries": 200, "keys": 197, "heads": 1, "width": 72}),
    ("learned_bias", {}),
    ("with_lengths_and_a_residual", {"queries": 210, "heads": 1, "dtype": "float32"}),
]


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize("seed", range(24))
def test_a_random_plan_is_accurate(seed, way):
    usual = planner.plan

    def drawn(kernel, device):
        if kernel.role is Role.MASK:
            return usual(kernel, device)
        fitted = (planner.fit(kernel, each, device) for each in planner.every_plan(kernel, device))
        draw = random.Random(f"{seed} {kernel.role}")
        chosen = draw.choice([each for each in fitted if each])
        return chosen if kernel.role is Role.FORWARD else chosen._replace(parts=draw.randint(1, 3))

    name, sizes = CASES[seed % len(CASES)]
    fn, arguments = SPELLINGS[name]
    with mock.patch.object(planner, "plan", drawn):
        assert_accurate(fn, *arguments(**sizes))


@pytest.mark.slow
def test_the_choice_is_near_the_best_of_the_stored_timings():
    assert attention_plans.judge() < 1.05
