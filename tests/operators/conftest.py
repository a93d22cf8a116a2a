import functools

import pytest

from tests.operators import harness


@pytest.fixture
def check(implementation, keeps_subnormals):
    """`harness.check` for the implementation under test."""
    return functools.partial(
        harness.check, implementation=implementation, keeps_subnormals=keeps_subnormals
    )
