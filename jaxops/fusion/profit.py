"""Whether a region is worth a kernel. docs/fuse.md has the rules as a table."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from jaxops.fusion.fusible import FusibleOp, FusibleOps
from jaxops.fusion.region import Region
from jaxops.ir.domain import is_large
from jaxops.ir.types import BOOL, FLOATS
from jaxops.ir.views import View, Window
from jaxops.jaxpr import compat, flat
from jaxops.jaxpr.flat import Equation, Var
from jaxops.translate.placed import Placed
from jaxops.translate.primitives import Kind, is_a, rule_of

EPILOGUE_COST = 8  # A bias, a cast and a ReLU.
NARROWEST = 4  # The fewest elements that a view may let a kernel move at a time.


class Readers:
    def __init__(self, function: flat.Flat, ops: FusibleOps) -> None:
        self.ops = ops
        # By each value's origin, the alias of it that is read, and by what. None is the caller.
        self.of: dict[Var, list[tuple[Var, Equation | None]]] = defaultdict(list)
        for equation in function.equations:
            for var in equation.inputs:
                self.of[var.origin].append((var, equation))
        for var in function.outputs:
            self.of[var.origin].append((var, None))

    def results(self, region: Region) -> dict[Var, list[Equation | None]]:
        """What the region makes for others, and for which."""
        own = {op.equation for op in region.ops}
        found = {var: [e for _, e in self.of[var] if e not in own] for var in region.made}
        return {var: others for var, others in found.items() if others}


def is_demanded(region: Region) -> bool:
    """Whether it is a kernel at any size, for an operator or a power in it."""
    implementations = {each for op in region.ops for each in op.implementations}
    is_constant = all(source.value is not None for source, _ in region.inputs)  # XLA folds it.
    if "cuda" in implementations or (not is_constant and any(x.beats_xla for x in region.ops)):
        return True
    # XLA can merge a lone operator's definition with a matrix product.
    is_alone = len(region.ops) - len(region.moves) == 1
    return None in implementations and (not is_alone or _has_parameter(region))


def is_of_large_arrays(region: Region) -> bool:
    return any(is_large(op.points.aval.shape) for op in region.ops)


def always_pays(region: Region) -> bool:
    """Whether it is a kernel whatever is differentiated, if it is not refused.

    Where two slices meet, XLA repeats the work for each part of the concatenated gradient.
    """
    return is_demanded(region) or (region.mixes_slices and is_of_large_arrays(region))


def _has_parameter(region: Region) -> bool:
    return any(
        source.aval.dtype in FLOATS and not region.is_whole(placed)
        for source, placed in region.inputs
    )


def refusal(region: Region, readers: Readers) -> str | None:
    """Why XLA would run the region as fast under any transformation, unless it might not."""
    if len(region.moves) == len(region.ops):
        return "it only moves elements, which XLA does on the way"
    if region.moves and _is_narrow(region, readers):
        return f"a kernel would have to move fewer than {NARROWEST} elements at a time"
    if is_demanded(region):
        return None
    if not region.has_statistics:
        if not is_of_large_arrays(region):
            return "its arrays are small"
        if any(op.rule.kind is Kind.PICK for op in region.ops):
            return "XLA reads only the elements that it picks"
        if not _has_parameter(region) and not region.mixes_slices:
            return "XLA makes one pass of it each way too"
        is_unrolled = any(region.copies(placed) > 1 for _, placed in region.inputs)
        if (
            region.cost <= EPILOGUE_COST
            and not is_unrolled
            and any(is_a(flat.before_reshapes(x).producer, Kind.PRODUCT) for x, _ in region.inputs)
        ):
            return "XLA can do it at the end of the product before it"
    # A copy costs about as many passes as each reduction along rows, after the first, saves.
    moves = _moves_beside(region, readers)
    if sum(moves.values()) > max(_reductions_along_rows(region) - 1, 0):
        return f"XLA merges it with the {next(iter(moves)).name} beside it, which a kernel cannot"
    return None


def _is_narrow(region: Region, readers: Readers) -> bool:
    space = region.space.shape
    is_flipped = any(op.rule.kind is Kind.REVERSAL for op in region.moves)

    def is_narrow(var: Var, placed: Placed) -> bool:
        unrolled = (Window(d, n, 1) for d, n in enumerate(placed.shape) if n != space[d])
        view = View((*placed.windows, *unrolled), 0, placed.order)
        view, _ = view.of_pairs(space, var.aval.dtype) or (view, 0)
        return bool(view) and view.grain(space) < NARROWEST

    arrays = [*region.inputs, *((var, region.made[var]) for var in readers.results(region))]
    last = [n for n in space if n != 1][-1:]
    return (is_flipped and any(n % NARROWEST for n in last)) or any(
        is_narrow(var, placed) for var, placed in arrays if region.is_whole(placed)
    )


def _reductions_along_rows(region: Region) -> int:
    def is_along_rows(op: FusibleOp) -> bool:
        axes = op.points.long_axes
        return axes[-1] in op.reduced and axes == sorted(axes, key=op.reduced.__contains__)

    whole = [each for each in region.ops if each.points.elements == region.like.elements]
    return region.has_statistics * sum(map(is_along_rows, whole))


def _moves_beside(region: Region, readers: Readers) -> dict[Equation, float]:
    """For each whole array that the region reads or writes, the equation that would make XLA copy
    it, where with no kernel in the way XLA merges it. Each has that array's size,
    as a multiple of the smallest."""

    def is_move(other: Equation | None) -> bool:
        if other is None or other in readers.ops:
            return False
        if not is_a(other, Kind.RESHAPE):
            return rule_of(other.eqn).is_merged
        after = (each for _, each in readers.of[other.outputs[0]])
        is_fed = other.inputs[0].origin.producer in readers.ops
        return is_fed and any(each in readers.ops for each in after)

    sides: list[tuple[Var, Sequence[Equation | None]]] = [
        *((var, [var.origin.producer]) for var, placed in region.inputs if region.is_whole(placed)),
        *(
            each
            for each in readers.results(region).items()
            if region.is_whole(region.made[each[0]])
        ),
    ]
    least = max(min((var.aval.dtype.itemsize for var, _ in sides), default=0), 2)
    moves = ((next(filter(is_move, others), None), var) for var, others in sides)
    return {move: var.aval.dtype.itemsize / least for move, var in moves if move}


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


def of_random_bits(equations: Sequence[Equation], ops: dict[Equation, FusibleOp]) -> set[Equation]:
    """Those that draw bits, or only turn them into numbers or a mask. A dropout saves that mask."""
    found, random = set(), set[Var]()
    for each in equations:
        if op := ops.get(each):
            whole = [read.source for var, read in op.reads.items() if op.is_whole(var)]
            is_random = op.is_plain and bool(whole) and random.issuperset(whole)
        else:
            is_random = each.name == "random_bits"
        if is_random:
            random.update(var for var in each.outputs if var.aval.dtype != BOOL)
            found.add(each)
    return found
