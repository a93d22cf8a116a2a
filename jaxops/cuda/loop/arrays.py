"""A loop's operands and results, and what its kernel leaves for XLA to finish."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.cuda.layout import WARP, power_of_two
from jaxops.ir.domain import Dims, Shape, axes_of, ceil_div, long_dims, shape_along, size_along
from jaxops.ir.graph import Graph, Reduce
from jaxops.ir.loop import Result, Role, Yield
from jaxops.ir.types import DType, register
from jaxops.ir.views import Margins

FEWEST_LANES = 4


class Sharing(NamedTuple):
    """The innermost dimensions, along which so many lanes of a warp add up their terms."""

    dims: Dims = 0
    lanes: int = 1

    @classmethod
    def of(cls, space: Shape, time: int, sums: Iterable[Dims]) -> "Sharing":
        """Those that all these sums run over, but for any that lacks the very innermost."""
        parallel, dims = axes_of(long_dims(space) & ~(1 << time)), 0
        own = [each for each in sums if parallel and each >> parallel[-1] & 1]
        for d in reversed(parallel if own else ()):
            if not all(each >> d & 1 for each in own):
                break
            dims |= 1 << d
        lanes = min(power_of_two(2 * size_along(space, dims) - 1), WARP)
        return cls(dims, lanes) if lanes >= FEWEST_LANES else cls()

    def serves(self, summed: Dims) -> bool:
        return bool(self.dims) and not self.dims & ~summed


class Operand(NamedTuple):
    role: Role
    dtype: DType
    dims: Dims
    size: int
    margins: Margins


class Output(NamedTuple):
    kind: Yield
    source: int
    dtype: DType
    size: int
    summed: Dims
    margins: Margins


class Arrays:
    """Of a graph that is one loop.

    Attributes:
        read, written: The kernel's buffers, for the operands and for the outputs.
    """

    def __init__(self, whole: Graph) -> None:
        assert whole.loop
        self.loop, self.space = whole.loop, whole.space
        given = zip(
            self.loop.roles,
            whole.loads.values(),
            self.loop.input_sizes,
            self.loop.margins,
            strict=True,
        )
        self.operands = [Operand(role, x.dtype, x.dims, n, ends) for role, x, n, ends in given]
        self.outputs = [self._output(whole, n, dtype) for n, dtype, _ in whole.stores]
        self.sharing = Sharing.of(
            whole.space, self.loop.time.axis, (x.summed for x in self.outputs)
        )
        self.read = list(map(self._read, self.operands))
        self.written = list(map(self._written, self.outputs))

    def _output(self, whole: Graph, n: int, dtype: DType) -> Output:
        op, args, _, _ = whole.nodes[n]
        result, summed = (whole.nodes[args[0]].op, op.over) if isinstance(op, Reduce) else (op, 0)
        assert isinstance(result, Result)
        return Output(
            result.kind, result.source, dtype, self.loop.size_of(result), summed, result.margins
        )

    def _shape(self, of: Role | Yield, dims: Dims, size: int, margins: Margins) -> Shape:
        return *shape_along(self.loop.time.shape(self.space, of, margins), dims)[:-1], size

    def _read(self, operand: Operand) -> jax.ShapeDtypeStruct:
        role, dtype, dims, size, margins = operand
        return jax.ShapeDtypeStruct(self._shape(role, dims, size, margins), dtype)

    def _written(self, output: Output) -> jax.ShapeDtypeStruct:
        """The totals of lanes have time first, and their groups in place of the last dimension."""
        shape, (dims, lanes) = (
            self._shape(output.kind, -1, output.size, output.margins),
            self.sharing,
        )
        if not self.sharing.serves(output.summed):
            return jax.ShapeDtypeStruct(shape, output.dtype)
        others = list(shape_along(shape, ~dims))
        others[axes_of(dims)[-1]] = ceil_div(size_along(shape, dims), lanes)
        return jax.ShapeDtypeStruct(
            (others.pop(self.loop.time.axis), *others), register(output.dtype)
        )

    def finished(self, written: Sequence[Array]) -> list[Array]:
        return list(map(self._finished, written, self.outputs))

    def _finished(self, array: Array, output: Output) -> Array:
        """With its sums added up, and zeros in its margins."""
        time = self.loop.time.axis
        array = jnp.moveaxis(array, 0, time) if self.sharing.serves(output.summed) else array
        if axes := axes_of(output.summed):
            array = array.sum(axes, register(output.dtype), keepdims=True).astype(output.dtype)
        return output.margins.filled(array, jnp.zeros_like(array), time)
