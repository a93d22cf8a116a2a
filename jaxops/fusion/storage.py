"""Which of a function's arrays XLA stores. It makes the others inside the kernels that use them.

Where that is in doubt an array counts as merged, which tells against a kernel of ours beside it.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from math import prod
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxops.fusion import products
from jaxops.fusion.loops.unrolling import is_unrolled
from jaxops.ir.domain import is_large
from jaxops.jaxpr import compat, flat
from jaxops.jaxpr.flat import Equation, Var
from jaxops.translate.primitives import Kind, Stores, is_a, rule_of

LONGEST_MERGED_REDUCTION = 16  # XLA does a shorter one inside the kernel that uses it.
# Making a value again is dear if that reads so many times its bytes. A bias counts for nothing.
DEAR, NEGLIGIBLE = 1.25, 1 / 8

# The shape and the type of an array at an end of a body, which XLA merges with the body's caller.
End = tuple[tuple[int, ...], Any]
Reader = Equation | None  # None is the function's caller.


class Storage:
    """Values that share their memory, as a reshape and its operand do, are one *array*.

    Attributes:
        stores: What each equation has in memory.
        readers: Those of each array.
        stored: The arrays that are in memory.
        with_cotangent: Those whose makers take their cotangents from memory.
        with_gradient: Each array with a reader that leaves its gradient in memory, or has none.
        depths: For each equation, the most kernels that merge with nothing on a path to it.
        epilogues: The arrays that a product makes on the way, from its result.
        second_products: The sums of two products' results. The second product does those.
    """

    def __init__(self, function: flat.Flat, merged: Container[End]) -> None:
        self.stores = {each: _stores(each) for each in function.equations}
        self._arrays: dict[Var, Var] = {}
        self._stopped: set[Var] = set()  # Those through which no gradient reaches their array.
        self._differentiated: set[Var] = set()  # The arrays that some gradient reaches.
        self._find_arrays(function)
        equations = [x for x in function.equations if not self.is_alias(x)]

        self.readers: dict[Var, list[Reader]] = defaultdict(list)
        self.stored = {x for x in function.inputs if _end_of(x.aval) not in merged}
        self.with_cotangent, self.with_gradient = set(self.stored), set[tuple[Var, Reader]]()
        self.depths: dict[Reader, int] = defaultdict(int)
        for var in function.outputs:
            self._read(var, None, Stores.NOTHING if _end_of(var.aval) in merged else Stores.ALL)
        for equation in equations:
            self._mark(equation)

        self.epilogues, self.second_products = set[Var](), list[Equation]()
        self._mark_by_neighbours(equations)

    def array(self, var: Var) -> Var:
        return self._arrays.get(var.origin, var.origin)

    def is_alias(self, equation: Equation) -> bool:
        return not self._arrays.keys().isdisjoint(equation.outputs)

    def is_stored(self, var: Var) -> bool:
        return self.array(var) in self.stored

    def has_no_gradient(self, var: Var) -> bool:
        """Whether none can come back to it from its readers."""
        return self.array(var) not in self._differentiated

    def is_long_lived(self, array: Var) -> bool:
        """Whether it is read both before and after a kernel that merges with nothing."""
        return len({self.depths[x] for x in self.readers[array] if x}) > 1

    def merged_ends(self, equation: Equation) -> frozenset[End]:
        """Those of its bodies. XLA slices a scan's inputs, and stacks its results, on the way."""
        arrays = *equation.inputs, *equation.outputs
        if equation.name == "scan":
            body = equation.params["jaxpr"]
            pairs = zip(arrays, map(_end_of, (*body.in_avals, *body.out_avals)), strict=True)
            return frozenset(inner for var, inner in pairs if _end_of(var.aval) != inner)
        return frozenset(_end_of(x.aval) for x in arrays if not self.is_stored(x))

    def merges_beside(self, equation: Equation) -> bool:
        """Whether XLA would store some large operand or result only for a kernel of ours."""
        arrays = map(self.array, (*equation.inputs, *equation.outputs))
        return any(x not in self.stored and is_large_array(x) for x in arrays)

    def _find_arrays(self, function: flat.Flat) -> None:
        readers, returned = defaultdict(list), {var.origin for var in function.outputs}
        for equation in function.equations:
            for var in equation.inputs:
                readers[var.origin].append(equation)
        for equation in function.equations:
            is_same = self.stores[equation] is Stores.ALIAS
            if is_a(equation, Kind.TRANSPOSE):
                is_alone = (
                    len(readers[source := equation.inputs[0]]) == 1 and source not in returned
                )
                is_same = products.fold(equation, is_alone, readers[equation.outputs[0]])
            pairs = zip(equation.inputs, equation.outputs, strict=True) if is_same else ()
            for before, after in (each for each in pairs if not _is_broadcast(each[0])):
                self._arrays[after] = self.array(before)
                if not has_gradient(equation) or before.origin in self._stopped:
                    self._stopped.add(after)

    def _read(self, var: Var, reader: Reader, stores: Stores) -> None:
        array, stores = self.array(var), Stores.NOTHING if _is_broadcast(var) else stores
        self.readers[array].append(reader)
        if Stores.OPERANDS in stores:
            self.stored.add(array)
        if sends := has_gradient(reader) and var.origin not in self._stopped:
            self._differentiated.add(array)
        if Stores.GRADIENTS in stores or not sends:
            self.with_gradient.add((array, reader))

    def _mark(self, equation: Equation) -> None:
        stores = self.stores[equation]
        for k, var in enumerate(equation.inputs):
            is_folded = var in self._arrays and is_a(var.producer, Kind.TRANSPOSE)
            is_copied = is_a(equation, Kind.PRODUCT) and not (
                is_folded or products.suits(equation, k)
            )
            self._read(var, equation, Stores.NOTHING if is_copied else stores)
        if Stores.RESULTS in stores:
            self.stored.update(equation.outputs)
        if Stores.COTANGENTS in stores:
            self.with_cotangent.update(equation.outputs)
        before = (self.depths[self.array(var).producer] for var in equation.inputs)
        self.depths[equation] = max(before, default=0) + (Stores.OPERANDS in stores)

    def _mark_by_neighbours(self, equations: Iterable[Equation]) -> None:
        """XLA also stores what a product can make on the way, and what it would otherwise have to
        make again from more than one array, after a kernel that merges with nothing."""
        sources: dict[Var, set[Var]] = {}
        for each in (x for x in equations if x.outputs):
            operands = list(map(self.array, each.inputs))
            if self._ends_product(each, operands):
                self.stored.update(each.outputs, filter(self.is_long_lived, operands))
                self.epilogues.update(each.outputs)
            if self._narrows_totals(each, operands):
                self.stored.difference_update(operands)
                self.stored.update(each.outputs)
            read = {y for x in operands for y in ([x] if x in self.stored else sources.get(x, ()))}
            for var in each.outputs:
                size = bytes_of(var)
                sources[var] = {x for x in read if bytes_of(x) >= NEGLIGIBLE * size}
                is_dear = sum(min(bytes_of(x), size) for x in sources[var]) > DEAR * size
                if is_dear and self.is_long_lived(var):
                    self.stored.add(var)

    def _narrows_totals(self, equation: Equation, operands: Sequence[Var]) -> bool:
        """A reduction stores its results in the type to which they are cast."""
        is_cast = equation.eqn.primitive is lax.convert_element_type_p
        if not is_cast or not is_a(operands[0].producer, Kind.REDUCTION):
            return False
        return operands[0] in self.stored and len(self.readers[operands[0]]) == 1

    def _ends_product(self, equation: Equation, operands: Sequence[Var]) -> bool:
        """A product can add a stored array or a bias to its result, and clip that from below."""
        size = bytes_of(equation.outputs[0])
        ends = [
            x
            for x in operands
            if x in self.epilogues or (is_a(x.producer, Kind.PRODUCT) and x in self.stored)
            if len(self.readers[x]) == 1 and bytes_of(x) == size
        ]
        others = [x for x in operands if x not in ends and x.value is None]
        if not ends or equation.eqn.primitive is not lax.add_p:
            inner = (x.primitive for x in flat.nested(equation.eqn) if not flat.any_body(x))
            return bool(ends) and not others and list(inner) == [lax.max_p]
        if len(ends) == 2:
            self.second_products.append(equation)
            self.with_cotangent.update(equation.outputs)
        return all(x in self.stored or self.is_long_lived(x) or bytes_of(x) < size for x in others)


def bytes_of(var: Var) -> int:
    """A symbolic extent counts as 1."""
    shape, dtype = _end_of(var.aval)
    return prod(n if isinstance(n, int) else 1 for n in shape) * getattr(dtype, "itemsize", 0)


def is_large_array(var: Var) -> bool:
    return is_large(_end_of(var.aval)[0])


def has_gradient(reader: Reader) -> bool:
    if reader is None or reader.is_ordered:  # A ref may carry it on.
        return True
    dtypes = (_end_of(var.aval)[1] for var in reader.outputs)
    is_float = any(x is not None and jax.dtypes.issubdtype(x, np.inexact) for x in dtypes)
    return is_float and reader.name != "stop_gradient"


def _end_of(aval: Any) -> End:
    """A token has neither."""
    return getattr(aval, "shape", ()), getattr(aval, "dtype", None)


def _is_broadcast(var: Var) -> bool:
    return var is not var.origin and var.elements != var.origin.elements


def _is_merged_reduction(equation: Equation) -> bool:
    """XLA can also reduce rows of any length inside the kernel that normalises their totals."""
    terms, totals = equation.inputs[0], equation.outputs[0]
    is_of_rows = not set(terms.long_axes[-1:]).isdisjoint(equation.params.get("axes", ()))
    is_short = bytes_of(terms) <= LONGEST_MERGED_REDUCTION * bytes_of(totals)
    return is_short or (is_of_rows and is_large(totals.aval.shape))


def _stores(equation: Equation) -> Stores:
    eqn, rule = equation.eqn, rule_of(equation.eqn)
    if rule.kind is Kind.REDUCTION:
        return Stores.NOTHING if _is_merged_reduction(equation) else Stores.RESULTS
    if compat.name_of(eqn) == "checkpoint" or ("fusion" in eqn.params and rule.emit is None):
        return Stores.ALL
    is_inlined = eqn.primitive.name in ("jit", "shard_map") or eqn.params.get("branches_platforms")
    if is_inlined or compat.rule_body(eqn) is not None:
        _, *body = flat.nested(eqn)
        is_opaque = any(rule_of(inner).stores is Stores.ALL for inner in body)
        return Stores.ALL if is_opaque else Stores.NOTHING
    transposes = rule.kind is Kind.RESHAPE and eqn.params.get("dimensions") is not None
    if eqn.primitive is lax.sort_p:
        transposes = eqn.params["dimension"] != equation.inputs[0].aval.ndim - 1
    if rule.stores is Stores.RESULTS and prod(equation.inputs[1].aval.shape[:-1]) == 1:
        return Stores.NOTHING  # A scatter to one place, which XLA merges as it does a slice.
    is_with_vector = rule.kind is Kind.PRODUCT and not products.is_of_matrices(equation)
    return Stores.NOTHING if transposes or is_with_vector or is_unrolled(eqn) else rule.stores
