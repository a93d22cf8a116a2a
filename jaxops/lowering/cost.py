"""The cost model: the bytes that a region moves and keeps as kernels, and at least moves in XLA."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple

from jaxops.cuda.device import H200
from jaxops.ir.domain import Dims, are_innermost, size_along
from jaxops.ir.graph import Graph, Write
from jaxops.ir.types import F32, DType, size_in_bytes
from jaxops.passes import stages

# Small arrays are counted loosely, so a difference of this share, and so many bytes, is a tie.
SHARE, SLACK = 0.02, 2**20
# No CUDA graph holds a convolution, nor fewer than five kernels between two. The host launches
# those one by one, and ours more slowly than XLA's. That is hidden only if a layer's arrays have so
# many bytes: `python -m benchmarks launches` finds the size, with this set to 0. On a slow host
# kernels lose at 16 MiB and win at 32, and a line between the two crosses at about 20.
HIDES_LAUNCHES = 24 * 2**20
# A scatter's allowance: so many bytes for each index, or this share of its terms. Its sort and the
# ends of its runs take nearly as much.
ENTRY_BYTES, TERMS_SHARE = 128, 1 / 8
CHEAP = 8  # Instructions an element: a bias, a cast and a ReLU.
LONGEST_MERGED_ROW = 2**16  # Up to here, XLA may reduce a row in the kernel that uses the result.

# These and their gradients write arrays that neither of them needs again, so a kernel may overwrite
# those. Each has its name in JAX, and then in StableHLO.
WRITING_AFRESH = {
    "dot_general": "dot_general",
    "conv_general_dilated": "convolution",
    "fft": "fft",
    "scatter-add": "scatter",
    "sort": "sort",
    "reduce_sum": "reduce",
    "mul": "multiply",
    "convert_element_type": "convert",
}


class Border(NamedTuple):
    """What XLA would do with an operand or a result of a region, if no kernel stood there.

    An array is *merged* if XLA makes it inside the kernel that uses it, and so never stores it.
    """

    beside: str = ""  # The operation on its other side.
    is_merged: bool = False
    is_merged_in_step: bool = False  # Even where a backward pass follows.
    is_gradient_merged: bool = False
    is_free: bool = False  # Whether XLA reads or writes it in a kernel that it runs anyway.
    has_epilogue: bool = False  # Whether an operand's product would do the region's first steps.
    # Whether nothing else needs an operand, or a result's cotangent, so a kernel may overwrite it.
    is_private: bool = False
    is_spared: bool = False  # Whether a forward pass alone needs less memory if it does not.
    has_other_readers: bool = False  # Of an operand, in the same function.
    # The share by which a table that the function makes is larger than what is gathered from it.
    # XLA would keep only that for the backward pass.
    excess: float = 0
    gradient_type: DType | None = None  # If XLA would round an operand's gradient to it at once.


class Allowance(NamedTuple):
    """What a region may store beyond XLA, since a contended scatter would cost far more. It is in
    bytes for each of the region's elements, so that a batch multiplies it."""

    alone: float = 0
    in_step: float = 0  # Where the gradient has such a scatter.


class Cost(NamedTuple):
    """In bytes.

    Attributes:
        kept: Of the arrays that exist only because a kernel cannot merge them.
        saves_work: Whether kernels are faster even on the same bytes.
        launches: Of kernels.
        waits_for_host: Whether the GPU would be done before the next launch came.
        beside: An operation that XLA would have merged with the region.
        allowance: What it may store besides, to be rid of a contended scatter.
    """

    moved: int = 0
    moved_by_xla: int = 0
    kept: int = 0
    saves_work: bool = False
    launches: int = 0
    waits_for_host: bool = False
    beside: str = ""
    allowance: float = 0

    @property
    def tie(self) -> float:
        return SHARE * self.moved_by_xla + SLACK

    @property
    def wins(self) -> bool:
        """Beyond the allowance, speed is never bought with memory."""
        enough = -self.tie if self.saves_work else self.tie
        is_faster = self.moved_by_xla - self.moved + 2 * self.allowance > enough
        return is_faster and not self.waits_for_host and self.kept <= self.tie + self.allowance

    def __str__(self) -> str:
        ours, xlas, kept = (f"{n / 1e6:.1f} MB" for n in (self.moved, self.moved_by_xla, self.kept))
        keeps = f", and keep {kept} that XLA merges with the {self.beside}" * (self.kept > SLACK)
        waits = ", and take longer to launch than to run" * self.waits_for_host
        return f"kernels move {ours} where XLA moves {xlas} or more{keeps}{waits}"


def total(parts: Iterable[Cost]) -> Cost:
    moved, by_xla, kept, saves, launches, waits, beside, allowances = zip(*parts, strict=True)
    widest = beside[kept.index(max(kept))]
    sums = sum(moved), sum(by_xla), sum(kept)
    return Cost(*sums, any(saves), sum(launches), any(waits), widest, sum(allowances))


def of_launches(forward: Cost, size: int, convolutions: float) -> Cost:
    """`size` is the bytes of the largest array. The function's mean convolution writes so many
    times that. With none its caller may have them, which matters if there are several launches."""
    typical = size * (convolutions or 1)
    is_exposed = bool(convolutions) or forward.launches > 1
    return Cost(waits_for_host=is_exposed and typical < HIDES_LAUNCHES)


def of_values(borders: Iterable[Border], sizes: Iterable[int], in_step: bool) -> Iterator[Cost]:
    for border, size in zip(borders, sizes, strict=False):
        is_merged = border.is_merged_in_step if in_step else border.is_merged
        yield _stored(border, size) if is_merged else Cost(moved_by_xla=-size * border.is_free)


def of_gradient(border: Border, size: int) -> Cost:
    return _stored(border, size) if border.is_gradient_merged else Cost()


def of_residual(border: Border, size: int) -> Cost:
    return Cost(kept=int(border.excess * size), beside=border.beside)


def _stored(border: Border, size: int) -> Cost:
    """One side writes it, and the other reads it."""
    return Cost(2 * size, kept=size, beside=border.beside)


def of_pass(graph: Graph, is_forward: bool, has_epilogue: bool = False) -> Cost:
    """Of a forward or a backward pass alone, between arrays that are stored."""
    _, steps = stages.split(graph, graph.space, H200)
    moved = sum(_bytes(x.graph, x.graph.reads) + _written(x.graph) for x in steps)
    # With arithmetic to spare, XLA saves intermediate values that a kernel works out again.
    saves_work = not is_forward and (graph.cost > CHEAP or _writes_beside_columns(graph))
    by_xla = _read_by_xla(graph, is_forward, has_epilogue) + _written(graph)
    return Cost(moved, by_xla, 0, saves_work, launches=sum(bool(x.domain) for x in steps))


def _writes_beside_columns(graph: Graph) -> bool:
    """Whether it writes a whole array and sums columns. XLA does that in two passes, or in one slow
    one: on an H200 the gradients of `gate * x` take it 199 µs in bfloat16, and a kernel 115."""
    sums = any(not are_innermost(x.over, graph.every) for x in graph.reductions.values())
    return sums and any(x.dims == graph.every for x in _writes(graph))


def _size(graph: Graph, dims: Dims, dtype: DType) -> int:
    return size_in_bytes(size_along(graph.space, dims), dtype)


def _bytes(graph: Graph, nodes: Iterable[int]) -> int:
    return sum(_size(graph, graph.nodes[n].dims, graph.nodes[n].dtype) for n in nodes)


def _writes(graph: Graph) -> list[Write]:
    return [x for x in graph.writes if graph.unchanged(x.store) is None]


def _written(graph: Graph) -> int:
    def elements(write: Write) -> int:
        is_table = write.view.is_table
        return prod(graph.shape_of(write.node)) if is_table else size_along(graph.space, write.dims)

    return sum(size_in_bytes(elements(x), x.dtype) for x in _writes(graph))


def _read_by_xla(graph: Graph, is_forward: bool, has_epilogue: bool) -> int:
    """It has a kernel for each scatter, and for each set of dimensions that a stage reduces. One of
    the latter also does that stage's elementwise work. All else is worked out again in each."""

    def is_short_row(over: Dims) -> bool:
        is_short = size_along(graph.space, over) <= LONGEST_MERGED_ROW
        return is_short and are_innermost(over, graph.every)

    barriers = {n for n, x in graph.reductions.items() if not (is_forward and is_short_row(x.over))}
    ready, kernels = graph.stages(barriers), defaultdict[tuple[int, Dims], list[int]](list)
    whole = [x.node for x in graph.stores if x.dims == graph.every]
    awaited = graph.ancestors([*whole, *(arg for n in barriers for arg in graph.nodes[n].args)])
    for n in barriers:
        stage = ready[n] - 1 if n in awaited else max([ready[n] - 1, *(ready[k] for k in whole)])
        kernels[stage, graph.reductions[n].over] += graph.nodes[n].args
    for j, (n, _, _) in enumerate(graph.stores):
        if n not in barriers and n not in graph.scatters and graph.unchanged(j) is None:
            kernels[min((x for x in kernels if x[0] == ready[n]), default=(ready[n], 0))].append(n)

    loads = set(graph.reads)
    every_roots = [*kernels.values(), *([n] for n in graph.scatters)]
    reads = [graph.ancestors(roots, barriers) for roots in every_roots]
    of_operands = sum(_bytes(graph, each & loads) for each in reads)
    if is_forward:  # It may store what it has made of several arrays, and go on from that one.
        widest = max((_bytes(graph, [n]) for n in loads), default=0)
        passes = max(len(reads) - has_epilogue, 0)  # A product stores that one in any case.
        of_operands = min(of_operands, _bytes(graph, loads) + widest * passes)
    elif graph.cost > CHEAP and _bytes(graph, loads) < prod(graph.space):
        # Of pairs, it stores a value for its kernels to share.
        sharing = sum(graph.nodes[roots[0]].dims == graph.every for roots in kernels.values())
        of_operands += _size(graph, graph.every, F32) * (sharing + 1) * (sharing > 1)
    return of_operands + sum(2 * _bytes(graph, each & barriers) for each in reads)
