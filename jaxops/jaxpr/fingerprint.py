"""A value that is equal for jaxprs that compute the same, so that work on one serves the others."""

import dataclasses
import inspect
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive

from jaxops.jaxpr import compat

_CUSTOM = {"custom_jvp_call", "custom_vjp_call"}
# JAX makes each of these only once, so their identity is as good as their value.
_INTERNED = (
    Primitive,
    jax.Device,
    jax.P,
    jax.core.ShapedArray,
    jax.sharding.Mesh,
    jax.sharding.AbstractMesh,
)
_PLAIN = {type(None), str, bytes, int, bool}


class IncomparableError(Exception):
    """The jaxpr holds Python, such as a rule or a callback, which may read anything later."""


class Signed:
    """A parameter that knows what it computes."""

    @property
    def signature(self) -> Hashable:
        """Equal for two that give the same outputs from the same operands, whatever their
        derivatives."""
        return self


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """
    Attributes:
        equations: One part for each.
        interface: One for the inputs, and one for the outputs.
        bodies: Weak references to those that it knows only by their identity.
        has_users_rule: Whether it holds a rule that may read globals, which can change.
    """

    equations: tuple[Hashable, ...]
    interface: tuple[Hashable, Hashable]
    bodies: tuple[weakref.ref[Any], ...]
    has_users_rule: bool
    _hash: int

    def __hash__(self) -> int:
        return self._hash


def _scopes(eqn: JaxprEqn) -> Hashable:
    return eqn.source_info.name_stack


def fingerprint(
    closed: Any, rules: bool = True, source: Callable[[JaxprEqn], Hashable] = _scopes
) -> Fingerprint:
    """It raises `IncomparableError` if there is none.

    Args:
        rules: Whether the derivatives must be equal too.
        source: What counts of where an equation comes from.
    """
    jaxpr, numbers, bodies = closed.jaxpr, dict[Any, int](), list[weakref.ref[Any]]()
    users_rules: list[bool] = []
    if closed.consts:
        raise IncomparableError

    def atom(x: Any) -> Hashable:
        if type(x) is not Literal:
            return numbers.setdefault(x, len(numbers))
        if isinstance(x.val, jax.Array):
            raise IncomparableError
        return x.aval, np.asarray(x.val).tobytes()  # As numbers, 0 and -0 are equal.

    def param(x: Any, eqn: JaxprEqn) -> Hashable:
        if type(x) in _PLAIN:
            return x
        if isinstance(x, tuple | list):
            return tuple([param(each, eqn) for each in x])
        if not isinstance(x, Jaxpr | ClosedJaxpr):
            return _value(x, rules, lambda each: param(each, eqn))
        # JAX itself compiles a `jit` once for each body, and tells those apart by their identity.
        if (body := _of_body(x, rules)) is None and eqn.primitive.name != "jit":
            raise IncomparableError
        bodies.extend(body.bodies if body else [weakref.ref(x)])
        users_rules.append(bool(body and body.has_users_rule))
        return body or bodies[-1]

    def rule(eqn: JaxprEqn) -> Any:
        functions, static = compat.custom_rule(eqn)
        if not all(map(compat.is_jaxs_own, functions)):
            users_rules.append(True)
            if not all(
                inspect.isfunction(f) and not (f.__closure__ or f.__defaults__) for f in functions
            ):
                raise IncomparableError
        return (
            [(f.__code__, id(f.__globals__)) for f in functions],
            static,
            eqn.params["symbolic_zeros"],
        )

    def equation(eqn: JaxprEqn) -> Hashable:
        # A reducer's function is in its jaxpr too, and a policy matters only to derivatives.
        ignored = {"computation", *([] if rules else ["policy"])}
        params = {key: x for key, x in eqn.params.items() if key not in ignored}
        if eqn.primitive.name in _CUSTOM:
            params = {"body": params["call_jaxpr"], "rule": rules and rule(eqn)}
        # One tuple, since the garbage collector's work grows with the number of those that last.
        values = [each for key, x in params.items() for each in (key, param(x, eqn))]
        return eqn.primitive, eqn.ctx, source(eqn), *map(atom, eqn.invars + eqn.outvars), *values

    inputs = tuple([(atom(var), var.aval) for var in (*jaxpr.constvars, *jaxpr.invars)])
    equations = tuple(map(equation, jaxpr.eqns))
    interface = inputs, tuple(map(atom, jaxpr.outvars))
    return Fingerprint(
        equations, interface, tuple(bodies), any(users_rules), hash((equations, interface))
    )


def _value(x: Any, rules: bool, param: Callable[[Any], Hashable]) -> Any:
    """Of a parameter that is neither a sequence nor a jaxpr."""
    if isinstance(x, float | complex | np.generic):
        return type(x), repr(x)
    if isinstance(x, _INTERNED) or compat.is_unspecified(x) or _is_global(x):
        return x
    if isinstance(x, Signed):
        x = x if rules else x.signature
    elif dataclasses.is_dataclass(x) and type(x).__hash__ is not object.__hash__:
        return type(x), *(param(getattr(x, field.name)) for field in dataclasses.fields(x))
    elif isinstance(x, dict) or compat.is_high_primitive(x):
        return type(x), param(list(getattr(x, "params", x).items()))
    if inspect.isroutine(x) or type(x).__hash__ in (None, object.__hash__):
        raise IncomparableError
    return x


def _is_global(x: Any) -> bool:
    """Whether it is a class or a function that a module defines once and for all."""
    module = sys.modules.get(getattr(x, "__module__", ""))
    return getattr(module, getattr(x, "__qualname__", ""), None) is x


# JAX traces a library function once, and so its jaxpr comes again and again.
_BODIES: tuple[weakref.WeakKeyDictionary[Any, Fingerprint | None], ...] = (
    weakref.WeakKeyDictionary(),
    weakref.WeakKeyDictionary(),
)


def _of_body(body: Any, rules: bool) -> Fingerprint | None:
    known = _BODIES[rules]
    if body not in known:
        try:
            known[body] = fingerprint(compat.as_closed(body), rules)
        except IncomparableError:
            known[body] = None
    return known[body]
