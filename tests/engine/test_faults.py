"""Each fault is one clear error with its remedy, and leaves the process usable."""

import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jaxops
from jaxops.cuda import runtime
from jaxops.ir.types import F32
from tests.engine.cases import Case, check_through_the_handler, edited, execute

CASE = Case((5, 7), F32, inputs=((), (0,)), outputs=((),))


def in_new_process(script, **settings):
    """What the script prints."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=os.environ | {name: str(value) for name, value in settings.items()},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_still_compiles(nvrtc):
    assert nvrtc.compile(CASE.launch.attributes["source"], 90, True).startswith(b"\x7fELF")


def test_missing_nvrtc(nvrtc, tmp_path):
    nvrtc.use_nvrtc(str(tmp_path / "libnvrtc.so"))
    with pytest.raises(RuntimeError, match=r"libnvrtc\.so.*\[cuda13\] or \[cuda12\].*JAXOPS_NVRTC"):
        nvrtc.compile(CASE.launch.attributes["source"], 90, True)
    runtime.locate_nvrtc()
    assert_still_compiles(nvrtc)


def test_a_library_that_is_not_nvrtc(nvrtc):
    nvrtc.use_nvrtc("libm.so.6")
    with pytest.raises(RuntimeError, match=r"nvrtcVersion.*JAXOPS_NVRTC"):
        nvrtc.nvrtc_version()


@pytest.mark.gpu
def test_missing_nvrtc_in_the_handler(nvrtc, tmp_path):
    launch = edited(CASE.launch, source=CASE.launch.attributes["source"] + "// Not cached.")
    nvrtc.use_nvrtc(str(tmp_path / "libnvrtc.so"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="JAXOPS_NVRTC"):
        execute([launch], [CASE.data()])
    runtime.locate_nvrtc()
    CASE.check(*execute([launch], [CASE.data()]))


@pytest.mark.parametrize(
    ("capability", "message"),
    [(70, "sm_70.*need sm_75 or newer"), (990, "cannot compile for this GPU, sm_990.*Upgrade")],
    ids=["too old", "too new"],
)
def test_an_unsupported_gpu(nvrtc, capability, message):
    with pytest.raises(RuntimeError, match=f'{message}.*implementation="xla"'):
        nvrtc.compile(CASE.launch.attributes["source"], capability, True)
    assert_still_compiles(nvrtc)


@pytest.mark.skipif(not runtime.nvrtc_from_wheel(12), reason="needs nvidia-cuda-nvrtc-cu12")
def test_the_remedy_under_cuda_12_names_its_package(nvrtc):
    nvrtc.use_nvrtc(str(runtime.nvrtc_from_wheel(12)))
    with pytest.raises(RuntimeError, match="Upgrade nvidia-cuda-nvrtc-cu12,"):
        nvrtc.compile("", 990, True)


FAILED_COMPILATION = r'(?s)could not compile.*implementation="xla".*"nonsense" is undefined'


def test_a_failed_compilation_shows_the_log(nvrtc):
    with pytest.raises(RuntimeError, match=FAILED_COMPILATION):
        nvrtc.compile("int x = nonsense;", 90, True)
    assert_still_compiles(nvrtc)


@pytest.mark.gpu
def test_a_failed_compilation_in_the_handler():
    with pytest.raises(jax.errors.JaxRuntimeError, match=FAILED_COMPILATION):
        execute([edited(CASE.launch, source="int x = nonsense;")], [CASE.data()])
    check_through_the_handler([CASE])


def test_too_many_operands():
    with pytest.raises(ValueError, match=r"1 to 128 inputs, not 129.*nest calls"):
        jaxops.maximum(*range(129))
    assert jaxops.maximum(*range(128)) == 127


X, Y = CASE.data()


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("operands", "changes", "message"),
    [
        pytest.param([X], {}, "2 buffers where its kernel takes 3", id="too few"),
        pytest.param([X, Y, Y], {}, "4 buffers where its kernel takes 3", id="too many"),
        pytest.param([X[1:], Y], {}, "buffer 0 has 28 elements.* takes 35", id="too short"),
        pytest.param([X, Y.astype("float16")], {}, "buffer 1 has .* type 10", id="another type"),
        pytest.param([X, Y], {"stages": np.int64([1])}, "neither one stage nor two", id="stages"),
        pytest.param([X, Y], {"geometry": "text"}, "`geometry` .* wrong type", id="attribute"),
    ],
)
def test_a_call_that_does_not_match_its_attributes(operands, changes, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"jaxops: .*{message}.*Lower or export"):
        execute([edited(CASE.launch, **changes)], [operands])
    check_through_the_handler([CASE])


@pytest.mark.emulated
def test_a_result_that_is_too_short():
    launch = CASE.launch._replace(results=[jax.ShapeDtypeStruct((34,), F32)])
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"buffer 2 has 34 elements.* takes 35"):
        execute([launch], [CASE.data()])


@pytest.mark.slow
def test_a_jaxlib_older_than_the_build_refuses_only_the_kernels(tmp_path):
    header = tmp_path / "xla/ffi/api/c_api.h"
    header.parent.mkdir(parents=True)
    header.write_text("#define XLA_FFI_API_MAJOR 0\n#define XLA_FFI_API_MINOR 1\n")
    script = f"""
        import jax, pytest
        jax.ffi.include_dir = lambda: {str(tmp_path)!r}
        jax.ffi.register_ffi_target = None
        import jaxops
        with pytest.raises(RuntimeError, match="this jaxlib has 0.1. Upgrade jax"):
            jax.jit(jaxops.add).trace(1.0, jax.numpy.ones(2)).lower(lowering_platforms=("cuda",))
        print(jaxops.add(1.0, 2.0))
    """
    assert in_new_process(script, JAX_PLATFORMS="cpu") == "3.0\n"


def test_this_jaxlib_accepts_and_calls_the_real_handlers():
    # XLA checks a handler's version as it registers it. The CPU then has no stream to give it.
    script = """
        import jax, pytest
        from jaxops import _native
        from jaxops.cuda import runtime
        from tests.engine.test_faults import CASE, check_through_the_handler
        runtime.require_handlers()
        jax.ffi.register_ffi_target(runtime.TARGET, _native.handlers(), platform="cpu")
        with pytest.raises(jax.errors.JaxRuntimeError, match="Failed to get platform stream"):
            check_through_the_handler([CASE])
        print(jax.numpy.add(1, 2))
    """
    assert in_new_process(script, JAX_PLATFORMS="cpu") == "3\n"


@pytest.mark.parametrize("plugin", [False, True], ids=["as installed", "with a CUDA plugin"])
@pytest.mark.slow
def test_importing_starts_no_backend_and_opens_none_of_nvidias_libraries(plugin, tmp_path):
    script = f"""
        import re, sys, jax
        def libraries():
            return set(re.findall(r"lib(?:cuda|nvrtc)\\S*", open("/proc/self/maps").read()))
        sys.path.append({str(tmp_path)!r})
        before = libraries()
        import jaxops
        jax.config.update("jax_num_cpu_devices", 3)  # An error once a backend has started.
        print(libraries() - before, jax.device_count())
    """
    if plugin:
        (tmp_path / "jax_cuda13_plugin").mkdir()
    assert in_new_process(script, JAX_PLATFORMS="cpu") == "set() 3\n"


@pytest.mark.parametrize("major", [12, 13])
def test_nvrtc_is_of_the_plugins_cuda_version(major, monkeypatch):
    chosen = []
    monkeypatch.delenv("JAXOPS_NVRTC", raising=False)
    monkeypatch.setattr(runtime, "cuda_plugins", lambda: [major])
    monkeypatch.setattr(runtime, "nvrtc_from_wheel", "libnvrtc.so.{}".format)
    monkeypatch.setattr(runtime._native, "use_nvrtc", chosen.append)
    runtime.locate_nvrtc()
    assert chosen == [f"libnvrtc.so.{major}"]


@pytest.mark.gpu
def test_a_serialised_executable_runs():
    def program(x, y):
        call = jax.ffi.ffi_call(runtime.TARGET, CASE.launch.results)
        with jax.enable_x64(True):
            return call(x, y, **CASE.launch.attributes)

    compiled = jax.jit(program).lower(X, Y).compile()
    stored, *trees = serialize_executable.serialize(compiled)
    load = functools.partial(
        serialize_executable.deserialize_and_load, execution_devices=jax.devices()[:1]
    )
    CASE.check(load(stored, *trees)(X, Y))


def test_a_kernel_starts_to_compile_when_it_is_lowered_to_run_on_a_gpu(monkeypatch):
    jax.clear_caches()  # A cached lowering would start nothing.
    started = []
    monkeypatch.setattr(runtime._native, "prefetch", lambda digest, *_: started.append(digest))
    x = jax.ShapeDtypeStruct((3, 5), F32)
    exporting = {"platforms": ["cuda"], "disabled_checks": jaxops.export_checks()}
    jax.export.export(jax.jit(jaxops.pow), **exporting)(x, x)
    jax.jit(jaxops.pow).trace(x, x).lower(lowering_platforms=("cpu",))
    assert started == []
    module = jax.jit(jaxops.pow).trace(x, x).lower(lowering_platforms=("cuda",)).as_text()
    assert len(started) == 1
    assert started[0] in module


@pytest.mark.gpu
def test_a_process_can_exit_while_its_kernels_compile():
    script = """
        import jax, jaxops
        def total(xs):
            return sum(jaxops.pow(x, x[0]).sum() for x in xs)
        jax.devices()
        xs = [jax.ShapeDtypeStruct((2**20, 17 + k), "float32") for k in range(4)]
        jax.jit(jax.grad(total)).lower(xs)
        print("lowered")
    """
    assert in_new_process(script, CUDA_CACHE_DISABLE=1) == "lowered\n"
