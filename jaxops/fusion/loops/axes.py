"""Which axes of a body's arrays are the same, provided that it is elementwise."""

from collections.abc import Iterable, Sequence

from jaxops.core.passes import Implementation, UnsupportedError
from jaxops.fusion import factors, flat, limits, sources
from jaxops.fusion.factors import Factor, Placing
from jaxops.fusion.flat import Equation, Var
from jaxops.fusion.loops import rules
from jaxops.fusion.loops.body import Body, flatten, is_choice
from jaxops.fusion.members import Members, kind_of
from jaxops.fusion.translate import check_type


class BodyAxes:
    """It raises `UnsupportedError` unless the body is elementwise.

    Attributes:
        implementations: Those of the operators in it.
    """

    def __init__(self, body: Body) -> None:
        self._placings: dict[Var, Placing] = {}
        self.implementations: set[Implementation] = set()
        for var in (*body.roles, *body.yields):
            check_type(var.aval)
        self._add(flat.needed(body.yields, body.roles))
        self._unify(body.nexts, body.nexts.values())
        for var in body.nexts:
            if body.goes_on:  # Its batch lies along the first axes of each carry.
                factors.unify(self.placing(body.goes_on), self.placing(var))
        # Results of one kind share a kernel, even if they never meet.
        by_kind = {kind_of(var): var for _, var, _ in body.results}
        for _, var, _ in body.results:
            if set(self.dimensions(var)).isdisjoint(self.dimensions(by_kind[kind_of(var)])):
                self._unify([var], [by_kind[kind_of(var)]])

    def placing(self, var: Var) -> Placing:
        if var not in self._placings:
            self._placings[var] = factors.fresh(var.aval.shape)
        return self._placings[var]

    def dimensions(self, var: Var) -> list[Factor]:
        own = factors.finest(self.placing(var))
        if len(set(own)) < len(own):
            raise UnsupportedError("its body uses one array along two different axes")
        return own

    def _unify(self, firsts: Iterable[Var], seconds: Iterable[Var]) -> None:
        for first, second in zip(firsts, seconds, strict=True):
            factors.unify(self.placing(first), self.placing(second))

    def _add(self, equations: Sequence[Equation]) -> int:
        """Returns their cost."""
        members = Members(each for each in equations if not each.is_view)
        self.implementations.update(*(member.implementations for member in members.values()))
        cost = sum(member.cost for member in members.values())
        for equation in equations:
            if is_choice(equation.eqn):
                cost += self._add_branches(equation)
            elif reason := _obstacle(equation, members):
                raise UnsupportedError(f"{reason}, at {sources.source_line(equation.eqn)}")
            elif equation.name == "reduce_sum":  # Over no axes.
                self._unify(equation.inputs, equation.outputs)
            else:
                factors.relate(equation, [*map(self.placing, equation.inputs + equation.outputs)])
        return cost

    def _add_branches(self, equation: Equation) -> int:
        costs = []
        for branch in map(flatten, equation.eqn.params["branches"]):
            self._unify(branch.inputs, equation.inputs[1:])
            self._unify(branch.outputs, equation.outputs)
            costs.append(self._add(branch.equations))
        if sum(costs) - min(costs) > limits.UNTAKEN_COST:
            raise UnsupportedError("it has a long branch, which only XLA can skip")
        return sum(costs)


def _obstacle(equation: Equation, members: Members) -> str | None:
    if equation.is_view or equation.name == "transpose":
        return None
    if (member := members.get(equation)) is None:
        return members.refusals.get(equation)
    if member.reduced or member.is_movement or member.has_statistics:
        return f"{equation.label} is not elementwise"
    return rules.obstacle(equation, member.gradients) if member.gradients else None
