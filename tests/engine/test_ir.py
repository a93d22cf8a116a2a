"""The graph's printer and verifier, its domains, and what JAXOPS_DUMP writes."""

import hashlib
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops.cuda.device import H200
from jaxops.ir import domain, scalar
from jaxops.ir.domain import Domain
from jaxops.ir.graph import Builder, Store
from jaxops.ir.printer import show
from jaxops.ir.types import F32
from jaxops.ir.verifier import verify
from jaxops.jaxpr import flat
from jaxops.lowering.launch import Launcher
from jaxops.lowering.space import Space
from jaxops.passes import pipeline, stages
from tests import hlo

I, J, K = 1, 2, 4  # noqa: E741


def centred():
    builder = Builder((4, 8))
    x = builder.load(0, F32, I | J)
    y = scalar.SUB(x, builder.reduce(scalar.SUM, J, x))
    return builder.finish([(y, F32, I | J)])


def graph_of(function, *args):
    eqns = flat.flatten(jax.make_jaxpr(jaxops.fuse(function))(*args)).equations
    (eqn,) = (each.eqn for each in eqns if "fusion" in each.params)
    return eqn.params["fusion"].graph([x.aval for x in eqn.invars])


def test_a_graph_prints_as_a_line_for_each_node():
    assert show(centred(), centred().domain).splitlines() == [
        "kernel i=4 j=8 (parallel i, reduced j)",
        "  v0: f32[i,j] = load 0",
        "  v1: f32[i] = sum(v0) over j",
        "  v2: f32[i,j] = sub(v0, v1)",
        "  store 0: f32[i,j] = v2",
    ]


@pytest.mark.parametrize(
    ("n", "change", "rule"),
    [
        (1, {"args": (2,)}, "v1 breaks the rule: it reads only earlier nodes"),
        (2, {"args": (0, 0)}, "v1 breaks the rule: it is needed by a store"),
        (0, {"dims": K}, "v0 breaks the rule: it lies in the space"),
        (2, {"dims": I}, "v2 breaks the rule: it varies as its arguments do"),
        (1, {"dims": I | J}, "v1 breaks the rule: it removes what it runs over"),
    ],
)
def test_the_verifier_names_the_node_and_the_rule(n, change, rule):
    verify(graph := centred())
    nodes = list(graph.nodes)
    nodes[n] = nodes[n]._replace(**change)
    with pytest.raises(AssertionError, match=rule):
        verify(replace(graph, nodes=tuple(nodes)))


def test_the_tests_verify_after_each_pass(monkeypatch):
    def narrowing(graph, _):
        return replace(graph, stores=(Store(2, F32, I),))

    monkeypatch.setattr(pipeline, "PASSES", [(pipeline.Phase.KERNELS, narrowing, lambda *_: True)])
    with pytest.raises(AssertionError, match="store 0 breaks the rule"):
        pipeline.run(pipeline.Phase.KERNELS, centred(), None)


def test_a_loop_is_a_node_whose_time_is_sequential():
    def recurrence(a):
        return lax.scan(lambda h, a: (h * a, h), a[0], a)[1]

    verify(graph := graph_of(recurrence, jnp.ones((8, 64))))
    assert graph.domain == Domain(parallel=J, sequential=I)
    assert graph.loop.body.space == ()
    assert re.search(r"loop\(carried v0 <- yield 0, scanned v1\) for 8 steps\n +graph", show(graph))


def test_the_halves_of_a_split_are_unrolled():
    def swapped(x):
        a, b = jnp.split(jaxops.clip(x, 0.0, 1.0), 2, -1)
        return jnp.concatenate([b * a, a - b], -1)

    graph = graph_of(swapped, jax.ShapeDtypeStruct((2048, 2048), F32))
    assert graph.domain == Domain(parallel=I | K, unrolled=J)


def two_domains(space):
    """No node spans the space: sums over j of an (i, j) array weigh the rows of an (i, k) one."""
    builder = Builder(space)
    x, y = builder.load(0, F32, I | J), builder.load(1, F32, I | K)
    weighed = scalar.MUL(y, builder.reduce(scalar.SUM, J, scalar.MUL(x, x)))
    return builder.finish([(weighed, F32, I | K)])


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        ((2048, 1024, 1024), [Domain(parallel=I, reduced=J), Domain(parallel=I | K)]),
        ((2048, 1024, 4), [Domain(parallel=I, reduced=J), None]),
        ((2048, 4, 1024), [None, Domain(parallel=I | K)]),
    ],
)
def test_each_large_domain_gets_a_kernel(space, expected):
    assert [x.domain for x in stages.split(two_domains(space), space, H200)[1]] == expected


@pytest.mark.emulated
def test_kernels_of_different_domains_run(monkeypatch):
    monkeypatch.setattr(domain, "LARGE", 1)
    space, rng = Space((5, 24, 40), (None,) * 3), np.random.default_rng(0)
    x, y = (rng.integers(9, size=shape).astype(F32) for shape in [(5, 24, 1), (5, 1, 40)])
    run = jax.jit(lambda *xs: Launcher("jaxops_probe", H200)(two_domains(space.shape), space, xs))
    assert run.lower(x, y).as_text().count("@jaxops_kernel") == 2
    np.testing.assert_array_equal(run(x, y)[0], y * (x * x).sum(1, keepdims=True))


def test_a_dump_has_the_graph_the_plan_and_the_source_of_each_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOPS_DUMP", str(folder := tmp_path / "new" / "dump"))
    jax.clear_caches()
    step = jax.value_and_grad(lambda x: jaxops.clip(x, 0.0, 1.0).sum())
    module = hlo.lower(step, jnp.ones((3, 52))).as_text()
    sources = sorted(folder.glob("*.cu"))
    assert [x.stem[:-9] for x in sources].count("jaxops_clip_backward") == 1 and len(sources) == 2
    for source in sources:
        assert hashlib.sha256(source.read_bytes()[:-1]).hexdigest() in module
        assert source.with_suffix(".plan").read_text().startswith("Map on ")
        assert source.with_suffix(".graph").read_text().startswith("kernel i=3 j=52 (parallel i,j)")
