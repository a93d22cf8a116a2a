"""Every plan for rows gives the right answer, and the planner's own are within the GPU's limits."""

import functools
import random
import re

import jax
import pytest

from jaxops.cuda.device import H200, Device, common_to
from jaxops.cuda.layout import Layout
from jaxops.cuda.rows import can_plan, plan_rows
from jaxops.ir import scalar
from jaxops.ir.graph import Builder
from jaxops.ir.types import BF16, F32, F64
from tests.conftest import GPU
from tests.engine import row_kinds
from tests.engine.cases import check_through_the_handler
from tests.engine.row_kinds import RowCase

pytestmark = pytest.mark.slow


def planned(seed, count, most, device):
    """Cases of up to `most` elements, which the planner takes row by row."""
    rng = random.Random(seed)
    while count:
        width = (
            int(2 ** rng.uniform(1, 17)) // (multiple := rng.choice([1, 1, 2, 8])) * multiple or 2
        )
        space = max(int(most / width * rng.uniform(0.1, 1)), 9), width
        dtype, summed = rng.choice([BF16, BF16, F32, F64]), rng.choice([(), (0,)])
        case = RowCase(space, dtype, summed=summed, device=device)
        if can_plan(case.graph, 0b10, device):
            count -= 1
            yield case


@pytest.mark.emulated
@pytest.mark.parametrize("case", row_kinds.EVERY, ids=lambda case: str(case.space))
def test_every_kind_agrees_with_numpy(case):
    if GPU and case in row_kinds.IN_CLUSTERS and not common_to(jax.devices()).has_clusters:
        pytest.skip("needs a GPU with clusters")
    check_through_the_handler([case])


def test_a_block_acquires_what_its_cluster_sends():
    """No test of values can show this: it is what PTX's memory model asks of `st.async`."""
    source = row_kinds.IN_CLUSTERS[0].launch.attributes["source"]
    (wait,) = re.findall(r"mbarrier\.try_wait\S*", source)
    assert ".acquire.cluster." in wait


def test_a_short_row_of_many_arrays_takes_few_threads():
    builder = Builder((2**16, 64))
    x = functools.reduce(scalar.ADD, (builder.load(i, F32, 0b11) for i in range(12)))
    graph = builder.finish([(scalar.SUB(x, builder.reduce(scalar.SUM, 0b10, x)), F32, 0b11)])
    spec = plan_rows(graph, Layout.of(graph), 0b10, H200).spec
    assert spec["group_threads"] * spec["blocks"] * spec["width"] * spec["vectors"] == 64


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_the_planners_own_choices_agree_with_numpy(seed):
    # Sums of columns of up to 2**18 terms below 2**6 are exact.
    cases = (x for x in planned(seed, 25, 2**22, common_to(jax.devices())) if x.space[0] <= 2**18)
    check_through_the_handler(list(cases))


@pytest.mark.parametrize(
    ("capability", "multiprocessors"), [(75, 40), (80, 108), (90, 132), (120, 170)]
)
def test_the_planners_own_choices_fit_each_gpu(nvrtc, capability, multiprocessors):
    for case in planned(capability, 8, 2**26, Device.of(capability, multiprocessors)):
        assert nvrtc.compile(case.launch.attributes["source"], capability, True)
