"""explain."""

import traceback
from collections.abc import Callable, Container, Iterator, Sequence
from math import prod
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import partial_eval

from jaxops.api.rehearsal import rehearse
from jaxops.api.report import Launch, LeftToXla, Report
from jaxops.attention.primitive import Pass
from jaxops.attention.trial import Trial
from jaxops.cuda.attention import call
from jaxops.cuda.attention.kernel import Kernel, Role
from jaxops.cuda.device import H200, common_to
from jaxops.fusion import bodies, notes
from jaxops.ir import scalar
from jaxops.ir.domain import Dims, Shape, axes_of, shape_along
from jaxops.ir.graph import Graph, Iota, Load, Op, Reduce, UnsupportedError
from jaxops.ir.indexing import Gather, Scatter
from jaxops.ir.types import DIFFERENTIABLE, SPELLINGS, DType, size_in_bytes
from jaxops.ir.views import View
from jaxops.jaxpr import compat, flat, sources
from jaxops.lowering import lower
from jaxops.lowering.fusion import Direction
from jaxops.lowering.primitive import PRIMITIVES
from jaxops.passes import stages
from jaxops.translate.region import RegionFusion

_DERIVATIVES = {Direction.BACKWARD: "gradient", Direction.TANGENT: "tangent"}
_PASSING_ON = {
    __name__,
    bodies.__name__,
    flat.bind.__module__,
}  # They only run the user's own equations.


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Reports the jaxops kernels that `fn(*args, **kwargs)` and its gradient launch on a GPU.

    It only traces, so it needs no GPU, and an argument may be a `jax.ShapeDtypeStruct`. The
    gradient is with respect to every float array. Pass a fused function to see its regions.
    """
    if not callable(fn):
        raise TypeError(
            f"jaxops.explain takes a function and then its arguments, and got {type(fn).__name__}. "
            "Call it as explain(f, x), and not as explain(f(x))."
        )
    alone, wanted = rehearse(fn, args, kwargs)

    def forward(*operands: Any) -> Any:
        def of_floats(floats: dict[int, Any]) -> Any:
            results = jaxpr_as_fun(alone)(*(floats.get(i, x) for i, x in enumerate(operands)))
            return list(filter(_is_float, results)), results

        floats = {i: operands[i] for i in wanted if _is_float(operands[i])}
        return jax.vjp(of_floats, floats, has_aux=True)

    try:
        first, (results, pullback, _) = jax.make_jaxpr(forward, return_shape=True)(*alone.in_avals)
        second = jax.make_jaxpr(lambda pullback, g: pullback(g))(pullback, results)
    except Exception as error:  # A `while_loop` that is not elementwise, say.
        if _is_our_fault(error):
            raise
        reason = str(error).partition("\n")[0] or repr(error)
        return Report(_launches(alone), (), 0, reason, _left_to_xla([alone]))
    residual_bytes = sum(map(_bytes, jax.tree.leaves(pullback)))
    return Report(
        _launches(first),
        _launches(second),
        residual_bytes,
        None,
        _left_to_xla([alone, second], first),
    )


def _is_our_fault(error: Exception) -> bool:
    """Whether it comes through our own rules, and is no message of theirs to the user."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = {frame.f_globals.get("__name__", "") for frame in frames} - _PASSING_ON
    return any(x.startswith("jaxops.") for x in modules) and not str(error).startswith("jaxops.")


def _is_float(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.dtype in DIFFERENTIABLE


def _launches(closed: Any) -> tuple[Launch, ...]:
    live, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))
    ours = (each for each in _walk(live, None, 1) if each[0].primitive in PRIMITIVES)
    return tuple(launch for each in ours for launch in _launches_of(*each))


def _walk(jaxpr: Any, caller: JaxprEqn | None, repeats: int) -> Iterator[tuple[JaxprEqn, int]]:
    """Every equation, with how many times it runs."""
    for eqn in sources.with_callers_source(jaxpr, caller):
        yield eqn, repeats
        length = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        for body in jaxprs_in_params(compat.inner_params(eqn)):
            yield from _walk(body, eqn, repeats * length)


def _launches_of(eqn: JaxprEqn, repeats: int) -> Iterator[Launch]:
    fusion, operands = eqn.params["fusion"], [atom.aval for atom in eqn.invars]
    if isinstance(fusion, Pass):
        yield from (_of_attention(eqn, repeats, *each) for each in _planned(eqn))
        return
    if isinstance(fusion, Trial) or lower.is_xlas(fusion, operands):
        return
    endings: tuple[str, ...] = ()
    is_first = fusion.direction not in _DERIVATIVES
    if isinstance(fusion, RegionFusion) and (is_first or fusion.step_cost):
        verdict = fusion.step_cost or fusion.cost_alone
        endings = (*fusion.notes, str(verdict)) if verdict else fusion.notes

    def launch(reads: Any, writes: Any, sums: Any, remarks: tuple[str, ...]) -> Launch:
        """Each array is a type and a shape."""
        return Launch(
            eqn.primitive.name,
            _DERIVATIVES.get(fusion.direction, ""),
            _operations(fusion.value_graph()),
            tuple(dict.fromkeys(axes_of(each.over) for each in sums)),
            tuple(_array(*each) for each in reads),
            tuple(_array(*each) for each in writes),
            sum(size_in_bytes(prod(shape), dtype) for dtype, shape in [*reads, *writes]),
            repeats,
            sources.source_line(eqn),
            remarks,
        )

    whole = fusion.graph(operands)
    if loop := whole.loop:
        sides: Any = eqn.invars, eqn.outvars
        reads, writes = ([(x.aval.dtype, x.aval.shape) for x in side] for side in sides)
        counted, stops = f"{whole.space[loop.time.axis]} steps", "steps until each element stops"
        yield launch(reads, writes, (), (f"takes {counted if loop.goes_on is None else stops}",))
        return
    _, steps = stages.split(whole, fusion.space.shape, common_to(jax.devices()))
    for graph in (each.graph for each in steps if each.domain):
        reads = [_seen(graph, *graph.nodes[n][2:], graph.view_of(n)) for n in graph.reads]
        writes = [_seen(graph, *write[1:4]) for write in graph.writes]
        yield launch(reads, writes, (graph.reductions[n] for n in _final_sums(graph)), endings)


def _planned(eqn: JaxprEqn) -> list[tuple[Kernel, call.Call]]:
    """An attention's kernels, for this machine's GPU or else for an H200."""
    device = own if (own := common_to(jax.devices())).capability else H200
    kernels = eqn.params["fusion"].kernels([atom.aval for atom in eqn.invars], device)
    return [(each, call.describe(each, call.planned(each, device))) for each in kernels]


def _of_attention(eqn: JaxprEqn, repeats: int, kernel: Kernel, made: call.Call) -> Launch:
    fusion = eqn.params["fusion"]
    scoring, is_mask = fusion.attention.scoring, kernel.role is Role.MASK
    softmax = ("softmax", *_operations(scoring.weigh_graph)) if scoring.weigh_graph else ()
    operations = "dot_general", *_operations(scoring.score_graph), *softmax, "dot_general"
    remark = f"takes {fusion.ratio:.0%} of XLA's time by estimate, before any tile is skipped"
    return Launch(
        made.attributes["name"],
        "" if is_mask else _DERIVATIVES.get(fusion.direction, ""),
        _operations(kernel.holes[0][1].general) if is_mask else operations,
        (),
        tuple(_array(x.dtype, x.shape) for x in made.operands),
        tuple(_array(x.dtype, x.shape) for x in made.results),
        sum(map(_bytes, made.operands + made.results)),
        repeats,
        sources.source_line(eqn),
        ("finds the masked tiles",) if is_mask else (remark,) * (kernel.role is Role.FORWARD),
    )


def _seen(graph: Graph, dtype: DType, dims: Dims, view: View) -> tuple[DType, Shape]:
    """The part of an array that a kernel moves."""
    shape = shape_along(graph.space, dims)
    shape = view.shape(shape) if view.is_table else shape
    return (
        (dtype, shape) if view.pairs_of is None else (view.pairs_of, (*shape[:-1], 2 * shape[-1]))
    )


def _final_sums(graph: Graph) -> list[int]:
    used = {arg for node in graph.nodes for arg in node.args}
    return [n for n, op in graph.reductions.items() if op.reducer is scalar.SUM and n not in used]


def _operations(graph: Graph) -> tuple[str, ...]:
    """Without those on constants, which the compiler folds, and the sums that end the graph."""
    leaves = (n for n, node in enumerate(graph.nodes) if isinstance(node.op, Load | Iota))
    ops = (graph.nodes[n].op for n in sorted(graph.descendants(leaves) - {*_final_sums(graph)}))
    return tuple(filter(None, map(_name, ops)))


def _name(op: object) -> str:
    match op:
        case Op():
            return op.name
        case Reduce():
            return op.reducer.name
        case Scatter():
            return f"scatter-{op.reducer.of_two.name}"
        case Gather():
            return "gather"
    return ""


def _left_to_xla(traces: Sequence[Any], forward: Any = None) -> tuple[LeftToXla, ...]:
    """`forward` is the first pass of their step, if they have a gradient."""
    fusions = (
        (eqn.params.get("fusion") for eqn, _ in _walk(forward.jaxpr, None, 1)) if forward else ()
    )
    won = {x.primal for x in fusions if isinstance(x, RegionFusion)}
    found = []
    aval: Any
    for eqn, _ in (each for closed in traces for each in _walk(closed.jaxpr, None, 1)):
        if eqn.primitive is notes.LEFT_TO_XLA:
            operations, dtype, shape, reason = (eqn.params[key] for key in notes.FIELDS)
        elif eqn.primitive in PRIMITIVES and (refusal := _refusal(eqn, won if forward else None)):
            operations, reason = refusal
            aval = max((v.aval for v in (*eqn.outvars, *eqn.invars)), key=_bytes)
            dtype, shape = aval.dtype, aval.shape
        else:
            continue
        array, size = _array(dtype, shape), _bytes(jax.ShapeDtypeStruct(shape, dtype))
        found.append(LeftToXla(operations, array, sources.source_line(eqn), reason, size))
    return tuple(found)


def _refusal(eqn: JaxprEqn, won: Container[Any] | None) -> tuple[tuple[str, ...], str] | None:
    """The operations of a fusion that is no kernel, and why. `won` have won their steps."""
    fusion, operands = eqn.params["fusion"], [atom.aval for atom in eqn.invars]
    if isinstance(fusion, Trial):
        return ("attention",), "its scores are too few, or lie in too few rows, to fill the GPU"
    if isinstance(fusion, Pass):
        is_refused = fusion.direction is not Direction.TANGENT and not _planned(eqn)
        return (("attention",), "this GPU has no room for its tiles") if is_refused else None
    try:
        graph = fusion.graph(operands)
    except UnsupportedError as error:
        return (eqn.primitive.name,), str(error)
    if not isinstance(fusion, RegionFusion) or fusion in (won or ()):
        return None
    verdict = fusion.lost_steps[-1] if won is not None and fusion.lost_steps else fusion.cost_alone
    return (_operations(graph), str(verdict)) if verdict and not verdict.wins else None


def _array(dtype: Any, shape: Sequence[int]) -> str:
    name = SPELLINGS[dtype].cuda if dtype in SPELLINGS else dtype
    return f"{name}[{','.join(map(str, shape))}]"


def _bytes(x: Any) -> int:
    return prod(x.shape) * x.dtype.itemsize
