import collections
import contextlib
import functools
import gc
import os
import random
from unittest import mock

import pytest

# Read when JAX starts its backends. Test processes share the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

import jax

from jaxops import _native
from jaxops.api import programs
from jaxops.cuda import runtime
from jaxops.fusion import contention, profit
from jaxops.ir.verifier import verify
from jaxops.lowering import cost
from jaxops.passes import pipeline
from jaxops.translate import limits
from tests import emulator

pytest.register_assert_rewrite("tests.engine.standalone")
gc.set_threshold(50_000)  # Tracing makes many objects, and little garbage with cycles.
pipeline.OBSERVERS.append(lambda _, graph: verify(graph))

GPU = jax.default_backend() == "gpu"


def without_programs():
    """`fuse` neither finds the programs that it has made so far, nor keeps those that it makes."""
    return mock.patch.object(programs, "_cell", functools.cache(lambda *_: []))


@contextlib.contextmanager
def kernels_of_every_region():
    """Whether or not it is worth one, or would be fast."""
    with (
        without_programs(),
        mock.patch.multiple(profit, is_demanded=lambda region: True, NARROWEST=1),
        mock.patch.multiple(limits, COST=1200, LOADS=32),
    ):
        yield


@contextlib.contextmanager
def kernels_of_every_index():
    """The same of each gather and scatter that a kernel can hold, whatever its size and type."""
    with kernels_of_every_region(), mock.patch.object(contention, "contended", set):
        yield


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if there is no GPU")
    parser.addoption(
        "--require-gpu-compiler", action="store_true", help="fail without JAX's CUDA plugin"
    )
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--sample", type=int, default=1, metavar="N", help="take one in N of a slow test's cases"
    )
    parser.addoption(
        "--sample-everyday", type=int, default=1, metavar="N", help="the same of every other test"
    )
    parser.addoption("--proofs", action="store_true", help="also run the long checks on the GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not GPU:
        raise pytest.UsageError("--require-gpu: JAX found no GPU. `python -m jaxops` says why.")


def _needs_gpu(item):
    marks = {mark.name for mark in item.iter_markers()}
    return bool(marks & {"gpu", "proof"}) or ("cuda" in marks and "emulated" not in marks)


def pytest_collection_modifyitems(config, items):
    """Takes the sample, which has a case of every test and depends only on JAX's version."""
    cases, left_out = collections.defaultdict(list), set()
    for item in items:
        option = "--sample" if item.get_closest_marker("slow") else "--sample-everyday"
        if (GPU or not _needs_gpu(item)) and not item.get_closest_marker("unsampled"):
            cases[item.nodeid.partition("[")[0], option].append(item)
    for (test, option), each in cases.items():
        taken = -(-len(each) // config.getoption(option))
        left_out.update(random.Random(test + jax.__version__).sample(each, len(each) - taken))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    for marker, option in ("slow", "--slow"), ("thorough", "--slow"), ("proof", "--proofs"):
        if item.get_closest_marker(marker) and not item.config.getoption(option):
            pytest.skip(f"runs with {option}")
    if not GPU and _needs_gpu(item):
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _emulation(request):
    """A test marked `emulated` has the CPU run kernels. Switching clears JAX's caches, so a test
    that names its implementation, and does not care, leaves it as it is."""
    if "emulated_cpu" in request.fixturenames:
        emulator.enable(True)
    elif request.node.get_closest_marker("emulated"):
        emulator.enable(not GPU)
    elif "implementation" not in request.fixturenames:
        emulator.enable(False)


@pytest.fixture
def emulated_cpu():
    """The eight virtual CPU devices, running kernels, even on a machine with a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax.devices("cpu")


@pytest.fixture
def compiles():
    """Grows with each program that XLA compiles."""
    events = []

    def listener(event, duration, **_):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.fixture
def every_region():
    with kernels_of_every_region():
        yield


@pytest.fixture
def every_index():
    with kernels_of_every_index():
        yield


@pytest.fixture
def every_power():
    """A region with a power is a kernel at any size, so that a tiny program can have one."""
    is_demanded = profit.is_demanded

    def has_power(region):
        is_constant = all(source.value is not None for source, _ in region.inputs)
        return is_demanded(region) or (not is_constant and any(x.beats_xla for x in region.ops))

    with without_programs(), mock.patch.object(profit, "is_demanded", has_power):
        yield


@pytest.fixture
def every_trial_won():
    with without_programs(), mock.patch.object(cost, "SHARE", 100):
        yield


@pytest.fixture(params=["xla", pytest.param("cuda", marks=pytest.mark.cuda)])
def implementation(request):
    return request.param


@pytest.fixture(params=["xla", pytest.param("kernels", marks=pytest.mark.emulated)])
def either_way(request):
    """On a GPU the second is the only way, and the first runs on its CPU."""
    with jax.default_device(jax.devices("cpu" if request.param == "xla" else None)[0]):
        yield


@pytest.fixture
def keeps_subnormals(implementation):
    return implementation == "cuda"


@pytest.fixture
def nvrtc():
    """Has the native module use NVRTC, with or without a GPU. A test may name another library."""
    runtime.locate_nvrtc()
    yield _native
    runtime.locate_nvrtc()
