"""The real handlers, each time in a new process, on a GPU that only prints what it is asked."""

import subprocess
import textwrap

import jax
import pytest

from jaxops.cuda import runtime
from tests import emulator
from tests.engine.test_faults import in_new_process

pytestmark = pytest.mark.slow

START = """
import ctypes, os
gpu = ctypes.CDLL(os.environ["FAKE_GPU"])  # From now on it is libcuda.so.1.

import jax, pytest
from jaxops import _native
from jaxops.cuda import runtime
from tests.engine.cases import execute
from tests.engine.test_faults import CASE

pointer = ctypes.pythonapi.PyCapsule_GetPointer
pointer.argtypes, pointer.restype = [ctypes.py_object, ctypes.c_char_p], ctypes.c_void_p
for i, stage in enumerate(["prepare", "initialize", "execute"]):
    gpu.Wrap(i, ctypes.c_void_p(pointer(_native.handlers()[stage], None)))
stages = {"execute": jax.ffi.pycapsule(gpu.Run)}
if int(os.environ["INSTANTIATE"]):
    stages["instantiate"] = _native.handlers()["instantiate"]
jax.ffi.register_ffi_target(runtime.TARGET, stages, platform="cpu")
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("gpu") / "libcuda.so.1"
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{path.name}", f"-I{jax.ffi.include_dir()}"]
    source = emulator.ROOT / "tests/engine/fake_gpu.cc"
    subprocess.run([*emulator.CXX, *flags, source, "-o", path], check=True)
    return path


@pytest.fixture
def run(library):
    def lines(script, nvrtc=library, **settings):
        start = START + (f"_native.use_nvrtc({str(nvrtc)!r})\n" if nvrtc else "")
        defaults = {"DRIVER": 13000, "SLIDE": 0, "IN_PLACE": 0, "COMPILE_MILLISECONDS": 0}
        defaults |= {
            "DEVICES": 1,
            "DEVICE": 0,
            "PAUSE_MILLISECONDS": 0,
            "DAMAGE": 0,
            "INSTANTIATE": 1,
        }
        settings = defaults | settings | {"FAKE_GPU": library, "JAX_PLATFORMS": "cpu"}
        return in_new_process(start + textwrap.dedent(script), **settings).splitlines()

    return lines


def test_a_slice_that_slides_out_of_alignment_is_neither_compiled_nor_loaded_in_execute(run):
    lines = run("for _ in range(2): execute([CASE.launch], [CASE.data()])", SLIDE=4)
    launches = ["execute: launch aligned", "execute: launch unaligned"]
    assert sorted(lines[4:6]) == ["initialize: load aligned", "initialize: load unaligned"]
    assert lines[6:] == launches * 2  # After two compilations have started and finished.


def test_a_result_may_replace_an_operand_but_not_part_of_it(run):
    script = """
        execute([CASE.launch], [CASE.data()])
        os.environ["SLIDE"] = "16"
        with pytest.raises(jax.errors.JaxRuntimeError, match="over part of.*optimization_barrier"):
            execute([CASE.launch], [CASE.data()])
    """
    assert run(script, IN_PLACE=1).count("execute: launch aligned") == 3


def test_exit_waits_for_one_compilation_a_core_and_drops_the_rest(run):
    script = """
        import time
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        before = set(os.listdir("/proc/self/task"))
        for i in range(8):
            _native.prefetch(str(i), "", 90)
        assert len(set(os.listdir("/proc/self/task")) - before) == 1
        time.sleep(0.5)
    """
    actions = [line.split()[1] for line in run(script, COMPILE_MILLISECONDS=4000)]
    assert actions == ["start", "finish"]


def test_a_kernel_that_was_dropped_still_runs_in_a_later_exit_handler(run):
    script = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        _native.prefetch("another", "", 90)
        _native.prefetch(CASE.launch.attributes["digest"], CASE.launch.attributes["source"], 90)
        _native.settle()
        execute([CASE.launch], [CASE.data()])
    """
    lines = run(script, COMPILE_MILLISECONDS=300)
    assert "initialize: start aligned" in lines
    assert lines[-1] == "execute: launch aligned"


@pytest.mark.parametrize(("device", "kind"), [(0, "sm_90a"), (1, "sm_80")])
def test_with_two_kinds_of_card_kernels_still_compile_in_the_background(run, device, kind):
    script = "execute([CASE.launch], [CASE.data()])"
    lines = run(script, DEVICES=2, DEVICE=device, PAUSE_MILLISECONDS=500)
    assert [line for line in lines if "compile" in line] == [f"background: compile {kind}"] * 2


def test_a_lowering_starts_to_compile_only_for_a_card_that_is_there(run):
    script = """
        import time
        for capability in 0, 89, 80:
            _native.prefetch("digest", "", capability)
        time.sleep(0.5)
    """
    lines = run(script, DEVICES=2)
    assert [line for line in lines if "compile" in line] == ["background: compile sm_80"] * 2


def test_damage_is_refused_before_any_launch(run):
    script = """
        from tests.engine.test_damage import DAMAGE, assert_refused, stored
        runtime.locate_nvrtc()
        for damage in DAMAGE.values():
            assert_refused(stored(), damage)
        print("refused")
        execute([stored().launch], [stored().operands])
    """
    lines = run(script, nvrtc=None)
    assert lines[0] == "refused"
    assert lines.count("execute: launch aligned") == 4  # Two launches, in each of two turns.


def test_a_call_that_was_verified_when_it_was_compiled_is_not_verified_at_a_run(run):
    assert "execute: launch aligned" in run("execute([CASE.launch], [CASE.data()])", DAMAGE=1)


def test_a_call_that_xla_did_not_instantiate_is_verified_at_a_run(run):
    script = """
        with pytest.raises(jax.errors.JaxRuntimeError, match="`digest` is not that of `source`"):
            execute([CASE.launch], [CASE.data()])
    """
    assert run(script, DAMAGE=1, INSTANTIATE=0) == []


@pytest.mark.parametrize("real", [False, True], ids=["a slow NVRTC", "the real one"])
def test_a_child_that_is_forked_during_a_compilation_exits(run, library, real):
    script = """
        import signal, sys, time
        for i in range(100):
            _native.prefetch(str(i), CASE.launch.attributes["source"] + f"// {i}", 90)
        time.sleep(0.5)
        if not (child := os.fork()):
            signal.alarm(20)
            sys.exit()
        print("child:", os.waitpid(child, 0)[1])
    """
    nvrtc = str(runtime.nvrtc_from_wheel(13) or runtime.nvrtc_from_wheel(12)) if real else library
    lines = run(script, nvrtc, COMPILE_MILLISECONDS=1000, CUDA_CACHE_DISABLE=1)
    assert "child: 0" in lines


def test_a_build_older_than_xla_supports_refuses_only_the_kernels(run):
    script = """
        import importlib, jaxops
        _native.handlers = lambda: {"execute": jax.ffi.pycapsule(gpu.Ancient)}
        jax.ffi.register_ffi_target = None
        importlib.reload(runtime).register()
        with pytest.raises(RuntimeError, match="Upgrade jaxops, or reinstall"):
            jax.jit(jaxops.add).trace(jax.numpy.ones(2), 2.0).lower(lowering_platforms=("cuda",))
        print(jaxops.add(1.0, 2.0))
    """
    assert run(script) == ["3.0"]


@pytest.mark.skipif(not runtime.nvrtc_from_wheel(12), reason="needs nvidia-cuda-nvrtc-cu12")
def test_with_both_plugins_nvrtc_is_the_newest_that_the_driver_runs(run):
    script = """
        os.environ.pop("JAXOPS_NVRTC", None)
        runtime.cuda_plugins = lambda: [13, 12]
        runtime.locate_nvrtc()
        for os.environ["DRIVER"] in "12080", "13000":
            print(_native.nvrtc_version().split(".")[0])
    """
    assert run(script, nvrtc=None) == ["12", "13"]


def test_jaxops_nvrtc_counts_without_a_plugin(run, library):
    script = """
        _native.use_nvrtc("libnvrtc.so")
        runtime.cuda_plugins = list
        runtime.register()
        print(_native.nvrtc_version())
    """
    assert run(script, nvrtc=None, JAXOPS_NVRTC=library) == ["13.99"]
