"""python -m jaxops."""

import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops import __main__ as command
from tests.conftest import GPU

SUBJECTS = ["clip", "maximum", "minimum", "add", "pow", "linspace", "fuse loss", "fuse scan"]


def run(**settings):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    return subprocess.run(
        [sys.executable, "-m", "jaxops"], env=environment | settings, capture_output=True, text=True
    )


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Stands in for nvidia-smi, on a machine where JAX has no CUDA plugin."""

    def install(script):
        path = tmp_path / "nvidia-smi"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    for name in "CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(command.runtime, "cuda_plugins", list)
    monkeypatch.setattr(jax, "devices", functools.partial(jax.devices, "cpu"))
    return install


def test_it_checks_every_operator_and_fuse_and_says_what_ran():
    done = run()
    assert done.returncode == 0, done.stderr
    assert f"jax {jax.__version__}" in done.stdout
    assert f"device: {jax.devices()[0].device_kind}" in done.stdout
    row = r"cuda +value and gradients ok +\d+ us, jax.numpy +\d+ us" if GPU else "xla +.* ok"
    assert re.findall(rf"^(\w+(?: loss| scan)?) +{row}$", done.stdout, re.MULTILINE) == SUBJECTS


@pytest.mark.emulated
def test_it_tells_when_the_kernels_ran():
    assert command.check(jaxops.add, jnp.add, command.operands((3, 5))) == ("cuda", True)


@pytest.mark.emulated
@pytest.mark.slow
def test_its_fused_functions_are_kernels():
    for _, ours, theirs, shape in list(command.subjects())[-2:]:
        assert command.check(ours, theirs, command.operands(shape)) == ("cuda", True)


@pytest.mark.parametrize(
    "broken",
    [jnp.subtract, lambda x, y: x + jax.lax.stop_gradient(y)],
    ids=["value", "gradient"],
)
def test_a_wrong_result_is_an_error(broken, monkeypatch, capsys):
    monkeypatch.setattr(command, "subjects", lambda: [("add", broken, jnp.add, (3, 5))])
    monkeypatch.setattr(command, "TIMED_SHAPE", (2, 2))
    with pytest.raises(SystemExit, match="wrong results from add"):
        command.main()
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(("version", "extra"), [("580.95.05", "cuda13"), ("550.54.15", "cuda12")])
def test_a_gpu_without_the_plugin_is_an_error_that_names_the_extra(driver, version, extra):
    driver(f"echo {version}")
    with pytest.raises(SystemExit, match=rf"no CUDA plugin.*pip install.*jax\[{extra}\]"):
        command.main()


def test_a_plugin_that_did_not_start_is_told_from_a_missing_one(driver, monkeypatch):
    driver("echo 550.54.15")
    monkeypatch.setattr(command.runtime, "cuda_plugins", lambda: [13])
    assert re.search(r"did not start.*jax\[cuda12\]", command.unused_gpu())


def test_a_gpu_that_is_absent_or_hidden_is_no_error(driver, monkeypatch):
    assert command.unused_gpu() is None
    driver("echo No devices were found; exit 6")
    assert command.unused_gpu() is None
    driver("echo 580.95.05")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert command.unused_gpu() is None


@pytest.mark.gpu
def test_missing_nvrtc_is_an_error_with_the_remedy(tmp_path):
    done = run(JAXOPS_NVRTC=str(tmp_path / "libnvrtc.so"))
    assert done.returncode == 1
    assert "[cuda13]" in done.stderr and "Traceback" not in done.stderr
