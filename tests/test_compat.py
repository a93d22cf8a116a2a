"""Each thing that jaxops relies on, and that JAX or Flax might change without notice."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import mlir

from jaxops import _native
from jaxops.jaxpr import compat, flat
from jaxops.jaxpr.fingerprint import fingerprint


@pytest.mark.parametrize(
    ("under", "expected"),
    [
        (lambda f: f, (True, False, False)),
        (jax.jit, (False, True, False)),
        (jax.grad, (False, False, True)),
        (lambda f: jax.jit(jax.grad(f)), (False, True, True)),
        (lambda f: jax.grad(jax.jit(f)), (False, True, False)),
        (lambda f: lambda x: jax.jit(jax.vmap(f))(x[None]), (False, True, False)),
    ],
)
def test_the_transformations_at_work_are_known(under, expected):
    seen = []

    def function(x):
        seen.append((compat.is_evaluating(), compat.is_staging(), compat.is_linearizing()))
        return x

    under(function)(jnp.float32(1))
    assert seen == [expected]


def test_a_name_stack_tells_transformations_from_scopes():
    eqns = jax.make_jaxpr(jax.grad(jax.named_scope("transpose")(jnp.sin)))(1.0).eqns
    assert [compat.transformations_of(eqns[i], "") for i in (0, -1)] == [
        {"jvp"},
        {"jvp", "transpose"},
    ]


def test_the_functions_and_the_static_arguments_of_a_rule_are_found():
    def rule(function):
        return compat.custom_rule(jax.make_jaxpr(function)(jnp.float32(1)).eqns[0])

    forward, backward, tangent = (lambda *_: None for _ in range(3))
    with_vjp, with_jvp = (
        f(lambda x, _: x, nondiff_argnums=[1]) for f in (jax.custom_vjp, jax.custom_jvp)
    )
    with_vjp.defvjp(forward, backward)
    with_jvp.defjvp(tangent)
    assert rule(lambda x: with_vjp(x, 7)) == ([forward, backward], [7])
    assert rule(lambda x: with_jvp(x, 7)) == ([tangent], [7])
    assert list(map(compat.is_jaxs_own, [*rule(jax.nn.relu)[0], tangent])) == [True, False]


@pytest.mark.parametrize(
    "function",
    [
        *(jax.nn.logsumexp, jax.nn.softplus, jax.nn.relu6, jnp.sinc),
        *(jax.scipy.special.logit, jax.scipy.special.log_ndtr, jax.scipy.special.ndtr),
        lambda x: jnp.logaddexp2(x, x),
    ],
)
def test_the_rules_of_jaxs_mathematics_are_known_as_its_own(function):
    """Which functions have one depends on the version."""
    assert not fingerprint(jax.make_jaxpr(function)(jnp.ones(3))).has_users_rule


def test_a_jit_without_shardings_has_a_marker_in_their_place():
    (eqn,) = jax.make_jaxpr(jax.jit(lambda x: x + 1))(1.0).eqns
    assert compat.is_unspecified(eqn.params["in_shardings"][0])


def test_tracers_are_known_to_be_alive_until_the_last_is_gone():
    kept, table = [], jnp.ones(2)

    def function(x):
        kept.append(tracers := compat.Tracers([x], ["x"]))
        kept.append(jax.nn.relu(x * table) + 1)
        tracers.close()

    closed = jax.make_jaxpr(function)(table)
    tracers = kept.pop(0)
    assert not tracers.are_gone and [x is kept[0] for x in tracers.survivors()] == [True]
    assert compat.Tracers.atom_of(kept.pop()) is closed.eqns[-1].outvars[0]
    assert tracers.are_gone and [x is table for x in tracers.constants.values()] == [True]


def test_nnx_does_not_see_a_hidden_trace():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    variable, outer = nnx.Variable(1), get_opaque_trace_state()

    def function():
        with compat.hidden_from_nnx(outer):
            variable.set_value(2)
        with pytest.raises(Exception, match="different trace level"):
            variable.set_value(3)

    jax.eval_shape(function)
    assert variable.get_value() == 2


def test_nnx_marks_a_module_that_is_no_pytree():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Opaque(nnx.Module, pytree=False):
        pass

    assert [compat.subclass_options(x) for x in (Opaque, nnx.Linear)] == [{"pytree": False}, {}]


@pytest.fixture(params=[False, True], ids=["plain", "high primitives"])
def either_form(request):
    flags = {"jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3"} & jax.config.values.keys()
    before = {flag: jax.config.values[flag] for flag in flags}
    for flag in flags:
        jax.config.update(flag, request.param)
    yield request.param
    for flag, value in before.items():
        jax.config.update(flag, value)


def doubling():
    function = jax.custom_vjp(lambda x: x + x)
    function.defvjp(lambda x: (x + x, x), lambda x, g: (g * x,))
    return function


def only_equation(function):
    (eqn,) = jax.make_jaxpr(function)(jnp.float32(1)).eqns
    return eqn


def test_calls_have_one_name_and_their_bodies_are_found(either_form):
    with_jvp = jax.custom_jvp(lambda x: x + x)
    with_jvp.defjvps(lambda t, *_: t + t)
    eqns = [only_equation(f) for f in (with_jvp, doubling(), jax.checkpoint(lambda x: x + x))]
    assert list(map(compat.name_of, eqns)) == ["custom_jvp_call", "custom_vjp_call", "checkpoint"]
    assert compat.rule_body(eqns[2]) is None
    bodies = *map(compat.rule_body, eqns[:2]), compat.inner_params(eqns[2])["jaxpr"]
    assert [[eqn.primitive.name for eqn in body.eqns] for body in bodies] == [["add"]] * 3


def test_the_body_of_a_checkpoint_can_be_replaced(either_form):
    old, new = (only_equation(jax.checkpoint(f)) for f in (lambda x: x + x, lambda x: x * x))
    assert flat.bind(compat.with_inner_params(old, compat.inner_params(new)), [jnp.float32(3)]) == [
        9
    ]


def test_the_residuals_of_a_custom_vjp_come_before_its_tangents(either_form):
    if either_form and jax.__version_info__ < (0, 11):
        pytest.skip("JAX cannot linearize this form yet")
    eqns = jax.make_jaxpr(jax.linearize(doubling(), jnp.float32(1))[1])(jnp.float32(1)).eqns
    assert [n for n in map(compat.residuals_of_tangent, eqns) if n is not None] == [1]


def test_a_search_is_a_call_or_has_a_definition():
    args = jnp.arange(4.0), jnp.float32(1.5)
    (eqn,) = jax.make_jaxpr(jnp.searchsorted)(*args).eqns
    found = [each(*args) for x in flat.nested(eqn) if (each := compat.definition_of(x))]
    assert found == [2] * (jax.__version_info__ >= (0, 12))


def test_a_sharding_tells_which_shard_each_device_has():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("a", "b"))
    x = jax.device_put(np.ones((2, 2)), jax.NamedSharding(mesh, jax.P("b", "a")))
    assert compat.tiles(x, 4).tolist() == [[0, 1, 0, 1], [0, 0, 1, 1]]


def test_a_lowering_is_told_of_an_export_and_can_list_devices():
    probe, seen = Primitive("probe"), []
    probe.def_abstract_eval(lambda x: x)

    def lower(ctx, x):
        listed = compat.listing_devices(ctx).module_context.axis_context.device_assignment
        seen.append((compat.is_for_export(ctx), len(listed)))
        return [x]

    mlir.register_lowering(probe, lower)
    function = jax.jit(lambda x: probe.bind(x))
    function.lower(1.0)
    jax.export.export(function)(1.0)
    assert seen == [(False, 1), (True, 1)]


def test_handlers_can_be_offered_to_xla_at_once():
    compat.register_at_once("jaxops_offered", _native.handlers())
    with pytest.raises(Exception, match=r"(?i)capsule"):
        compat.register_at_once("jaxops_refused", {"execute": 1})
