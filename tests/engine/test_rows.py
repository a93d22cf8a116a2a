"""Every plan for rows gives the right answer, and the planner's own are within the GPU's limits."""

import pytest

from jaxops.cuda import runtime
from tests.conftest import GPU
from tests.engine import row_kinds
from tests.engine.cases import check_through_the_handler

pytestmark = pytest.mark.slow


@pytest.mark.emulated
@pytest.mark.parametrize(
    "case", row_kinds.KINDS + row_kinds.IN_CLUSTERS, ids=lambda x: str(x.space)
)
def test_every_kind_agrees_with_numpy(case):
    if GPU and case.team.blocks > 1 and not runtime.has_clusters():
        pytest.skip("needs a GPU with clusters")
    check_through_the_handler([case])
