"""One call of a function: its Python has run, and its arrays are still to be computed.

The function gets the caller's own objects, so whatever it does to them has happened. What is left
is the tracers that it returned or stored. Those become the outputs of its jaxpr.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from math import inf
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Literal, get_opaque_trace_state

from jaxops.api import holders, objects
from jaxops.api.arguments import Arguments
from jaxops.api.objects import Contents, Place
from jaxops.ir.domain import is_large
from jaxops.jaxpr import compat

# How many references are followed before the whole process is searched instead. The second keeps
# that in proportion to the tracing, where an equation takes as long as about 100 references.
NEARBY, NEARBY_AN_EQUATION = 2**12, 2**6


class Pending:
    """Stands where a tracer stood, until the array is there."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __repr__(self) -> str:
        return "<an array that jaxops.fuse has not computed>"

    def __jax_array__(self) -> NoReturn:
        raise TypeError(
            "jaxops.fuse has not computed this array. If a custom rule closes over it, pass it to "
            "that function as an argument. If the call that stored it failed, store it again."
        )


class Recording:
    """Of `call(tracers)`, which gets a tracer for each of the inputs of `arguments`. Where such a
    tracer is left, its input takes its place.

    Attributes:
        jaxpr: From `operands` to the arrays that are pending. It has no constants.
        operands: All the arrays that the call read, and then the inputs.
        stored: Where it left arrays.
        error: What the call raised. The jaxpr then has what it did until then.
    """

    def __init__(self, arguments: Arguments, call: Callable[[list[Any]], Any]) -> None:
        self.error: BaseException | None = None
        self._result: list[Any] = []
        self.stored: list[Place] = []
        self._outputs: dict[Any, Pending] = {}
        self._repeated: list[Any] = []

        with arguments.lock:
            closed = self._trace(arguments, call)
            jaxpr, self.operands = closed.jaxpr, [*closed.consts, *arguments.inputs]
            self._known = dict(zip(jaxpr.invars, arguments.inputs, strict=True))
            self._search([self._result, *arguments.parts], len(jaxpr.eqns) + len(self.operands))
        invars = [*jaxpr.constvars, *jaxpr.invars]
        if self._result and compat.is_staging():
            self._hand_on(dict(zip(map(id, self.operands), invars, strict=True)))
        # The cost model must see that two cotangents may come back. A `jit` would make a copy.
        outvars = [*self._outputs, *self._repeated * compat.is_staging()]
        self.jaxpr = compat.as_closed(jaxpr.replace(constvars=[], invars=invars, outvars=outvars))

    def _hand_on(self, operands: dict[int, Any]) -> None:
        """A large operand that is returned too becomes an output. Its cotangent then comes back
        through the function's own backward kernel, which adds it to the other."""

        def stand_in(x: Any) -> Any:
            is_traced = id(x) in operands and isinstance(x, jax.core.Tracer)
            if not (is_traced and isinstance(x.aval, ShapedArray) and is_large(x.shape)):
                return x
            return self._outputs.setdefault(operands[id(x)], Pending(len(self._outputs)))

        self._result[0] = objects.mapped(stand_in, self._result[0])
        self.stored = [each for each in self.stored if each[0] is not self._result]
        self.stored.append((self._result, {0: self._result[0]}))

    def _search(self, roots: list[Any], size: int) -> None:
        near = holders.nearby(roots, NEARBY + NEARBY_AN_EQUATION * size)
        for places, longest in (near, objects.LONG), (holders.anywhere(self._tracers, roots), inf):
            while not self._tracers.are_gone and (place := next(places, None)):
                self._detach(*place, longest)

    def _trace(self, arguments: Arguments, call: Callable[[list[Any]], Any]) -> Any:
        outer, checks = get_opaque_trace_state(), jax.check_tracer_leaks.value

        def traced(*tracers: Any) -> None:
            self._tracers = compat.Tracers(tracers, arguments.names())
            try:
                with jax.check_tracer_leaks(checks), compat.hidden_from_nnx(outer):
                    self._result.append(call(list(tracers)))
            except BaseException as error:
                self.error = error
            self._tracers.close()

        # JAX's errors then name the user's function.
        fn: Any = arguments.parts[0]
        functools.update_wrapper(traced, fn if inspect.isroutine(fn) else fn.__call__, updated=())
        traced.__signature__ = inspect.Signature(_ANY)  # type: ignore[attr-defined]
        with jax.check_tracer_leaks(False):
            return jax.make_jaxpr(traced)(*arguments.inputs)

    def _detach(self, holder: Any, held: Contents, longest: float) -> None:
        """Takes the tracers out of an object, and out of this list of its contents."""
        for key, value in held.items():
            if any(map(self._tracers.__contains__, objects.within_tuples([value], longest))):
                new = objects.mapped(self._stand_in, value)
                with contextlib.suppress(AttributeError):  # JAX reports the tracer if it is used.
                    objects.put(holder, key, new)
                    self.stored.append((holder, {key: new}))
                    held[key] = new

    def _stand_in(self, x: Any) -> Any:
        if x not in self._tracers or isinstance(x.aval, jax.ref.AbstractRef):
            return x
        atom = compat.Tracers.atom_of(x)
        if type(atom) is Literal:
            return jnp.asarray(atom.val)
        if atom in self._known:
            return self._known[atom]
        if atom in self._tracers.constants:
            return jnp.asarray(self._tracers.constants[atom])
        if atom in self._outputs:
            self._repeated.append(atom)
        return self._outputs.setdefault(atom, Pending(len(self._outputs)))

    def finish(self, arrays: Sequence[Any]) -> Any:
        """Puts the outputs of the jaxpr in their places, and ends as the call did."""
        mine = dict(zip(map(id, self._outputs.values()), arrays, strict=False))
        for holder, held in self.stored:
            for key, value in held.items():
                objects.replace(
                    holder, key, value, objects.mapped(lambda x: mine.get(id(x), x), value)
                )
        if self.error:
            try:
                raise self.error
            finally:
                self.error = None  # Its traceback leads back here.
        return self._result[0]


_ANY = [inspect.Parameter("arguments", inspect.Parameter.VAR_POSITIONAL)]
