"""Each thing that jaxops relies on, and that JAX or Flax might change without notice."""

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import get_opaque_trace_state

from jaxops.jaxpr import compat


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
