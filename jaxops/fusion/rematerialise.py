"""Cheap operations that a region does again, so as to read less than their results."""

import contextlib
from collections.abc import Sequence

from jaxops.fusion.fusible import FusibleOp, FusibleOps, footprint
from jaxops.fusion.profit import Readers
from jaxops.fusion.region import Region
from jaxops.fusion.storage import has_gradient
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.types import DIFFERENTIABLE
from jaxops.jaxpr import compat
from jaxops.jaxpr.flat import Equation, Var

MOST_TO_NARROWER = 3  # Operations.
MOST_FROM_INDICES = 16  # Instructions.


class Rematerialiser:
    """
    Attributes:
        from_indices: For each mask or the like, the operations that make it from iotas and from
            smaller arrays of integers. No kernel ever writes one.
        left_to_xla: The operations that no kernel holds, so far.
    """

    def __init__(self, ops: FusibleOps) -> None:
        self.from_indices: dict[Equation | None, set[FusibleOp]] = {}
        self.left_to_xla: dict[Equation | None, FusibleOp] = {}
        of_integers: set[Equation | None] = set()

        def is_of_integers(var: Var) -> bool:
            is_given = var.producer not in ops and var.aval.dtype not in DIFFERENTIABLE
            return is_given or var.producer in of_integers

        for equation, op in ops.items():
            sources = {var: read.source for var, read in op.reads.items()}
            if not op.is_plain or not all(map(is_of_integers, sources.values())):
                continue
            of_integers.add(equation)
            whole = [source.producer for var, source in sources.items() if op.is_whole(var)]
            if all(maker in self.from_indices for maker in whole):
                chain = {op}.union(*(self.from_indices[maker] for maker in whole))
                if sum(max(each.cost, 1) for each in chain) <= MOST_FROM_INDICES:
                    self.from_indices[equation] = chain

    def widened(self, region: Region, readers: Readers) -> Region:
        own = {op.equation for op in region.ops}
        repeated: set[FusibleOp] = set()
        read = (x for (op, var), x in region.operands.items() if var not in op.fetches)
        for var, placed in (each for each in dict.fromkeys(read) if not each.placed.windows):
            is_whole = region.is_whole(placed)
            if var.producer in self.from_indices and (is_whole or len(var.long_axes) > 1):
                repeated |= self.from_indices[var.producer]
            elif is_whole:
                repeated.update(self._to_narrower(var, own, readers))
        varying = region.like.aval.manual_axis_type
        if repeated := {
            op for op in repeated.difference(region.ops) if op.footprint[-1] == varying
        }:
            with contextlib.suppress(UnsupportedError):
                first = sorted(repeated, key=lambda op: op.equation.position)
                wider = Region([*first, *region.ops])
                wider.repeated, wider.is_full = len(repeated), region.is_full
                return wider
        return region

    def _to_narrower(self, var: Var, own: set[Equation], readers: Readers) -> Sequence[FusibleOp]:
        """Otherwise XLA would write out, say, its float32 copy of a bfloat16 array.

        But if that has another gradient too, the two must add up before they are rounded.
        """
        chain: list[FusibleOp] = []
        source = var
        for _ in range(MOST_TO_NARROWER):
            maker = self.left_to_xla.get(source.producer)
            if not maker or maker.reduced or maker.cost > 2 or maker.footprint != footprint(var):
                break
            large = [read for each, read in maker.reads.items() if maker.is_whole(each)]
            if len(large) != 1 or compat.rule_body(maker.equation.eqn):
                break
            others = {x for _, x in readers.of[source]} - own - {each.equation for each in chain}
            if any(map(has_gradient, others)):
                break
            chain.append(maker)
            source = large[0].source
            if source.aval.dtype.itemsize < var.aval.dtype.itemsize:
                return chain
        return []
