"""The body of a `scan` or a `while` equation, on the user's own shapes."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jaxops.fusion.fusible import FusibleOps
from jaxops.fusion.loops import counters, rules
from jaxops.fusion.loops.expansions import flatten
from jaxops.fusion.loops.unrolling import unstacked
from jaxops.ir.loop import Role, Yield
from jaxops.ir.types import BOOL, INTEGERS
from jaxops.ir.views import Margins
from jaxops.jaxpr import flat
from jaxops.jaxpr.flat import Equation, Var
from jaxops.translate import limits
from jaxops.translate.primitives import Kind, is_a
from jaxops.translate.step import Wanted

_FOLDED = Kind.ELEMENTWISE | Kind.MOVEMENT | Kind.IOTA


class Body:
    """
    Attributes:
        arguments: One for each of the equation's operands.
        roles: Of what a step reads.
        results: One for each of the equation's.
        margins: Around the part of a scanned array that is read.
    """

    def __init__(self, equation: Equation) -> None:
        self.equation, self.margins = equation, dict[Var, Margins]()
        self.goes_on: Var | None = None
        if equation.name == "scan":
            self.arguments, outputs, _ = flatten(equation.params["jaxpr"])
        else:
            self.arguments, (*outputs, self.goes_on), _ = flatten(_with_its_test(equation.eqn))
        end, count = unstacked(equation.eqn, self.arguments, outputs)
        self.nexts = dict(zip(self.arguments[end - count : end], outputs[:count], strict=True))
        self.results = [Wanted(Yield.LAST, var) for var in self.nexts]
        self.results += [Wanted(Yield.STACKED, var) for var in outputs[count:]]
        self.roles = dict.fromkeys(self.arguments, Role.FIXED)
        self.roles |= dict.fromkeys(self.nexts, Role.CARRIED)
        self.roles |= dict.fromkeys(self.arguments[end:], Role.SCANNED)

    def is_unchanged(self, j: int) -> bool:
        """Whether this result is a carry that is only passed on."""
        kind, carry, *_ = self.results[j]
        value = self.nexts[carry] if kind is Yield.LAST else None
        while value and value.producer and value.producer.eqn.primitive is lax.copy_p:
            value = value.producer.inputs[0]
        return value is carry

    @property
    def yields(self) -> list[Var]:
        stacked = (var for kind, var, *_ in self.results if kind is Yield.STACKED)
        return [*self.nexts.values(), *stacked, *filter(None, [self.goes_on])]

    @property
    def equations(self) -> list[Equation]:
        return flat.needed(self.yields, self.roles)


class OutermostBody(Body):
    """Its fixed inputs are worked out from the arguments before the loop.

    Attributes:
        parts: The inputs that are parts of an array, each with that and the way to take it.
        buffers: By their numbers, the results that are a stack put into an array, each with that
            array and the way to put it there.
        orders: For the stacks of either kind, the order in which that array has their axes.
    """

    def __init__(self, equation: Equation) -> None:
        super().__init__(equation)
        self.parts: dict[Var, tuple[Var, Callable[[Array], Array]]] = {}
        self.buffers: dict[int, tuple[Var, Callable[[Array, Array], Array]]] = {}
        self.orders: dict[Var, Sequence[int]] = {}
        self._scanned: dict[Hashable, Var] = {}
        self.roles = {var: role for var, role in self.roles.items() if role is not Role.FIXED}
        # A backward rule must see each step's cotangent.
        self._changing = set(self.roles)
        for each in self.equations:
            if not self._changing.isdisjoint(each.inputs) or rules.has_backward_rule(each.eqn):
                self._changing.update(each.outputs)
        if not self.goes_on:
            self._follow(counters.Counters(equation, self.arguments, dict(self.nexts)))
        self.roles = dict.fromkeys(self._hoisted(), Role.FIXED) | self.roles

    def _follow(self, counted: counters.Counters) -> None:
        equations = self.equations
        for each in filter(counters.is_read, equations):
            if each.inputs[0] not in self._changing and (track := counted.track(each)):
                self._scan(each, track)
        uses = Counter([*self.yields, *(var for x in equations for var in x.inputs)])
        for j, (carry, written) in enumerate(dict(self.nexts).items()):
            store, update = written.producer, counters.update_of(written.producer)
            if not (store and update and store.inputs[0] is carry):
                continue
            reads = [x for x in equations if carry in x.inputs and x is not store]
            is_private = uses[written] == 1 and uses[carry] == len(reads) + 1
            if is_private and (track := counted.track(store)) and abs(track.places.step) == 1:
                self._stack(
                    j, update, track, {x: counters.is_read(x) and counted.track(x) for x in reads}
                )

    def _scan(self, read: Equation, track: counters.Track) -> None:
        """A second read of the same window is a copy of the first."""
        (var,) = read.outputs
        if (first := self._scanned.setdefault((read.inputs[0], track, var.aval), var)) is not var:
            copy = read.eqn.replace(primitive=lax.copy_p, params={}, invars=[*read.eqn.outvars])
            read.eqn, read.inputs = copy, [first]
            return
        self.roles[var], self.orders[var] = Role.SCANNED, track.order(var)
        margins = self.margins[var] = track.margins(read.inputs[0])
        self.parts[var] = read.inputs[0], partial(track.read_all, like=var, margins=margins)

    def _stack(
        self, j: int, update: Var, writes: counters.Track, reads: dict[Equation, Any]
    ) -> None:
        """What it reads of its own recent stores become carries."""
        carry, reverse = self.results[j].value, self.equation.params["reverse"]
        lags = {x: track.lag_behind(writes, reverse) for x, track in reads.items() if track}
        if len(lags) < len(reads) or None in lags.values():
            return
        del self.nexts[carry], self.roles[carry]
        self.results[j] = Wanted(Yield.STACKED, update, margins=writes.margins(carry))
        self.buffers[j] = carry, writes.write_all
        self.orders[update] = writes.order(update)
        for read, lag in lags.items():
            if not lag:
                self._scan(read, reads[read])
                continue
            (var,), places = read.outputs, reads[read].places[:: -1 if reverse else 1]
            chain = [var, *(Var(var.aval) for _ in range(lag - 1))]
            for each, following, place in zip(chain, [*chain[1:], update], places, strict=False):
                self.roles[each], self.nexts[each] = Role.CARRIED, following
                self.parts[each] = carry, partial(reads[read].read, place=place, like=each)

    def _hoisted(self) -> list[Var]:
        """An element that takes no step must get no gradient from an infinite derivative, so a
        `while` hoists only what it has to. Indices that the compiler can fold stay too."""
        invariant = [x for x in self.equations if self._changing.isdisjoint(x.outputs)]
        ops, folded = FusibleOps([x for x in invariant if not x.is_alias]), set[Var]()
        for each in (x for x in invariant if is_a(x, _FOLDED) and all(map(_is_index, x.outputs))):
            if all(var in folded or ops.is_constant(var) for var in each.inputs):
                folded.update(each.outputs)
        fixed, pending, seen = [], self.yields, set()
        while pending:
            var = pending.pop().origin
            if var in seen or var in self.roles or var in folded or ops.is_constant(var):
                continue
            seen.add(var)
            op = var.producer and ops.get(var.producer)
            if var.producer and (var in self._changing or (self.goes_on and op and op.is_plain)):
                pending += var.producer.inputs
            else:
                fixed.append(var)
        return fixed


def is_choice(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "cond" and not eqn.params.get("branches_platforms")


def _is_index(var: Var) -> bool:
    is_small = isinstance(var.elements, int) and var.elements <= limits.UNROLLED
    return is_small and var.aval.dtype in (BOOL, *INTEGERS)


def _with_its_test(eqn: JaxprEqn) -> Any:
    """The jaxpr from a `while`'s operands to the next carries, and whether to take that step."""
    test, step, first = (eqn.params[key] for key in ("cond_jaxpr", "body_jaxpr", "cond_nconsts"))
    second = first + eqn.params["body_nconsts"]

    def both(*args: Array) -> list[Array]:
        goes_on = jaxpr_as_fun(test)(*args[:first], *args[second:])
        return [*jaxpr_as_fun(step)(*args[first:]), *goes_on]

    return jax.make_jaxpr(both)(*test.in_avals[:first], *step.in_avals)
