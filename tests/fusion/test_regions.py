"""What becomes a kernel, and what goes into it."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive

import jaxops
from tests import hlo
from tests.conftest import without_programs
from tests.fusion.checks import (
    abstract,
    assert_same,
    forward_only,
    layer,
    regions,
    uniform,
    with_gradients,
)
from tests.work import lines_run

pytestmark = pytest.mark.usefixtures("every_power")
X = abstract(8, 8)


def clip(x, **options):
    return jaxops.clip(x, 0.75, 1.75, **options)


FOUND = {
    "no operator or power": (lambda x: jnp.tanh(2 * x) ** 2, []),
    "a power": (lambda x: jnp.tanh(x) ** 1.5, ["tanh pow"]),
    "a lone operator": (lambda x: clip(x @ x) @ x, []),
    "a lone operator whose gradient sums": (lambda x: jaxops.add(x @ x, x[0]), ["add"]),
    "a lone power": (lambda x: jaxops.pow(x, 1.5), ["pow"]),
    "an operator and a sum": (lambda x: clip(x).sum(0), ["clip"]),
    "xla": (lambda x: jnp.exp(clip(x, implementation="xla")), []),
    "xla beside a power": (lambda x: clip(x, implementation="xla") ** 1.5, ["clip pow"]),
    "cuda alone": (lambda x: clip(x @ x, implementation="cuda") @ x, ["clip"]),
    "cuda of a constant": (lambda x: x @ clip(2 * jnp.ones((8, 8)), implementation="cuda"), [""]),
    "a product between": (lambda x: clip(jnp.exp(clip(x)) @ x) + 1, ["clip exp", "clip add"]),
    "a sum that comes back": (lambda x: (y := x**1.5) / y.sum(0), ["pow sum div"] * 2),
    "a transpose beside": (lambda x: (y := x**1.5) * clip(y.T), ["pow", "clip mul"]),
    "results at two depths": (lambda x: ((y := x**1.5) @ x, jnp.exp(y)), ["pow exp"]),
    "an unused power": (lambda x: (x**1.5, x)[1], []),
}


@pytest.mark.parametrize("name", FOUND)
@pytest.mark.slow
@pytest.mark.unsampled
def test_the_regions_found(name):
    function, expected = FOUND[name]
    assert regions(function, X) == expected
    assert hlo.kernels(jaxops.fuse(function), X) == ["jaxops_fused"] * len(expected)


@pytest.mark.parametrize("name", [name for name in FOUND if "cuda" not in name])
def test_the_regions_found_give_the_same_results(name):
    assert_same(FOUND[name][0], uniform(8, 8), tolerance=1e-4, fuses=bool(FOUND[name][1]))


def test_cuda_inside_a_region_still_needs_a_gpu():
    fused = jaxops.fuse(lambda x: jnp.exp(clip(x, implementation="cuda")))
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        hlo.lower(fused, X, platform="cpu")


@pytest.mark.emulated
def test_a_kernel_may_have_only_constants_to_read():
    fused = jaxops.fuse(lambda: clip(2 * jnp.ones(3), implementation="cuda") + 1)
    assert fused().tolist() == [2.75] * 3


def test_the_backward_kernel_reads_only_the_inputs_and_the_cotangent():
    step = with_gradients(jaxops.fuse(layer))
    forward, backward = hlo.calls(hlo.lower(step, abstract(64, 32), abstract(32)))
    assert [x.shape for x in forward.results if x.size] == [(64, 1)]
    assert [x.shape for x in backward.operands] == [(64, 32), (1, 32), (64, 1)]
    assert [x.shape for x in backward.results[:2]] == [(64, 32), (1, 32)]


def test_work_on_parameters_alone_is_outside_the_large_kernel():
    def function(x, d, r):
        return (x + jnp.exp(d)) ** (1 / r) - d**r

    launches = jaxops.explain(jaxops.fuse(function), X, abstract(8), abstract(8)).forward
    (large,) = (launch for launch in launches if "f32[8,8]" in launch.reads)
    assert large.operations == ("add", "pow", "sub")


def test_a_region_reads_the_narrow_array_that_xla_would_widen():
    def normalised(x):
        wide = x.astype("float32")
        return clip(wide - (wide > 0).cumsum(0)[-1]) * 2

    (launch,) = jaxops.explain(jaxops.fuse(normalised), abstract(8, 8, dtype="bfloat16")).forward
    assert sorted(launch.reads) == ["bf16[8,8]", "f32[1,8]"]


def test_values_widened_twice_keep_their_gradients():
    def function(x):
        single = x.astype("float32")
        double = single.astype("float64")
        return jaxops.pow(double - double.mean(0), 2) + jnp.exp(single)

    with jax.enable_x64(True):
        assert_same(function, uniform(4, 8, dtype="float16"), tolerance=2e-3)


def long_chain(x):
    for _ in range(12):
        x = jnp.sin(clip(x) ** 1.25)
    return x


def many_inputs(*xs):
    return sum(jaxops.pow(x, 2) for x in xs)


@pytest.mark.parametrize(("function", "count"), [(long_chain, 1), (many_inputs, 20)])
def test_a_large_region_is_split(function, count):
    args = [uniform(8, seed=seed) for seed in range(count)]
    launches = jaxops.explain(jaxops.fuse(function), *args).forward
    assert 1 < len(launches) <= 6
    assert all(len(launch.reads) <= 12 for launch in launches)
    assert "the rest would not fit in one kernel" in launches[0].notes
    assert_same(function, *args)


@pytest.mark.emulated
def test_one_kernel_sums_over_every_choice_of_axes():
    choices = [axes for n in range(4) for axes in itertools.combinations(range(3), n)]

    def function(x):
        y = x**1.5
        return [y.sum(axes) for axes in choices], y.mean((0, 2), keepdims=True)

    assert len(regions(function, uniform(3, 4, 5))) == 1
    assert_same(function, uniform(3, 4, 5))


VIEWS = {
    "two broadcasts of one array": lambda x, v: jaxops.pow(x, v[:, None]) * v[None, :],
    "an outer product": lambda x, v: jaxops.pow(v[:, None], v),
    "a reshape that moves elements": lambda x, v: jaxops.pow(x.reshape(2, 8), 3).reshape(4, 4) + v,
    "a reshape that transposes": lambda x, v: jaxops.pow(lax.reshape(x, (4, 4), (1, 0)), v),
    "a reshaped broadcast": lambda x, v: jnp.broadcast_to(v, (4, 4)).reshape(16) ** x.ravel(),
    "a squeezed broadcast": lambda x, v: x ** jnp.broadcast_to(v[:, None], (1, 4, 4)).squeeze(0),
    "a summed broadcast": lambda x, v: (jnp.broadcast_to(v, (3, 4)) ** 1.5).sum(0),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_keep_their_meaning(name):
    assert_same(VIEWS[name], uniform(4, 4), uniform(4))


def test_another_librarys_primitive_is_not_taken_for_jaxs():
    namesake = Primitive("exp")
    namesake.def_abstract_eval(lambda x: x)
    assert regions(lambda x: namesake.bind(x) ** 1.5, X) == ["pow"]


def test_none_of_the_users_text_reaches_a_kernel():
    def function(x):
        return jax.nn.relu(x) ** 1.5

    function.__name__ = function.__qualname__ = "TELLTALE"

    def outer(x, **options):
        with jax.named_scope("TELLTALE"):
            return jax.jit(function)(x) + 1

    def step(x):
        return with_gradients(lambda x: jaxops.fuse(outer)(x, TELLTALE="TELLTALE"))(x)

    lines = hlo.lower(step, X).as_text().splitlines()
    calls = [line for line in lines if "stablehlo.custom_call" in line]
    assert len(calls) == 2
    assert all("__global__" in call for call in calls)
    assert not any(word in call for call in calls for word in ("TELLTALE", "test_regions", "relu"))


def chain(x, count):
    for _ in range(count // 2):
        x = clip(jnp.sin(x))
    return x


def with_barriers(x, count):
    results = []
    for _ in range(count // 4):
        x = jnp.sin(x**1.5).T + x
        results.append(x)
    return results


def of_constants(x, count):
    constant = jnp.float32(1)
    for _ in range(count // 4):
        constant = jnp.sin(constant) * constant
        x = (x**constant).T
    return x


def of_views(x, count):
    for _ in range(count // 2):
        x = x.reshape(4, 16).reshape(8, 8)
    return x**1.5


def of_layers(x, count):
    """12 and 120 layers, each with a norm, a split and a product."""
    for _ in range(count * 12 // 100):
        first, second = jnp.split(jax.nn.standardize(x) @ jnp.ones((8, 16)), 2, -1)
        x = x + jax.nn.gelu(first) * second**1.5
    return x


def lines_run_tracing(function, count):
    with without_programs():
        return lines_run(lambda: jax.eval_shape(jaxops.fuse(lambda x: function(x, count)), X))


@pytest.mark.parametrize("function", [chain, with_barriers, of_constants, of_views, of_layers])
@pytest.mark.slow
def test_tracing_does_work_in_proportion_to_the_function(function):
    lines_run_tracing(function, 100)  # Fills the caches.
    assert lines_run_tracing(function, 1000) < 12 * lines_run_tracing(function, 100)


def test_a_long_expression_of_constants_keeps_its_value():
    def function(x):
        constant = jnp.ones(8)
        for _ in range(40):
            constant = jnp.cos(constant)
        return x**constant

    assert_same(function, uniform(8), under=forward_only)
