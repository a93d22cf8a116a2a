"""The one form of a computation, from the front end to a kernel: a graph over an index space.

Each value knows the dimensions that it varies along. Every array that the graph loads or stores has
the rank of the space, with extent 1 along the others, unless a view of it says that it is longer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxops.ir.domain import Dims, Domain, Shape, long_dims, shape_along, union
from jaxops.ir.indexing import Gather, Scatter
from jaxops.ir.loop import Loop, Result
from jaxops.ir.types import RECORD, DType, register
from jaxops.ir.views import PLAIN, View


@dataclass(frozen=True, eq=False)
class Op:
    """A scalar function in two spellings, which must agree. Calling it on `Value`s records it.

    Attributes:
        name: What `explain` calls it; empty for plumbing that it leaves out.
        cuda: A C++ expression. `{0}` is the first argument, `{args}` all of them.
            `{constant[0]}` says whether the first is known while compiling, and `{exact[0]}` is a
            type that holds it exactly.
        xla: The same function of JAX arrays, which broadcast.
        header: The file in lib/ that `cuda` needs.
        cost: Roughly its instructions, by which plans and regions are sized.
        has_fast_path: Whether `cuda` has a quicker form for ordinary values, which the template
            argument `Fast` selects. `FastPath` in lib/kernels/math.cuh explains.
        positive: Whether the result is likely to be above 0: always, or if one of these arguments
            is. `{positive[0]}` passes the hint on. A wrong one costs time, and changes no result.
        decides: Whether the last bit of an argument can change the result, or its derivative, by a
            whole step.
        inexact: Whether the result may need more bits than its arguments have.
        is_product: Whether it multiplies its first argument by its last.
        approximate: A cheaper function that is a few float32 roundings further from the truth.
        beats_xla: Whether it takes far less time than XLA's, on the same bytes.
        snippet: The user's source that `cuda` needs.
    """

    name: str
    cuda: str
    xla: Callable[..., Any]
    header: str = "kernels/math.cuh"
    cost: int = 1
    has_fast_path: bool = False
    positive: bool | tuple[int, ...] = ()
    decides: bool = False
    inexact: bool = True
    is_product: bool = False
    approximate: Op | None = None
    beats_xla: bool = False
    snippet: str = ""

    def __call__(self, *args: Value, dtype: DType | None = None) -> Value:
        """The result has the first argument's type unless `dtype` says otherwise."""
        dims = union(arg.dims for arg in args)
        return args[0].builder.emit(self, args, args[0].dtype if dtype is None else dtype, dims)


@dataclass(frozen=True, eq=False)
class Reducer:
    """A way to combine many values, whose order matters only to rounding.

    Attributes:
        cuda: Its type in lib/kernels/reducer.cuh.
        xla: From an array and axes to the result, in which those axes have extent 1.
        across: The same over mesh axes.
        of_two: The same of two values.
    """

    name: str
    cuda: str
    xla: Callable[..., Any]
    across: Callable[..., Any]
    of_two: Op

    @property
    def decides(self) -> bool:
        return self.of_two.decides


def only_in_a_kernel(*_: object) -> NoReturn:
    """Stands for the XLA spelling of what a pass makes for kernels alone."""
    raise AssertionError("XLA is never given a kernel's graph")


@dataclass(frozen=True)
class Load:
    operand: int
    view: View = PLAIN


@dataclass(frozen=True)
class Constant:
    bits: bytes  # Unlike the number, they tell the zeros apart, and a NaN equals itself.


@dataclass(frozen=True)
class Iota:
    """The coordinate along the one dimension that the node varies along."""


@dataclass(frozen=True)
class Reduce:
    reducer: Reducer
    over: Dims
    across: Dims  # Those along which devices then combine their totals. Usually the same.


@dataclass(frozen=True)
class Join:
    """An array with each argument in one view of it, and zeros elsewhere. It is only stored."""

    views: tuple[View, ...]


class Node(NamedTuple):
    op: Op | Load | Constant | Iota | Reduce | Join | Gather | Scatter | Loop | Result
    args: tuple[int, ...]  # Earlier nodes, by number.
    dtype: DType  # Nominal: the value is held in `register(dtype)`, and not rounded.
    dims: Dims

    @property
    def visited(self) -> Dims:
        """The dimensions that computing it visits."""
        return self.dims | self.op.over if isinstance(self.op, Reduce | Scatter) else self.dims

    @property
    def is_indexing(self) -> bool:
        return isinstance(self.op, Gather | Scatter)

    @property
    def elementwise_args(self) -> tuple[int, ...]:
        """All but the one that may be a table."""
        return self.args[1:] if self.is_indexing else self.args

    @property
    def is_table(self) -> bool:
        return isinstance(self.op, Load | Scatter) and self.op.view.is_table

    @property
    def constant(self) -> Any:
        """Its value, if it is a constant."""
        if isinstance(self.op, Constant):
            return np.frombuffer(self.op.bits, register(self.dtype))[0]
        return None


class Store(NamedTuple):
    node: int
    dtype: DType
    dims: Dims  # The array's. It repeats the value along those that the node lacks.


class Write(NamedTuple):
    """A store, or one argument of a `Join` that is stored."""

    node: int
    dtype: DType
    dims: Dims
    view: View
    store: int


@dataclass(frozen=True)
class Graph:
    space: Shape
    nodes: tuple[Node, ...]  # Only those that a store needs.
    stores: tuple[Store, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.space, self.nodes, self.stores))

    @functools.cached_property
    def every(self) -> Dims:
        return long_dims(self.space)

    @functools.cached_property
    def domain(self) -> Domain:
        """That of a kernel that holds all of it."""
        visited = union(node.visited for node in self.nodes) | union(x.dims for x in self.stores)
        reduced = union(node.visited & ~node.dims for node in self.nodes)
        sequential = 1 << self.loop.time.axis if self.loop else 0
        windows = (each for view in self.views if not view.is_table for each in view.windows)
        windowed = union(1 << window.dimension for window in windows)
        return Domain(visited & ~reduced & ~sequential, reduced, sequential, windowed & ~self.every)

    @functools.cached_property
    def loop(self) -> Loop | None:
        return next((node.op for node in self.nodes if isinstance(node.op, Loop)), None)

    def nested(self) -> Iterator[Node]:
        """Its nodes, and those of its loops' bodies."""
        for node in self.nodes:
            yield from node.op.body.nested() if isinstance(node.op, Loop) else [node]

    @functools.cached_property
    def ops(self) -> list[Op]:
        return [node.op for node in self.nested() if isinstance(node.op, Op)]

    @functools.cached_property
    def cost(self) -> int:
        return sum(op.cost for op in self.ops)

    @functools.cached_property
    def loads(self) -> dict[int, Node]:
        """One for each operand, by its number. Others may see it through other views."""
        loads = {node.op.operand: node for node in self.nodes if isinstance(node.op, Load)}
        return dict(sorted(loads.items()))

    @functools.cached_property
    def reads(self) -> list[int]:
        """The nodes that a kernel takes from memory, point by point: the loads by their operands,
        but not those of tables, and then the gathers."""
        nodes = list(enumerate(self.nodes))
        loads = sorted((x.op.operand, n) for n, x in nodes if isinstance(x.op, Load))
        gathers = (n for n, node in nodes if isinstance(node.op, Gather))
        return [*(n for _, n in loads if not self.nodes[n].is_table), *gathers]

    @functools.cached_property
    def scatters(self) -> dict[int, Scatter]:
        return {n: node.op for n, node in enumerate(self.nodes) if isinstance(node.op, Scatter)}

    @property
    def tables(self) -> list[int]:
        return [n for n, node in enumerate(self.nodes) if node.is_table]

    def shape_of(self, n: int) -> Shape:
        """Of the array that a node is loaded from, or that a scatter makes."""
        return self.view_of(n).shape(shape_along(self.space, self.nodes[n].dims))

    @functools.cached_property
    def writes(self) -> list[Write]:
        writes = []
        for j, (n, dtype, dims) in enumerate(self.stores):
            op, args, _, _ = self.nodes[n]
            whole = [(n, self.view_of(n) if self.nodes[n].is_table else PLAIN)]
            parts = zip(args, op.views, strict=True) if isinstance(op, Join) else whole
            writes += [Write(part, dtype, dims, view, j) for part, view in parts]
        return writes

    def unchanged(self, store: int) -> int | None:
        """If this store puts each element of an operand back in its place, a load of that one."""
        operands = set()
        for n, dtype, dims, view, _ in (x for x in self.writes if x.store == store):
            op, _, *array = self.nodes[n]
            has_margins = not view.is_table and view.unsharded & self.every
            if not isinstance(op, Load) or has_margins or [op.view, *array] != [view, dtype, dims]:
                return None
            operands.add(op.operand)
        return n if len(operands) == 1 else None

    @property
    def views_read(self) -> list[View]:
        """One for each of `loads`."""
        return [node.op.view for node in self.loads.values() if isinstance(node.op, Load)]

    @functools.cached_property
    def views(self) -> list[View]:
        """Those that are not plain."""
        read = (node.op.view for node in self.nodes if isinstance(node.op, Load))
        return list(filter(None, [*read, *(write.view for write in self.writes)]))

    def view_of(self, n: int) -> View:
        """Of a load or a scatter; or of a join, the first."""
        if isinstance(op := self.nodes[n].op, Load | Scatter):
            return op.view
        return op.views[0] if isinstance(op, Join) else PLAIN

    @functools.cached_property
    def reductions(self) -> dict[int, Reduce]:
        return {n: node.op for n, node in enumerate(self.nodes) if isinstance(node.op, Reduce)}

    def descendants(self, roots: Iterable[int]) -> set[int]:
        """These nodes, and every one that is computed from them."""
        reached = set(roots)
        for n, node in enumerate(self.nodes):
            if not reached.isdisjoint(node.args):
                reached.add(n)
        return reached

    def ancestors(self, roots: Iterable[int], given: Container[int] = ()) -> set[int]:
        """These nodes, and every one that they are computed from, up to those that are given."""
        reached = set(roots)
        for n in reversed(range(len(self.nodes))):
            if n in reached and n not in given:
                reached.update(self.nodes[n].args)
        return reached

    def stages(self, barriers: Container[int]) -> list[int]:
        """For each node, the most of these reductions that lie on a path to it, itself included."""
        stages: list[int] = []
        for n, node in enumerate(self.nodes):
            stages.append(max((stages[arg] for arg in node.args), default=0) + (n in barriers))
        return stages

    def rewritten(self, rule: Replacement, space: Shape | None = None) -> Graph:
        """The graph with each node replaced by what `rule` returns for it, unless that is None.

        In another `space`, whatever varied along a dimension that now has extent 1 does not.
        """
        builder = Builder(self.space if space is None else space)
        values = builder.copy_all(self, rule)
        return builder.finish([(values[n], dtype, dims) for n, dtype, dims in self.stores])

    def pruned(self) -> Graph:
        """Without the nodes that no store needs."""
        return self.rewritten(lambda *_: None)

    def resized(self, space: Shape) -> Graph:
        return self.rewritten(lambda *_: None, space)

    def subgraph(self, stores: Sequence[Store], given: dict[int, Store]) -> Graph:
        """The part that leads from the given nodes to these stores.

        It loads each of those nodes from the array given, as the operand of that node's number.
        Views of one array share the number of the first.
        """
        numbers: dict[Hashable, int] = {}

        def rule(builder: Builder, n: int, _: Sequence[Value]) -> Value | None:
            if n not in given:
                return None
            op, (dtype, dims), view = self.nodes[n].op, given[n][1:], self.view_of(n)
            array = (op.operand, dtype, dims, view.order) if isinstance(op, Load) else n
            return builder.load(numbers.setdefault(array, n), dtype, dims, view)

        return Graph(self.space, self.nodes, tuple(stores)).rewritten(rule)


class Value(NamedTuple):
    builder: Builder
    number: int
    dtype: DType

    @property
    def node(self) -> Node:
        return self.builder.nodes[self.number]

    @property
    def dims(self) -> Dims:
        return self.node.dims

    @property
    def args(self) -> list[Value]:
        return [self.builder.value(n) for n in self.node.args]

    @property
    def is_of_table(self) -> bool:
        """Whether it varies along the axis that an index chooses along."""
        return self.node.is_table or (
            isinstance(self.node.op, Op) and any(x.is_of_table for x in self.args)
        )

    def constant(self, value: Any, dtype: DType | None = None) -> Value:
        return self.builder.constant(value, self.dtype if dtype is None else dtype)


class Builder:
    """Records a graph. A node that is already there is not recorded twice."""

    def __init__(self, space: Shape) -> None:
        self.space, self.every = space, long_dims(space)
        self.nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}

    def value(self, number: int) -> Value:
        return Value(self, number, self.nodes[number].dtype)

    def emit(self, op: Any, args: Sequence[Value], dtype: DType, dims: Dims) -> Value:
        node = Node(op, tuple(arg.number for arg in args), dtype, dims & self.every)
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return Value(self, self._numbers[node], dtype)

    def load(self, operand: int, dtype: DType, dims: Dims, view: View = PLAIN) -> Value:
        return self.emit(Load(operand, view), (), dtype, dims)

    def join(self, parts: dict[View, Value]) -> Value:
        dims = union(part.dims for part in parts.values())
        return self.emit(Join(tuple(parts)), list(parts.values()), RECORD, dims)

    def constant(self, value: Any, dtype: DType) -> Value:
        bits = np.asarray(value).astype(register(dtype)).tobytes()
        return self.emit(Constant(bits), (), dtype, 0)

    def iota(self, dims: Dims, dtype: DType) -> Value:
        return self.emit(Iota(), (), dtype, dims) if dims & self.every else self.constant(0, dtype)

    def reduce(
        self, reducer: Reducer, over: Dims, *args: Value, across: Dims | None = None
    ) -> Value:
        if not over & self.every:
            return args[0]
        dims = union(arg.dims for arg in args)
        op = Reduce(reducer, over & self.every, (over if across is None else across) & self.every)
        return self.emit(op, args, args[0].dtype, dims & ~over)

    def reduce_in_two(self, op: Reduce, first: Dims, term: Value) -> Value:
        """Devices exchange only the final totals."""
        if first == op.over:
            return self.reduce(op.reducer, first, term)
        partial = self.reduce(op.reducer, first, term, across=0)
        return self.reduce(op.reducer, op.over & ~first, partial, across=op.across)

    def gather(self, table: Value, index: Value) -> Value:
        _require_plain(table, index)
        return self.emit(Gather(), (table, index), table.node.dtype, table.dims | index.dims)

    def scatter(self, op: Scatter, base: Value, index: Value, terms: Value, dims: Dims) -> Value:
        _require_plain(index)
        if base.is_of_table:
            _require_plain(base)
        elif base.dims:
            raise UnsupportedError("it scatters into a broadcast")
        op = replace(op, over=op.over & self.every)
        return self.emit(op, (base, index, terms), base.dtype, dims)

    def copy(self, node: Node, args: Sequence[Value]) -> Value:
        """A node of another graph, with these arguments."""
        match node.op:
            case Op():
                return node.op(*args, dtype=node.dtype)
            case Reduce(reducer, over, across):
                terms = (x._replace(dtype=node.dtype) for x in args)
                return self.reduce(reducer, over, *terms, across=across)
            case Iota():
                return self.iota(node.dims, node.dtype)
            case Join(views):
                return self.join(dict(zip(views, args, strict=True)))
            case Gather():
                return self.gather(*args)
            case Scatter():
                base = args[0]._replace(dtype=node.dtype)
                return self.scatter(node.op, base, args[1], args[2], node.dims)
        return self.emit(node.op, args, node.dtype, node.dims)

    def copy_all(self, graph: Graph, rule: Replacement = lambda *_: None) -> list[Value]:
        values: list[Value] = []
        for n, node in enumerate(graph.nodes):
            args = [values[arg] for arg in node.args]
            values.append(rule(self, n, args) or self.copy(node, args))
        return values

    def finish(self, stores: Sequence[tuple[Value, DType, Dims]]) -> Graph:
        everything = Graph(self.space, tuple(self.nodes), ())
        kept = sorted(everything.ancestors(value.number for value, _, _ in stores))
        numbers = {old: new for new, old in enumerate(kept)}
        nodes = (self.nodes[n] for n in kept)
        return Graph(
            self.space,
            tuple(node._replace(args=tuple(numbers[n] for n in node.args)) for node in nodes),
            tuple(Store(numbers[x.number], dtype, dims & self.every) for x, dtype, dims in stores),
        )


def _require_plain(*arrays: Value) -> None:
    for op in (x.node.op for x in arrays):
        if not isinstance(op, Load) or op.view.flipped or op.view.order:
            raise UnsupportedError("a table or an index is not in memory as it is used")


# From a node's number, and its arguments in the new graph, to what replaces it.
Replacement = Callable[[Builder, int, Sequence[Value]], Value | None]


class UnsupportedError(Exception):
    """No graph can hold a computation, which therefore stays with XLA. The message says why."""
