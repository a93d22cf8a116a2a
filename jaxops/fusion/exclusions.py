"""Equations that a kernel could hold, and that XLA is known to do better with."""

from collections.abc import Collection, Sequence

from jaxops.cuda.dtypes import BOOL
from jaxops.fusion import flat
from jaxops.fusion.flat import Equation, Var
from jaxops.fusion.members import Member
from jaxops.jaxpr import compat

# The scope that a custom rule is traced in. What lies before it in a name stack is our own doing.
RULE_SCOPE = "custom_rule"

DIFFERENTIATED = "it has been differentiated already, so put fuse inside grad, around the loss"
RANDOM = "XLA does it as it draws the random bits, which are then never stored"


def differentiated(equations: Sequence[Equation], tangents: Collection[Var]) -> set[Equation]:
    """Both passes of a derivative, and all that follows from a gradient or from these tangents.

    JAX has chosen the residuals by then. XLA recomputes most of them, where a kernel would have to
    write them all. And it updates parameters in place, which a kernel cannot. A loop that only
    follows a gradient gains far more than that.
    """
    found, linear, following = set(), set(tangents), set[Var]()
    for each in equations:
        made_by = compat.transformations_of(each.eqn, since=RULE_SCOPE)
        if not linear.isdisjoint(each.inputs):
            linear.update(each.outputs)
            found.add(each)
        elif "transpose" in made_by or not following.isdisjoint(each.inputs):
            following.update(each.outputs)
            if not any(map(flat.is_loop, flat.nested(each.eqn))):
                found.add(each)
        if not made_by.isdisjoint(["jvp", "transpose"]):
            found.add(each)
    return found


def of_random_bits(equations: Sequence[Equation], members: dict[Equation, Member]) -> set[Equation]:
    """Those that draw bits, or only turn them into numbers or a mask. A dropout saves that mask."""
    found, random = set(), set[Var]()
    for each in equations:
        if member := members.get(each):
            whole = [view.source for var, view in member.views.items() if member.is_whole(var)]
            is_random = member.is_plain and bool(whole) and random.issuperset(whole)
        else:
            is_random = each.name == "random_bits"
        if is_random:
            random.update(var for var in each.outputs if var.aval.dtype != BOOL)
            found.add(each)
    return found
