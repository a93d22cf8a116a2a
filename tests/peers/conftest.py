from tests.operators.conftest import check

__all__ = ["check"]
