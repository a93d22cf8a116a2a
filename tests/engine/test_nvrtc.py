"""NVRTC compiles every kernel, which takes no GPU. JAXOPS_NVRTC selects the library."""

import importlib.metadata
import itertools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from jaxops.cuda import call, runtime
from jaxops.cuda.device import H200
from jaxops.cuda.layout import Layout
from jaxops.ir import scalar
from jaxops.ir.graph import Builder
from jaxops.ir.types import F32, F64, FLOAT8S
from tests import hlo
from tests.engine import kinds, loop_kinds, row_kinds, view_kinds
from tests.engine.cases import Case
from tests.fusion.test_functions import FUNCTIONS

pytestmark = pytest.mark.slow

CAPABILITIES = 75, 80, 90, 120

OPERATORS = {
    "clip": lambda x, y: jaxops.clip(x, y, 2),
    "maximum": jaxops.maximum,
    "minimum": lambda x, y: jaxops.minimum(x, y, 2, ties="split"),
    "add": jaxops.add,
    "pow": jaxops.pow,
    "linspace": lambda x, y: jaxops.linspace(x, y, 3, dtype=x.dtype),
}
DTYPES = "float32", "bfloat16", "float16", "float64", "int8", "uint64"
SHAPES = [
    ((2**14, 2**12), (2**12,)),
    ((1001, 3), (3,)),
    ((2**17 + 1, 2**15 + 1), ()),
    ((64, 1, 49), (1, 300, 1)),
    ((2**24,), (2**24,)),
]


def assert_compiles(nvrtc, launch, capability, aligned=True):
    cubin = nvrtc.compile(launch.attributes["source"], capability, aligned)
    assert cubin.startswith(b"\x7fELF")
    for suffix in ["", "_finish"][: len(launch.attributes["stages"]) // 2]:
        assert f".text.{launch.attributes['name']}{suffix}\0".encode() in cubin


def launches_of(name, dtypes=DTYPES, shapes=SHAPES):
    """Of the operator's passes, those that are the first with a type or a plan's feature."""

    def every_pass(x, y):
        result, pullback = jax.vjp(OPERATORS[name], x, y)
        if not jnp.issubdtype(result.dtype, jnp.floating):
            return result
        return result, pullback(result)

    jax.clear_caches()
    with jax.enable_x64(True), mock.patch.object(call, "describe", wraps=call.describe) as spy:
        for pair, dtype in itertools.product(shapes, dtypes):
            hlo.lower(every_pass, *(jax.ShapeDtypeStruct(shape, dtype) for shape in pair))

    seen, launches = set(), []
    for kernel, graph, device, _ in (each.args for each in spy.call_args_list):
        chosen = call.plan(graph, layout := Layout.of(graph), device)
        features = [*kinds.spec_features(chosen, layout), layout.index_bits]
        features.append((kernel, graph.stores[0].dtype.name))
        if new := {(chosen.template, feature) for feature in features} - seen:
            seen |= new
            launches.append(call.describe(kernel, graph, device, graph.domain))
    assert {template for template, _ in seen} == {"Map", "Reduce"}
    return launches


@pytest.fixture
def cuda_12(nvrtc, monkeypatch):
    if not any(importlib.metadata.distributions(name="nvidia-cuda-nvrtc-cu12")):
        pytest.skip("needs nvidia-cuda-nvrtc-cu12, which `make test` installs")
    with monkeypatch.context() as patch:
        patch.setenv("JAXOPS_NVRTC", str(runtime.nvrtc_from_wheel(12)))
        runtime.locate_nvrtc()
    assert nvrtc.nvrtc_version().startswith("12.")
    return nvrtc


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("share", kinds.SHARES)
def test_every_kind_compiles(nvrtc, share, capability):
    for case in kinds.share(share):
        assert_compiles(nvrtc, case.launch, capability)


@pytest.mark.parametrize("share", kinds.SHARES)
def test_every_kind_compiles_for_misaligned_buffers(nvrtc, share):
    for case, capability in zip(kinds.share(share), itertools.cycle(CAPABILITIES)):
        assert_compiles(nvrtc, case.launch, capability, aligned=False)


@pytest.mark.parametrize("library", ["nvrtc", "cuda_12"])
def test_every_kind_of_row_compiles(library, request):
    nvrtc, aligned = request.getfixturevalue(library), library == "cuda_12"
    for cases, capabilities in (row_kinds.KINDS, CAPABILITIES), (row_kinds.IN_CLUSTERS, (90, 120)):
        for case, capability in zip(cases, itertools.cycle(capabilities)):
            assert_compiles(nvrtc, case.launch, capability, aligned)


@pytest.mark.parametrize("seed", view_kinds.SEEDS)
def test_views_compile(nvrtc, seed):
    for case in view_kinds.of_program(seed):
        assert_compiles(nvrtc, case.launch, CAPABILITIES[seed % 4], aligned=seed % 2 == 0)


@pytest.mark.parametrize("seed", loop_kinds.SEEDS)
def test_loops_compile(nvrtc, seed):
    for case, capability in zip(loop_kinds.of_program(seed), itertools.cycle(CAPABILITIES)):
        assert_compiles(nvrtc, case.launch, capability, aligned=seed % 2 == 0)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_loops_of_small_arrays_compile(nvrtc, capability):
    for case in loop_kinds.of_small_arrays():
        assert_compiles(nvrtc, case.launch, capability, aligned=capability > 80)


@pytest.mark.parametrize("capability", [80, 89])
def test_float8_compiles_with_and_without_its_instructions(nvrtc, capability):
    builder = Builder((1000,))
    x, y = (builder.load(i, dtype, 1) for i, dtype in enumerate(FLOAT8S))
    graph = builder.finish([(x, y.dtype, 1), (y, x.dtype, 1)])
    assert_compiles(nvrtc, call.describe("jaxops_probe", graph, H200, graph.domain), capability)


@pytest.mark.parametrize("share", kinds.SHARES)
def test_every_kind_compiles_under_cuda_12(cuda_12, share):
    for case, capability in zip(kinds.share(share), itertools.cycle(CAPABILITIES)):
        assert_compiles(cuda_12, case.launch, capability)


@pytest.mark.parametrize("large", [False, True])
def test_many_sums_that_are_alike_share_their_code(nvrtc, large):
    def functions(sums):
        case = Case((4096, 64), F32, inputs=((),), outputs=((0,),) * sums, large=large)
        cubin = nvrtc.compile(case.launch.attributes["source"], 90, True)
        return set(re.findall(rb"_ZN6jaxops11out_of_line\w+", cubin))

    assert 0 < len(functions(20)) == len(functions(10))


def test_float64_totals_of_float32_arrays_fit_shared_memory(nvrtc):
    for columns in 23, 33, 49:  # Rows for which a thread holds the most totals.
        builder = Builder((2**22, columns))
        total = builder.reduce(scalar.SUM, 0b10, scalar.convert(builder.load(0, F32, 0b11), F64))
        graph = builder.finish([(total, F32, 1)])
        assert_compiles(nvrtc, call.describe("jaxops_probe", graph, H200, graph.domain), 90)


@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator_compiles_in_each_template_and_type(nvrtc, name):
    for launch, capability in zip(launches_of(name), itertools.cycle(CAPABILITIES)):
        assert_compiles(nvrtc, launch, capability)


@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator_compiles_under_cuda_12(cuda_12, name):
    launches = launches_of(name, ["bfloat16", "float64", "int8"], SHAPES[:1])
    for launch, capability in zip(launches, itertools.cycle(CAPABILITIES)):
        assert_compiles(cuda_12, launch, capability)


@pytest.mark.parametrize(("library", "dtype"), [("nvrtc", "float32"), ("cuda_12", "float64")])
def test_every_special_function_compiles(library, dtype, request, every_region):
    def of_bits(x):
        bits = x.astype("int64")
        counts = lax.clz(bits) + lax.population_count(bits) + lax.mulhi(bits, bits)
        return counts, lax.nextafter(x, lax.reduce_precision(x, 4, 3)), x.prod()

    nvrtc, x = request.getfixturevalue(library), jax.ShapeDtypeStruct((64,), dtype)
    with jax.enable_x64(True), mock.patch.object(call, "describe", wraps=call.describe) as spy:
        for function, ranges in {**FUNCTIONS, of_bits: [()]}.items():
            hlo.lower(jaxops.fuse(function), *[x] * len(ranges))
    launches = {each.args: call.describe(*each.args) for each in spy.call_args_list}
    assert len(launches) >= len(FUNCTIONS)
    for launch in launches.values():
        assert_compiles(nvrtc, launch, 75)
