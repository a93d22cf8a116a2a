"""Checks that the installed jaxops is whole, and apart from the checkout named as argument."""

import sys
from pathlib import Path

import jaxops
from jaxops.cuda.source import HEADERS

checkout, package = Path(sys.argv[1]), Path(jaxops.__file__).parent
assert not package.is_relative_to(checkout), f"{package} is in the checkout"
assert HEADERS.is_relative_to(package), f"the kernels are read from {HEADERS}"

headers = [path.relative_to(checkout / "lib") for path in checkout.glob("lib/*/*.cuh")]
assert headers, f"{checkout} is not a checkout"
wanted = [package / "py.typed", package / "_native.pyi", *(HEADERS / each for each in headers)]
missing = [str(path) for path in wanted if not path.exists()]
assert not missing, f"the package lacks {missing}"
