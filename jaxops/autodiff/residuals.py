"""What a region's forward pass saves. Its derivative recomputes the rest from the inputs."""

from collections.abc import Callable, Collection, Container, Iterator, Sequence
from math import prod

from jaxops.ir.types import DType, bits
from jaxops.jaxpr import flat
from jaxops.jaxpr.flat import Equation, Var
from jaxops.lowering.fusion import Direction
from jaxops.translate.operator import MASK, OperatorFusion
from jaxops.translate.primitives import Kind, is_a


def statistics(
    tangents: Sequence[Var], known: Sequence[Equation], is_small: Callable[[Var], bool]
) -> list[Var]:
    """The small results of reductions that the tangents need.

    One that meets a large array is saved as it meets it. Then both passes use the very same
    number, and the derivative has no work to do on it.
    """

    totals: set[Var] = set()
    derived: set[Var] = set()
    for equation in known:
        if is_a(equation, Kind.REDUCTION) and not equation.is_alias:
            totals.update(filter(is_small, equation.outputs))
        elif any(var in totals or var in derived for var in equation.inputs):
            derived.update(filter(is_small, equation.outputs))

    saved = set(totals)
    for equation in flat.needed(tangents, totals):
        if not all(map(is_small, (*equation.inputs, *equation.outputs))):
            saved.update(var.origin for var in equation.inputs if var in derived)
    return list(_reached(tangents, saved))


def masks(known: Sequence[Equation]) -> dict[Var, DType]:
    """The operators' masks. Only a kernel with no reduction can write one."""
    if any(is_a(each, Kind.REDUCTION) and not each.is_alias for each in known):
        return {}
    return {
        equation.outputs[-1]: fusion.function.mask_type
        for equation in known
        if isinstance(fusion := equation.params.get("fusion"), OperatorFusion)
        and fusion.function.mask_type is not None
        and fusion.direction is Direction.FORWARD
        and fusion.wanted[-1].number == MASK
    }


def narrowed(known: Sequence[Equation], private: Container[Var]) -> dict[Var, DType]:
    """The narrower casts of inputs that nothing else keeps, and their slices. XLA saves those."""
    found: dict[Var, DType] = {}
    for each in (x for x in known if x.inputs):
        before, after = flat.before_reshapes(each.inputs[0]), each.outputs[0]
        is_cast = each.name == "convert_element_type" and before in private
        is_narrower = is_cast and bits(after.aval.dtype) < bits(before.aval.dtype)
        if is_narrower or (before in found and is_a(each, Kind.SLICE)):
            found.update((var, var.aval.dtype) for var in each.outputs)
    return found


def fewer_bytes(
    tangents: Sequence[Var], saved: Collection[Var], offers: dict[Var, DType]
) -> list[Var]:
    """Those of the offers, each in the type it would be kept in, that spare larger inputs."""

    def size(chosen: Sequence[Var]) -> int:
        given = {*saved, *chosen}
        read = {*tangents, *(var for each in flat.needed(tangents, given) for var in each.inputs)}
        kept = (var for var in read if var in given or not (var.producer or var.value is not None))
        return sum(_elements(var) * bits(offers.get(var, var.aval.dtype)) for var in kept)

    chosen: list[Var] = []
    for var in offers:
        chosen = min(chosen, [*chosen, var], key=size)
    return list(_reached(tangents, min(chosen, list(offers), key=size), saved))


def _elements(var: Var) -> int:
    return prod(n if isinstance(n, int) else 2**10 for n in var.aval.shape)  # Or symbolic.


def _reached(
    targets: Sequence[Var], stops: Collection[Var], more: Collection[Var] = ()
) -> Iterator[Var]:
    equations = flat.needed(targets, {*stops, *more})
    read = dict.fromkeys([*(var for each in equations for var in each.inputs), *targets])
    return (var for var in read if var in stops)
