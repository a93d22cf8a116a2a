"""The native module suits the Pythons that jaxlib supports."""

import sysconfig
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.emulator import ROOT
from tests.engine.test_faults import in_new_process


@pytest.mark.parametrize(
    ("python", "oldest_wheel"), [("3.11", "0.10.2"), ("3.14", "0.10.2"), ("3.15", "0.11.1")]
)
def test_the_build_takes_the_oldest_jaxlib_with_a_wheel(python, oldest_wheel):
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]
    wanted = [
        str(each.specifier)
        for each in map(Requirement, build["requires"])
        if each.name == "jaxlib"
        and (not each.marker or each.marker.evaluate({"python_version": python}))
    ]
    assert wanted == [f"=={oldest_wheel}"]


def test_the_cuda_12_extra_takes_no_nvrtc_that_is_too_old():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extra = map(Requirement, project["optional-dependencies"]["cuda12"])
    (nvrtc,) = (each for each in extra if each.name == "nvidia-cuda-nvrtc-cu12")
    assert list(nvrtc.specifier.filter(["12.0.140", "12.3.107", "12.4.99"])) == ["12.4.99"]


@pytest.mark.skipif(
    not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python"
)
def test_importing_leaves_the_gil_off():
    assert in_new_process("import sys, jaxops; print(sys._is_gil_enabled())") == "False\n"
