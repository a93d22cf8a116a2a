"""Every kind of kernel, through the handler: the real one on a GPU, or else the emulator's."""

import dataclasses
import itertools
import random

import pytest

from tests.engine import kinds
from tests.engine.cases import check_through_the_handler, edited, execute

pytestmark = pytest.mark.slow  # Drawing the kinds sweeps the planner, once in each process.


def test_the_kinds_have_every_feature_that_the_planner_chooses():
    covered = frozenset().union(*map(kinds.features, kinds.kinds()))
    missing = {
        feature: cases[0] for feature, cases in kinds.sweep().items() if feature not in covered
    }
    assert not missing, "no small case has these: extend TINY_GPU, or `miniature`"
    assert {feature[0] for feature in covered} == {"Map", "Reduce"}


@pytest.mark.emulated
@pytest.mark.parametrize("share", kinds.SHARES)
def test_every_kind_agrees_with_numpy(share):
    check_through_the_handler(kinds.share(share))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(10))
def test_random_broadcast_patterns_agree_with_numpy(seed):
    rng = random.Random(100 + seed)
    drawn = (kinds.draw(rng, 2**size_bits) for size_bits in itertools.cycle([8, 14, 18, 23]))
    exact = itertools.islice((case for case in drawn if case.is_exact), 30)
    check_through_the_handler(
        [
            dataclasses.replace(case, cost=rng.choice([1, 60]), large=rng.random() < 0.5)
            for case in exact
        ]
    )


@pytest.mark.gpu
def test_the_code_for_misaligned_buffers_agrees_with_numpy():
    # These buffers are aligned. The sanitizers' tests have every kind on others.
    for case in kinds.share(0):
        source = "#define JAXOPS_UNALIGNED\n" + case.launch.attributes["source"]
        (buffers,) = execute([edited(case.launch, source=source)], [case.data()])
        case.check(buffers[: len(case.graph.stores)])
