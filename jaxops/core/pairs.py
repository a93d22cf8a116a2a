"""Two pieces of an array that alternate in memory, as in `x[..., ::2]`, move as one integer.

Apart, each would be loaded or stored one element at a time.
"""

import functools
from collections.abc import Sequence

import numpy as np

from jaxops.cuda.dims import Dims
from jaxops.cuda.dtypes import DType, spell
from jaxops.cuda.graph import Builder, Graph, Join, Load, Op, Value
from jaxops.cuda.view import View

_HEADER = "kernels/view.cuh"


def _only_in_a_kernel(*_: object) -> None:
    raise AssertionError("XLA never sees an array as large as the space")


@functools.cache
def _of_pair(dtype: DType, which: int) -> Op:
    return Op("", f"of_pair<{spell(dtype)}, {which}>({{0}})", _only_in_a_kernel, _HEADER, cost=0)


@functools.cache
def _as_pair(dtype: DType) -> Op:
    return Op("", f"as_pair<{spell(dtype)}>({{args}})", _only_in_a_kernel, _HEADER, cost=0)


def _pair_type(dtype: DType) -> DType:
    return np.dtype(f"u{2 * dtype.itemsize}")


def paired(graph: Graph) -> Graph:
    def of_pairs(view: View, dtype: DType, dims: Dims) -> tuple[View, int] | None:
        return view.of_pairs(graph.space, dtype) if dims == graph.every != 0 else None

    def load(builder: Builder, n: int, _: Sequence[Value]) -> Value | None:
        op, _args, dtype, dims = graph.nodes[n]
        if not isinstance(op, Load) or not (pair := of_pairs(op.view, dtype, dims)):
            return None
        both = builder.load(op.operand, _pair_type(dtype), dims, pair[0])
        return _of_pair(dtype, pair[1])(both, dtype=dtype)

    def store(value: Value, dtype: DType, dims: Dims) -> tuple[Value, DType, Dims]:
        views: Sequence[View] = value.node.op.views if isinstance(value.node.op, Join) else ()
        pairs: dict[View, list[Value]] = {}
        for view, piece in zip(views, value.args, strict=False):
            if pair := of_pairs(view, dtype, dims):
                pairs.setdefault(pair[0], []).append(piece)
        if not pairs or 2 * len(pairs) != len(views):
            return value, dtype, dims
        wide = _pair_type(dtype)
        pieces = {view: _as_pair(dtype)(*both, dtype=wide) for view, both in pairs.items()}
        return value.builder.join(pieces), wide, dims

    builder = Builder(graph.space)
    values = builder.copy_all(graph, load)
    return builder.finish([store(values[n], dtype, dims) for n, dtype, dims in graph.stores])
