"""Equations that a kernel could hold, and that XLA is known to do better with."""

from collections.abc import Collection, Sequence

from jax.extend.core import JaxprEqn

from jaxops.cuda.dtypes import BOOL
from jaxops.fusion.flat import Equation, Var
from jaxops.fusion.members import Member

# The scope that a custom rule is traced in. What lies before it in a name stack is our own doing.
RULE_SCOPE = "custom_rule"

DIFFERENTIATED = "it has been differentiated already, so put fuse inside grad, around the loss"
RANDOM = "XLA does it as it draws the random bits, which are then never stored"


def _is_under(transformation: str, eqn: JaxprEqn) -> bool:
    return f"{transformation}(" in str(eqn.source_info.name_stack).rpartition(RULE_SCOPE)[2]


def differentiated(equations: Sequence[Equation], tangents: Collection[Var]) -> set[Equation]:
    """Both passes of a derivative, and all that follows from a gradient or from these tangents.

    JAX has chosen the residuals by then. XLA recomputes most of them, where a kernel would have to
    write them all. And it updates parameters in place, which a kernel cannot.
    """
    found, moving = set(), set(tangents)
    for each in equations:
        if _is_under("transpose", each.eqn) or not moving.isdisjoint(each.inputs):
            moving.update(each.outputs)
            found.add(each)
        elif _is_under("jvp", each.eqn):
            found.add(each)
    return found


def of_random_bits(equations: Sequence[Equation], members: dict[Equation, Member]) -> set[Equation]:
    """The members that only turn random bits into numbers or a mask. A dropout saves that mask."""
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
    return found & members.keys()
