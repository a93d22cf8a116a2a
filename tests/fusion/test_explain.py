"""explain."""

import dataclasses
import inspect
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from jaxops.autodiff import residuals
from tests import hlo
from tests.fusion.checks import abstract, layer, with_gradients

pytestmark = pytest.mark.usefixtures("every_power")
X, P = abstract(1000, 500), abstract(500)


def model(x, p):
    y = jaxops.pow(jaxops.clip(x, 0, 1), p)
    z = y @ x.T  # product
    w = jnp.exp(z**1.5)
    w = lax.cumsum(w) + 1  # cumsum
    return (w**0.5).sum()  # sum


def line_of(comment):
    lines, first = inspect.getsourcelines(model)
    return first + next(i for i, line in enumerate(lines) if line.endswith(f"# {comment}\n"))


def test_a_report_prints_each_kernel_and_the_residuals():
    report = jaxops.explain(jaxops.fuse(layer), X, p=P)
    assert repr(report) == str(report)
    assert re.sub(r"\S+checks\.py:\S+ \(layer\)", "HERE", str(report)).splitlines() == [
        "forward: 1 jaxops kernel, 2.0 MB moved",
        "  jaxops_fused: 2.0 MB, from HERE",
        "    does   clip, pow, sub, tanh; sum over (1,)",
        "    reads  f32[1000,500] f32[1,500]",
        "    writes f32[1000,1]",
        "    ends at reduce_sum, HERE",
        "backward: 1 jaxops kernel, 4.0 MB moved",
        "  jaxops_fused_backward: 4.0 MB, from HERE",
        "    does   gradient of clip, pow, sub, tanh; sum over (0,)",
        "    reads  f32[1000,500] f32[1,500] f32[1000,1]",
        "    writes f32[1000,500] f32[1,500]",
        "residuals: 2.0 MB",
    ]


def test_a_report_is_frozen():
    report = jaxops.explain(jaxops.fuse(layer), X, P)
    for record, field in (report, "residual_bytes"), (report.forward[0], "name"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(record, field, None)
    assert report in {jaxops.explain(jaxops.fuse(layer), X, P)}


def test_bytes_are_exact():
    report = jaxops.explain(jaxops.fuse(layer), X, P)
    x, p, y = 4 * X.size, 4 * 500, 4 * 1000
    assert report.forward[0].bytes_moved == x + p + y
    assert report.backward[0].bytes_moved == 2 * (x + p) + y
    assert report.residual_bytes == x + p


def test_a_mask_counts_as_two_bits():
    report = jaxops.explain(lambda x: jaxops.clip(x, 0, 1), X)
    assert report.forward[0].writes == ("f32[1000,500]", "u2[1000,500]")
    assert report.residual_bytes == X.size // 4


def test_it_names_what_ended_each_region_and_the_users_line():
    launches = jaxops.explain(jaxops.fuse(model), X, P).forward
    endings = [re.findall(r"ends at (\w+), (\S+?):(\d+)", each.notes[0]) for each in launches]
    assert endings == [
        [("dot_general", __file__, str(line_of("product")))],
        [("cumsum", __file__, str(line_of("cumsum")))],
        [("reduce_sum", __file__, str(line_of("sum")))],
    ]
    assert launches[0].source.startswith(f"{__file__}:{line_of('product') - 1}:")


def test_each_call_of_a_library_function_has_its_own_line():
    def twice(x):
        x = jnp.cumsum(jaxops.pow(x, 1.5), 0)
        return jnp.cumsum(jaxops.pow(x, 1.5), 0)

    first, second = jaxops.explain(jaxops.fuse(twice), X).forward
    assert first.source != second.source
    assert first.notes != second.notes


@pytest.mark.parametrize(
    "function", [model, jaxops.fuse(model), jax.checkpoint(jaxops.fuse(model))]
)
def test_it_lists_the_kernels_that_are_launched(function):
    report = jaxops.explain(function, X, P)
    names = [launch.name for launch in report.forward + report.backward]
    assert names == hlo.kernels(with_gradients(function), X, P)


def test_a_kernel_in_a_scan_is_counted_each_time():
    report = jaxops.explain(jaxops.fuse(lambda x: lax.map(lambda y: jnp.sort(y**1.5), x)), X)
    assert [launch.repeats for launch in report.forward + report.backward] == [1000, 1000]
    assert "4.0 MB moved\n  jaxops_fused: 4.0 kB, 1000 times" in str(report)


def test_it_takes_whatever_fuse_takes():
    def function(x, key, ref, *, label):
        ref[...] += 1
        return label, key, jaxops.pow(x, 2) + 1, x > 0

    args = abstract(8, dtype="int32"), jax.random.key(0), jax.new_ref(jnp.zeros(()))
    report = jaxops.explain(jaxops.fuse(function), *args, label="text")
    assert [launch.operations for launch in report.forward] == [("pow", "add", "gt")]
    assert (report.backward, report.no_gradient) == ((), None)


def test_a_function_without_a_gradient_has_a_forward_report():
    report = jaxops.explain(jaxops.fuse(lambda x: lax.while_loop(jnp.any, lambda x: x**1.5, x)), X)
    assert len(report.forward) == 1
    assert re.search("^no gradient: .*while_loop", str(report), re.MULTILINE)


def test_a_fault_of_ours_is_not_given_as_jaxs_reason(monkeypatch):
    monkeypatch.setattr(residuals, "statistics", lambda *_: {}["our fault"])
    with pytest.raises(KeyError, match="our fault"):
        jaxops.explain(jaxops.fuse(lambda x, p: layer(x, p)), X, P)


def sorting_loop(x):
    return lax.fori_loop(0, 5, lambda _, y: jnp.sort(y), x)


def with_a_rule(symbolic_zeros):
    function = jax.custom_jvp(sorting_loop)
    function.defjvp(lambda xs, ts: (function(*xs), *ts), symbolic_zeros)
    return function


HIDDEN_LOOPS = {
    "no kernel has sort": with_a_rule(False),
    "kernel has sort": with_a_rule(True),
    "which fuse cannot look into": lambda x: lax.custom_linear_solve(
        lambda y: y, x, lambda _, y: sorting_loop(y), symmetric=True
    ),
    "put fuse inside grad": jax.grad(lambda x: sorting_loop(x**2).sum()),
}


@pytest.mark.parametrize("reason", HIDDEN_LOOPS)
def test_a_loop_that_is_left_alone_is_reported_wherever_it_lies(reason):
    report = jaxops.explain(jaxops.fuse(HIDDEN_LOOPS[reason]), abstract(8))
    assert any(x.operations == ("scan",) and reason in x.reason for x in report.left_to_xla)
    assert "Nothing large" not in str(report)


def test_a_dropout_mask_takes_one_line():
    def dropping(x, key):
        kept = jax.random.bernoulli(key, 0.9, x.shape)
        return jax.nn.softmax(jnp.where(kept, x, 0))

    report = jaxops.explain(jaxops.fuse(dropping), abstract(2048, 1024), jax.random.key(0))
    (line,) = str(report).partition("left to XLA:\n")[2].splitlines()
    assert "random bits" in line


def test_the_functions_own_error_is_raised():
    with pytest.raises(TypeError, match="dot_general"):
        jaxops.explain(lambda x: x @ x, X)
