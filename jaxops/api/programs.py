"""Runs a recorded jaxpr. Equal jaxprs share one rewritten and compiled program."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.backend import register_backend_cache
from jax.extend.core import jaxpr_as_fun

from jaxops.fusion import bodies, rewrite
from jaxops.jaxpr import compat, flat, sources
from jaxops.jaxpr.fingerprint import Fingerprint, IncomparableError, fingerprint
from jaxops.translate.region import as_dead_code

CAPACITY = 2**10  # Programs.
PATIENCE = 10  # A function's layers differ in a few ways, and the steps of a loop in many.

# For `jit` to find when it traces. A program that kept its first jaxpr would keep all that the
# jaxpr refers to.
_JAXPR: ContextVar[Any] = ContextVar("jaxpr")


@functools.lru_cache(CAPACITY)
def _cell(*key: Hashable) -> list[Any]:
    """A list that is empty the first time."""
    return []


register_backend_cache(_cell, "jaxops.fuse")  # For jax.clear_caches.


def run(closed: Any, operands: Sequence[Any], constants: tuple[int, ...]) -> Sequence[Any]:
    """`constants` are the operands that XLA would fold into the program."""
    if not closed.jaxpr.outvars and not closed.jaxpr.effects:
        return []
    is_evaluating = compat.is_evaluating()
    key = _key(closed, is_evaluating)
    if key is None:  # It runs operation by operation, and JAX finds each of those compiled.
        return rewrite.run(closed, *map(_as_array, operands), constants=constants)

    # What a user's rule reads may have changed by the next trace.
    trace = weakref.ref(compat.current_trace()) if key.has_users_rule else None
    donated = _donated(closed.jaxpr, operands) if is_evaluating else ()
    cell = _cell(
        key, closed.jaxpr.debug_info.func_src_info, constants, donated, is_evaluating, trace
    )
    if (program := next(iter(cell), None)) is None:
        program = _Program(constants, donated, is_evaluating)
        # It holds the constants of those bodies, and must not outlive them.
        cell[:] = program, *(weakref.ref(body(), lambda _: cell.clear()) for body in key.bodies)
        if not compat.is_staging():
            _warn_if_unsettled(closed.jaxpr, key)
    return program(closed, operands, shows=not key.bodies)


def _key(closed: Any, is_evaluating: bool) -> Fingerprint | None:
    eqns, is_staging = closed.jaxpr.eqns, compat.is_staging()
    # JAX would differentiate a `jit` with x64 off, whatever the function had switched on.
    if not is_evaluating and any(map(flat.needs_x64, eqns)):
        return None
    if not is_staging and any(any(eqn.params.get("devices", ())) for eqn in eqns):
        return None  # In a `jit`, a `device_put` would move nothing.
    with contextlib.suppress(IncomparableError):
        key = fingerprint(closed, rules=not is_evaluating)
        return key if is_staging or not key.has_users_rule else None
    return None


class _Program:
    """It stands for any jaxpr with one fingerprint, and finds the current one when it traces."""

    def __init__(
        self, constants: tuple[int, ...], donated: tuple[int, ...], is_evaluated: bool
    ) -> None:
        def fused(*operands: Any) -> list[Any]:
            closed = bodies.without_rules(_JAXPR.get()) if is_evaluated else _JAXPR.get()
            return rewrite.run(closed, *operands, constants=constants)

        self._fused = jax.jit(fused, donate_argnums=donated)
        self._unfused = as_dead_code(lambda *operands: jaxpr_as_fun(_JAXPR.get())(*operands))

    def __call__(self, closed: Any, operands: Sequence[Any], shows: bool) -> Sequence[Any]:
        """With `shows` it may keep the jaxpr's own equations, for `checkify` to see."""
        jaxpr, token = closed.jaxpr, _JAXPR.set(closed)
        try:
            # It is written into its caller, where a lowering can see which arrays are spent. And
            # XLA's choices depend on where calls begin. `jit`'s own inlining would give every
            # equation the caller's source line.
            if compat.is_staging():
                return jaxpr_as_fun(self._fused.trace(*operands).jaxpr)(*map(_as_array, operands))
            if shows and compat.is_linearizing() and not jaxpr.effects:
                self._unfused(*operands)  # The derivative of a `jit` drops the dead code in it.
            return self._fused(*operands)
        finally:
            _JAXPR.reset(token)


def _as_array(x: Any) -> Any:
    return x if isinstance(x, jax.Array | jax.Ref) else jnp.asarray(x)


def _donated(jaxpr: Any, operands: Sequence[Any]) -> tuple[int, ...]:
    """The operands that the function gives to a `jit` for good."""
    given = {
        id(atom)
        for eqn in jaxpr.eqns
        for atom, is_donated in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
        if is_donated
    }
    return tuple(
        i
        for i, var in enumerate(jaxpr.invars)
        if id(var) in given and sum(x is operands[i] for x in operands) == 1
    )


def _warn_if_unsettled(jaxpr: Any, key: Fingerprint) -> None:
    """Once, when a function has been compiled many times for operands of the same types."""
    earlier = _cell(jaxpr.debug_info.func_src_info, key.interface[0])
    if len(earlier) < PATIENCE:
        earlier.append(list(map(hash, key.equations)))
        if len(earlier) == PATIENCE:
            steps = zip(jaxpr.eqns, *earlier[-2:], strict=False)
            eqn = next((eqn for eqn, before, now in steps if before != now), None)
            place = f", first in {eqn.primitive} at {sources.source_line(eqn)}" if eqn else ""
            warnings.warn(
                f"jaxops.fuse compiles {jaxpr.debug_info.func_name} again and again, since its "
                f"operations keep changing{place}. If that has a Python number that changes, make "
                "it an array with jnp.asarray. If it has a new function, make that only once.",
                stacklevel=5,
            )
