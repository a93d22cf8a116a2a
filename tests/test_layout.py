"""The package is laid out as the architecture page says."""

import re
from pathlib import Path

import jaxops

PACKAGE = Path(jaxops.__file__).parent
PAGE = Path(__file__).parents[1] / "docs/architecture.md"


def test_imports_point_down_the_table_of_folders():
    order = re.findall(r"^\| `jaxops/(\w+)/`", PAGE.read_text(), re.M)
    assert set(order) == {file.parent.name for file in PACKAGE.glob("*/__init__.py")}
    for file in PACKAGE.glob("*/*.py"):
        imported = re.findall(r"^ *from jaxops\.([a-z]+)", file.read_text(), re.M)
        assert set(imported) <= set(order[order.index(file.parent.name) :]), file
