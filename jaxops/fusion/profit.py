"""Which regions may be worth a kernel. `lowering/cost.py` judges those, once their use is known."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from jaxops.fusion.borders import Borders
from jaxops.fusion.fusible import FusibleOp, FusibleOps
from jaxops.fusion.region import Region
from jaxops.fusion.storage import bytes_of
from jaxops.ir.domain import is_large
from jaxops.ir.types import BOOL, FLOATS
from jaxops.ir.views import View, Window
from jaxops.jaxpr import compat, flat
from jaxops.jaxpr.flat import Equation, Var
from jaxops.lowering import cost
from jaxops.lowering.cost import Cost
from jaxops.translate.placed import Placed
from jaxops.translate.primitives import Kind

LONGEST_STEP = 8  # Times the bytes of its forward pass, in XLA.
PICKED = "XLA reads only the elements that it picks"
UNCONTENDED = "XLA does it as fast, whatever the indices"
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
        made = (var for op in region.ops[region.repeated :] for var in op.equation.outputs)
        found = {var: [e for _, e in self.of[var] if e not in own] for var in made}
        return {var: others for var, others in found.items() if others}


def is_demanded(region: Region) -> bool:
    """Whether it is a kernel at any size, for an operator in it."""
    operators = [op for op in region.ops if op.implementations]
    implementations = {each for op in operators for each in op.implementations}
    is_constant = all(source.value is not None for source, _ in region.inputs)  # XLA folds it.
    if "cuda" in implementations or (not is_constant and any(x.beats_xla for x in operators)):
        return True
    # XLA can merge a lone operator's definition with a matrix product.
    is_alone = len(region.ops) - len(region.moves) == 1
    return None in implementations and (not is_alone or _has_parameter(region))


def is_of_large_arrays(region: Region) -> bool:
    return any(is_large(op.points.aval.shape) for op in region.ops)


def saves_work(region: Region) -> bool:
    """Whether a kernel is faster than XLA's even on the same bytes.

    Where two slices meet, XLA repeats the work for each part of the concatenated gradient.
    """
    is_faster = any(op.beats_xla or op.contends for op in region.ops)
    return region.has_statistics or region.mixes_slices or is_faster


def _has_parameter(region: Region) -> bool:
    return any(
        source.aval.dtype in FLOATS and not region.is_whole(placed)
        for source, placed in region.inputs
    )


def refusal(region: Region, readers: Readers) -> str | None:
    """Why XLA would run the region as fast under any transformation, unless it might not."""
    if len(region.moves) == len(region.ops):
        return "it only moves elements, which XLA does on the way"
    if region.has_views and _is_narrow(region, readers):
        return f"a kernel would have to move fewer than {NARROWEST} elements at a time"
    if is_demanded(region) or region.has_statistics or any(op.contends for op in region.ops):
        return None
    if not is_of_large_arrays(region):
        return "its arrays are small"
    if region.has(Kind.PICK):
        return PICKED
    if not saves_work(region) and not _has_parameter(region):
        return "XLA makes one pass of it each way too"
    return None


def lost_at_borders(region: Region, readers: Readers, borders: Borders) -> str | None:
    """The cost of its forward pass, if that keeps so much that no backward pass could make up for
    it. XLA then gets the very equations that were written."""
    results = readers.results(region)
    arrays = [*(source for source, _ in region.inputs), *results]
    sizes = [var.elements * var.aval.dtype.itemsize for var in arrays]
    if is_demanded(region) or not all(isinstance(n, int) for n in sizes):
        return None
    at_borders = cost.of_values(borders.of(region, results, {}), sizes, in_step=True)
    forward = cost.total([Cost(sum(sizes), sum(sizes)), *at_borders])
    most = _most_kept(region, results, borders.allowance(region).alone)
    return None if forward.kept <= most else str(forward)


def may_gain_backwards(region: Region, readers: Readers, borders: Borders) -> bool:
    """Whether it could scatter a gather's gradient, if XLA kept its forward pass. It must then be
    able to afford its cotangents."""
    if not any(op.contends and op.rule.kind is Kind.GATHER for op in region.ops):
        return False
    results = readers.results(region)
    ends = zip(borders.of(region, results, {})[len(region.inputs) :], results, strict=True)
    kept = sum(cost.of_gradient(border, bytes_of(var)).kept for border, var in ends)
    return kept <= _most_kept(region, results, borders.allowance(region).in_step)


def _most_kept(region: Region, results: Iterable[Var], allowance: float) -> float:
    """By any step."""
    arrays = *(source for source, _ in region.inputs), *results
    tie = Cost(moved_by_xla=LONGEST_STEP * sum(map(bytes_of, arrays))).tie
    return tie + allowance * region.like.elements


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
