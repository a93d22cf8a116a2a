"""What a kernel would change at each operand and result of a region, given what XLA stores."""

from collections.abc import Collection, Container, Iterable, Set
from statistics import fmean

from jax import lax

from jaxops.fusion import products
from jaxops.fusion.fusible import FusibleOp
from jaxops.fusion.region import Operand, Region
from jaxops.fusion.storage import Reader, Storage, bytes_of, has_gradient
from jaxops.ir.domain import is_large
from jaxops.ir.types import BOOL, FLOATS, HALVES
from jaxops.jaxpr.flat import Equation, Var
from jaxops.lowering.cost import ENTRY_BYTES, SHARE, TERMS_SHARE, WRITING_AFRESH, Allowance, Border
from jaxops.lowering.scatter import is_sparse
from jaxops.translate.indexing import points_of
from jaxops.translate.primitives import Kind, Stores, is_a

# The operands that later readers take from a region, as if it had made them, and those readers.
Passed = dict[Var, set[Reader]]


class Borders:
    """Those of one function's regions. `drawn` are its equations that make random numbers."""

    def __init__(self, storage: Storage, drawn: Container[Reader]) -> None:
        self.storage, self._drawn = storage, drawn
        convolved = [bytes_of(x.outputs[0]) for x in storage.stores if products.is_convolution(x)]
        self._convolved = fmean(convolved or [0])
        made = (x for x in storage.stored if x.producer and None not in storage.readers[x])
        self._made = sum(map(bytes_of, made))
        points = (points_of(x) for x in storage.stores if is_a(x, Kind.INDEXING))
        self._indexing = sum(is_large(x.aval.shape) for x in points) or 1

    def of(
        self, region: Region, results: Collection[Var], passed: Passed, spared: Container[Var] = ()
    ) -> list[Border]:
        """Of its operands, its results, and then the operands that it passes on."""
        own = {op.equation for op in region.ops}
        fetched = {region.operands[op, var] for op in region.ops for var in op.fetches}

        def of_input(x: Operand) -> Border:
            """An index is not counted, nor is its sort."""
            passed_to = passed.get(x.source, ())
            if x.placed.use:
                is_passed = region.passable.get(x.source) == x
                return self._of_table(region, x, passed_to if is_passed else ())
            if x in fetched:
                return Border()
            border = self._of_operand(x.source, own, passed_to, spared)
            return border._replace(is_gradient_merged=True) if x == postponed else border

        postponed = self._postponed(region, results)
        found = list(map(of_input, region.inputs))
        found += [self._of_result(var, self._readers(var) - own) for var in results]
        if region.has(Kind.SCATTER):  # XLA shares that kernel with nothing.
            found = [border._replace(is_free=False) for border in found]
        for border in map(self._of_result, passed, passed.values()):
            found.append(Border(border.beside, is_gradient_merged=border.is_gradient_merged))
        return found

    def passed_on(self, region: Region, done: Set[Equation]) -> Passed:
        """The later readers' gradients then come back through the region's backward kernel, which
        adds them to its own as XLA's would. A product can do that by itself."""
        found: Passed = {}
        if region.has(Kind.SCATTER) and not (region.has(Kind.GATHER) or region.has_statistics):
            return found  # Its backward pass is XLA's.
        for var in region.passable:
            later = self._readers(var) - done
            sends = any(has_gradient(x) and not is_a(x, Kind.PRODUCT) for x in later)
            if sends and var is var.origin and var.aval.dtype in FLOATS:
                found[var] = later
        return found

    def private(self, region: Region) -> list[Var]:
        """The arrays that it may overwrite, since nothing else needs them."""
        own = {op.equation for op in region.ops}
        arrays = (self.storage.array(x.source) for x in region.inputs if region.is_whole(x.placed))
        return [x for x in dict.fromkeys(arrays) if self._is_private(x, own)]

    def order_of(self, var: Var) -> list[int] | None:
        """If only a product reads it, and XLA would transpose it for that, the order of its axes in
        which a kernel had better write it."""
        reader, *others = self.storage.readers.get(var) or [None]
        if others or var in self.storage.stored or not reader or var not in reader.inputs:
            return None
        is_product = is_a(reader, Kind.PRODUCT)
        return products.suitable_order(reader, reader.inputs.index(var)) if is_product else None

    def merged_start(self, region: Region) -> set[FusibleOp]:
        """The operations that lead from a merged operand to an array that XLA stores in any case.
        The rest of the region does better without them."""
        is_stored, wanted, start = self.storage.is_stored, set[Var](), set()
        merged = {x for x, placed in region.inputs if region.is_whole(placed) and not is_stored(x)}
        for op in region.ops:
            if any(read.source in merged for read in op.reads.values()):
                for var in op.equation.outputs:
                    is_end = region.is_whole(region.made[var]) and is_stored(var)
                    (wanted if is_end else merged).add(var)
        for op in reversed(region.ops):
            if not wanted.isdisjoint(op.equation.outputs):
                start.add(op)
                wanted.update(read.source for read in op.reads.values())
        return start

    def convolutions(self, arrays: Iterable[Var]) -> float:
        """The bytes that the function's mean one writes, over those of the largest of these."""
        return self._convolved / max(1, *map(bytes_of, arrays))

    def allowance(self, region: Region) -> Allowance:
        """A step also has a tie's share of all that the function makes, and of the cotangents of
        that. Its gathers and scatters divide it."""
        if not (ops := [op for op in region.ops if op.contends]):
            return Allowance()
        own = max(max(ENTRY_BYTES * op.entries, TERMS_SHARE * bytes_of(op.points)) for op in ops)
        shared = SHARE * 2 * self._made / self._indexing
        return Allowance(own / region.like.elements, (own + shared) / region.like.elements)

    def _readers(self, var: Var) -> set[Reader]:
        return set(self.storage.readers[self.storage.array(var)])

    def _is_private(self, array: Var, own: Set[Equation]) -> bool:
        return _writes_afresh(array.producer) and self._readers(array) <= own

    def _ends_a_kernel(self, array: Var) -> bool:
        """Whether one of XLA's elementwise kernels stores it, which could go on from there."""
        is_elementwise = is_a(array.producer, Kind.ELEMENTWISE)
        return is_elementwise and array not in self.storage.epilogues

    def _waits(self, array: Var) -> bool:
        """Whether it outlives a layer, so that its gradient has to as well."""
        return array in self.storage.stored and self.storage.is_long_lived(array)

    def _postponed(self, region: Region, results: Iterable[Var]) -> Operand | None:
        """The one whole operand of a region that only reduces, if a small one comes from further
        on. A kernel makes both gradients at once, and the large one then waits, unless it takes
        its operand's place. XLA can make that last, from small cotangents."""
        storage = self.storage

        def depth(x: Operand) -> int:
            return storage.depths[storage.array(x.source).producer]

        whole = [x for x in region.inputs if region.is_whole(x.placed)]
        is_reduced = not any(region.is_whole(region.made[var]) for var in results)
        if len(whole) != 1 or not is_reduced or self.private(region):
            return None
        floats = (x for x in region.inputs if x.source.aval.dtype in FLOATS)
        moving = (x for x in floats if not storage.has_no_gradient(x.source))
        return whole[0] if any(depth(x) > depth(whole[0]) for x in moving) else None

    def _of_operand(
        self, var: Var, own: Set[Equation], passed_to: Container[Reader], spared: Container[Var]
    ) -> Border:
        storage, array = self.storage, self.storage.array(var)
        others = [x for x in storage.readers[array] if x not in own]
        # XLA adds the gradients of these to the region's. A product can do that as it writes.
        adding = [x for x in others if x not in passed_to]
        merging = [x for x in adding if (array, x) not in storage.with_gradient]
        joins_product = any(is_a(x, Kind.PRODUCT) and x not in merging for x in adding)
        is_taken = array in storage.with_cotangent and not merging
        beside = merging[0] if array in storage.with_cotangent and merging else array.producer

        border = self._border(array, beside, is_taken or joins_product or self._waits(array))
        inside = [x for x in storage.readers[array] if x in own]
        is_shared = self._merge(inside, others) or self._ends_a_kernel(array)
        is_private = self._is_private(array, own)
        maker = array.producer if is_private and is_a(array.producer, Kind.PRODUCT) else None
        narrow = products.factor_type(maker) if maker else None
        made = (y for x in inside if x for y in x.outputs)
        return border._replace(
            is_free=is_shared,
            has_epilogue=not storage.epilogues.isdisjoint(made),
            is_private=is_private,
            is_spared=array in spared,
            has_other_readers=bool(others),
            gradient_type=narrow,
        )

    def _of_table(self, region: Region, table: Operand, passed_to: Container[Reader]) -> Border:
        """XLA may make a gather's elements without their table, and scatter their gradient into
        another of that table's. It scatters into a base in place, once the terms are made."""
        use, array = table.placed.use, self.storage.array(table.source)
        assert use is not None
        size, points = bytes_of(array), bytes_of(points_of(use))
        if is_a(use, Kind.SCATTER):
            reads = sum(self.storage.array(x.source) is array for x in region.inputs)
            is_copied = reads > 1 and size > points
            return Border(use.label, is_copied, is_copied)

        others = (x for x in self.storage.readers[array] if x is not use and x not in passed_to)
        adds = any(has_gradient(x) and not is_a(x, Kind.PRODUCT) for x in others)
        narrow = None if table.source in use.inputs else use.outputs[0].aval.dtype
        is_apart = narrow is not None or is_sparse(size, points) or not adds
        border = self._border(array, array.producer, is_apart)._replace(gradient_type=narrow)
        if array.producer:
            return border._replace(excess=max(1 - points / size, 0))
        # The caller may have cast it. Only a gradient gains enough to risk storing that.
        return border._replace(is_merged=size > points and array.aval.dtype in HALVES)

    def _of_result(self, var: Var, others: Container[Reader]) -> Border:
        if self.order_of(var):
            return Border(is_private=True)
        storage, array = self.storage, self.storage.array(var)

        def stores_cotangent(reader: Reader) -> bool:
            is_stream = self._waits(array) and reader and reader.eqn.primitive is lax.add_p
            return bool(is_stream) or (array, reader) in storage.with_gradient

        readers = [x for x in storage.readers[array] if x in others]
        merging = [x for x in readers if not stores_cotangent(x)]
        # XLA adds up several cotangents as it reads them, unless a product does as it writes.
        senders = [x for x in readers if has_gradient(x) and not is_a(x, Kind.PRODUCT)]
        merging += senders[1:]
        border = self._border(array, next(iter([*merging, *readers]), None), not merging)
        is_copied = readers.count(None) > 1  # XLA writes the copy on the way, and reads nothing.
        is_free = is_copied or array in storage.epilogues or self._merge([array.producer], readers)
        return border._replace(is_free=is_free, is_private=any(map(_writes_afresh, readers)))

    def _merge(self, inside: Iterable[Reader], outside: Iterable[Reader]) -> bool:
        """Whether XLA may put one of each in a kernel, which then moves their array only once."""
        storage = self.storage
        depths = {storage.depths[x] for x in inside}
        merging = (x for x in outside if x and Stores.OPERANDS not in storage.stores[x])
        return any(storage.depths[x] in depths for x in merging)

    def _border(self, array: Var, beside: Reader, stores_gradient: bool) -> Border:
        is_merged = array not in self.storage.stored and array.value is None
        is_saved = array.producer in self._drawn and array.aval.dtype == BOOL  # A dropout's mask.
        name = beside.label if beside else "caller"
        return Border(name, is_merged, is_merged and not is_saved, not stores_gradient)


def _writes_afresh(equation: Reader) -> bool:
    return equation is not None and equation.name in WRITING_AFRESH
