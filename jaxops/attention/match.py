"""Makes of a span one attention, and the jaxpr that takes its place."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from jaxops.attention import cost, pointwise, sharding, shifts
from jaxops.attention.definition import FACTORS, Attention
from jaxops.attention.excerpt import Excerpt, without
from jaxops.attention.folding import Folder
from jaxops.attention.holes import Holes
from jaxops.attention.kernels import GRAIN
from jaxops.attention.layout import Arrangement, Layout
from jaxops.attention.primitive import Pass
from jaxops.attention.scoring import Scoring, graph_of
from jaxops.attention.search import Function, Span
from jaxops.attention.softmax import Leaf, Softmax, evaluator
from jaxops.attention.trial import Trial
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.types import BF16, F16, F32, FLOATS, HALVES, I32, DType
from jaxops.jaxpr import flat
from jaxops.jaxpr.fingerprint import IncomparableError, fingerprint
from jaxops.jaxpr.flat import Equation, Var
from jaxops.lowering.sharding import NO_MESH
from jaxops.lowering.space import partitions_of, varying_over
from jaxops.translate import limits
from jaxops.translate.axes import SubAxis
from jaxops.translate.primitives import is_a
from jaxops.translate.translate import check_type

_PRESETS = lax.DotAlgorithmPreset
_ALGORITHMS = {BF16: _PRESETS.BF16_BF16_F32, F16: _PRESETS.F16_F16_F32, F32: _PRESETS.TF32_TF32_F32}

Shared = dict[Hashable, Any]  # What equal layers have in common.


class Match:
    """
    Attributes:
        inputs, outputs: The function's values that `jaxpr` takes and gives.
    """

    def __init__(self, span: Span, function: Function, shared: Shared) -> None:
        self.span, self._shared = span, shared
        self._dtype = _type_of_products(span, function)
        excerpt = self._excerpt = Excerpt(span, function)
        softmax = self._softmax = Softmax(excerpt) if span.reductions else None
        for each in span.reductions:
            if each.name == "reduce_max":
                shifts.require_to_cancel(each, function, excerpt.keeps_rows)
        layout = self._layout = Layout(excerpt, function, self._dtype)

        self._find_extras()
        layout.finish([x for each in self._extras for x in each.order] + self._counted)
        is_standard = softmax is None or softmax.is_standard
        inputs = [each.order for each in (*layout.factors, *self._extras)]
        attention = Attention(
            self._scoring(is_standard),
            layout.numbers(layout.queries),
            layout.numbers(layout.keys),
            tuple(map(layout.numbers, inputs + [[each] for each in self._counted])),
            layout.numbers(layout.results[0].order),
            excerpt.result.var.aval.dtype if is_standard else F32,
            empty_is_nan=bool(softmax and is_standard and not softmax.weights.masks_last),
        )
        leaves = map(layout.extra, excerpt.leaves.values())
        layout.require_shardable([*layout.factors, *leaves], attention.shardable)

        uses = [*(each.use for each in layout.factors), *excerpt.leaves.values()]
        self.inputs = list(dict.fromkeys(use.var for use in uses))
        self.outputs = [
            use.var for use in (*(x.use for x in layout.results), *excerpt.outputs.values())
        ]
        avals = [var.aval for var in self.inputs]
        self.jaxpr = jax.make_jaxpr(lambda *xs: self._run(attention, is_standard, xs))(*avals)
        if self.jaxpr.out_avals != [var.aval for var in self.outputs]:
            raise UnsupportedError("its scores are weakly typed, or less sharded than its values")
        if not cost.pays(self._sizes, self._times):
            written = jax.make_jaxpr(functools.partial(self._as_written, function))(*avals)
            kept = tuple(range(len(self.outputs)))
            trial = Trial(
                written=written, fused=self.jaxpr, kept=kept, sizes=self._sizes, ratio=self._times
            )
            self.jaxpr = jax.make_jaxpr(trial)(*avals)

    def _as_written(self, function: Function, *args: Array) -> list[Array]:
        values = dict(zip(self.inputs, args, strict=True))
        for each in function.between(self.inputs, self.outputs):
            results = flat.bind(each.eqn, [values.get(var, var.value) for var in each.inputs])
            values.update(zip(each.outputs, results, strict=True))
        return [values[var] for var in self.outputs]

    def _find_extras(self) -> None:
        """The inputs of the work on each score, and the batch's axes along which an iota counts."""
        excerpt, layout, softmax = self._excerpt, self._layout, self._softmax
        chains = [softmax.weights, *softmax.terms] if softmax else []
        ends = [
            x
            for chain in chains
            for each in chain.factors
            for x in each.inputs
            if x not in excerpt.wide
        ]
        ends += [softmax.score, *softmax.maxima] if softmax else [excerpt.weights]
        sinks = {x for each in flat.needed(ends) if each.name == "concatenate" for x in each.inputs}
        equations = flat.needed(ends, sinks - excerpt.wide)
        read = {*ends, *(var for each in equations for var in each.inputs)} - (sinks - excerpt.wide)
        self._leaves = [var for var in excerpt.leaves if var in read]
        self._extras = [layout.extra(excerpt.leaves[var]) for var in self._leaves]
        counted = dict.fromkeys(
            x for var in excerpt.iotas if var in read for x in excerpt.counted(var)
        )
        self._counted = without(counted, layout.queries + layout.keys)
        if len(self._extras) > limits.LOADS:
            raise UnsupportedError("the work on its scores would not fit in one kernel")

    def _leaf(self, of_array: Leaf, coordinate: Callable[[SubAxis], Array]) -> Leaf:
        def value(var: Var) -> Array:
            if var in self._excerpt.leaves:
                return of_array(var)
            counted = self._excerpt.counted(var)
            strides = (prod(x.extent for x in counted[k + 1 :]) for k in range(len(counted)))
            terms = [
                coordinate(x) * n if n > 1 else coordinate(x)
                for x, n in zip(counted, strides, strict=True)
            ]
            return jnp.asarray(sum(terms[1:], terms[0]) if terms else 0).astype(var.aval.dtype)

        return value

    def _traced(self, function: Callable[[Array, Leaf], Sequence[Array]], first: Var) -> Any:
        """As a jaxpr of scalars."""
        axes, count = self._layout.queries + self._layout.keys, len(self._leaves)

        def of_scalars(x: Array, *args: Array) -> Sequence[Array]:
            arrays = dict(zip(self._leaves, args[len(axes) :], strict=False))
            counts = args[: len(axes)] + args[len(axes) + count :]
            coordinates = dict(zip(axes + self._counted, counts, strict=True))
            return function(x, self._leaf(arrays.__getitem__, coordinates.__getitem__))

        types = [first.aval.dtype, *[I32] * len(axes), *(x.aval.dtype for x in self._leaves)]
        types += [I32] * len(self._counted)
        with jax.sharding.use_abstract_mesh(NO_MESH):
            return jax.make_jaxpr(of_scalars)(*(jax.ShapeDtypeStruct((), x) for x in types))

    def _scoring(self, is_standard: bool) -> Scoring:
        excerpt, softmax = self._excerpt, self._softmax

        def score_of(var: Var) -> Any:
            def score(product: Array, leaf: Leaf) -> list[Array]:
                return [evaluator(excerpt, {excerpt.product: product}, leaf)(var)]

            return self._traced(score, excerpt.product)

        score = score_of(softmax.score if softmax else excerpt.weights)
        weigh = softmax and self._traced(softmax.weigh, softmax.weights.exponential)
        key: Hashable = self
        with contextlib.suppress(IncomparableError):
            key = tuple(x and fingerprint(x, source=lambda _: None) for x in (score, weigh))
        if key not in self._shared:
            self._shared[key] = _checked(score, weigh)
        scoring = self._shared[key]

        if softmax:
            others = (graph_of(score_of(x)) for x in softmax.maxima if x is not softmax.score)
            if not all(_are_equal(scoring, each) for each in others):
                raise UnsupportedError(
                    "its maximum is not that of the scores that it exponentiates"
                )
            holes = Holes(scoring, lambda _: False)
            # A weight far below the maximum's is lost, as it is in JAX only if that shifts alike.
            is_safe = is_standard and softmax.maxima and softmax.terms[0].only_masks
            if not ((is_safe and self._dtype != F16) or holes.sums_every_score):
                raise UnsupportedError("its sum leaves out scores that its maximum does not")
            if self._dtype == F16 and not holes.weights_fit_float16:
                raise UnsupportedError("its weights might overflow float16 before their division")
        return scoring

    def _run(self, attention: Attention, is_standard: bool, args: Sequence[Array]) -> list[Array]:
        layout, values = self._layout, dict(zip(self.inputs, args, strict=True))
        operands = [x.of(values[x.use.var]).astype(self._dtype) for x in layout.factors]
        operands += [x.of(values[x.use.var]) for x in self._extras]
        operands += [lax.iota(I32, each.extent) for each in self._counted]
        operands = _conformed(attention, [lax.convert_element_type(x, x.dtype) for x in operands])
        self._sizes, self._times = attention.sizes(operands), self._ratio(attention, operands)
        fusion = Pass(attention=attention, ratio=self._times)
        fusion = self._shared.setdefault(fusion, fusion)
        result, *statistics = fusion(*operands)

        rows = []
        if self._softmax:
            most, total = statistics
            reduced, scale = self._softmax.rows(most, total, self._leaf_of_rows(values))
            uses = self._excerpt.outputs.items()
            rows = [self._of_rows(use, reduced[var], most) for var, use in uses]
            if not is_standard:
                order = [layout.rows.index(each) for each in layout.results[0].order]
                result *= lax.transpose(scale(), order)[..., None]
        return [*(each.back(result) for each in layout.results), *rows]

    def _of_rows(self, use: Any, x: Array, like: Array) -> Array:
        """A reduction's result lacks the dimensions that only the values and the weights have."""
        order = [each for each in self._layout.rows if each in use.own]
        index = tuple(slice(None) if each in use.own else 0 for each in self._layout.rows)
        return Arrangement(use, order).back(jnp.broadcast_arrays(x, like)[0][index])

    def _leaf_of_rows(self, values: dict[Var, Array]) -> Leaf:
        rows = self._layout.rows

        def spread(own: Sequence[SubAxis], make: Callable[[list[SubAxis]], Array]) -> Array:
            if without(own, rows):
                raise UnsupportedError(
                    "it mixes its rows' statistics with an array that varies more"
                )
            x = make([each for each in rows if each in own])
            return lax.expand_dims(x, [i for i, each in enumerate(rows) if each not in own])

        def of_array(var: Var) -> Array:
            use = self._excerpt.leaves[var]
            return spread(use.own, lambda order: Arrangement(use, order).of(values[use.var]))

        return self._leaf(of_array, lambda x: spread([x], lambda _: lax.iota(I32, x.extent)))

    def _ratio(self, attention: Attention, operands: Sequence[Array]) -> float:
        sizes, (q, k, v) = attention.sizes(operands), (x.nbytes for x in operands[:FACTORS])
        if self._dtype == F32 and min(sizes.key_width, sizes.value_width) < 16:
            raise UnsupportedError("XLA may do a product of under 16 columns in full float32")
        result = sizes.count(attention.result_axes) * sizes.value_width * attention.dtype.itemsize
        copied = sum(
            x.nbytes
            for x, each in zip(operands, (*self._layout.factors, *self._extras), strict=False)
            if each.moves
            or x.dtype != each.use.var.aval.dtype
            or (each.features and x.shape[-1] % GRAIN)
        )
        a_score = self._excerpt.product.aval.dtype.itemsize
        passes = cost.SOFTMAX_PASSES if attention.has_softmax else cost.ELEMENTWISE_PASSES
        passes *= attention.has_softmax or bool(attention.scoring.score_graph.ops)
        return cost.ratio(sizes, cost.Arrays(max(q, result), max(k, v), copied, a_score), passes)


def _checked(score: Any, weigh: Any) -> Scoring:
    """Both the functions and their derivatives must fit a kernel."""
    try:
        scoring = Scoring(score, weigh)
        floats = (i for i, x in enumerate(score.in_avals[1:]) if x.dtype in FLOATS)
        gradient = scoring.gradient_graph(tuple(floats))
    except Exception as error:  # A user's rule may raise, which matters only if it is needed.
        raise UnsupportedError(str(error).partition("\n")[0]) from None
    if gradient.cost > limits.COST:
        raise UnsupportedError("the work on its scores would not fit in one kernel")
    return scoring


def _are_equal(scoring: Scoring, other: Any) -> bool:
    folder = Folder()
    loads = [folder.load(i, x.aval.dtype, 0) for i, x in enumerate(scoring.score.inputs)]
    return len({folder.apply(x, loads)[0].number for x in (scoring.score_graph, other)}) == 1


def _conformed(attention: Attention, operands: Sequence[Array]) -> list[Array]:
    """Sharded alike, and varying over the same manual axes. Their gradients are then summed."""
    partitions, mesh = sharding.of_types(attention.axes, operands)
    varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in operands))

    def conformed(x: Array, axes: Any) -> Array:
        if any(p != partitions.get(d) for d, p in zip(axes, partitions_of(x), strict=False)):
            x = jax.reshard(x, NamedSharding(mesh, sharding.spec(partitions, axes)))
        return varying_over(x, varying)

    return list(map(conformed, operands, attention.axes))


def _type_of_products(span: Span, function: Function) -> DType:
    """Queries and keys that were widened for the first product need not be, if the second one is
    narrow: its weights are rounded as far as their gradients would be."""

    def narrowest(var: Var) -> DType:
        while (maker := function.makers.get(var)) and is_a(maker, pointwise.REARRANGING):
            var = maker.inputs[0]
        is_widened = maker and maker.name == "convert_element_type" and var.aval.dtype == F32
        return maker.inputs[0].aval.dtype if maker and is_widened else var.aval.dtype

    products: list[Equation] = [span.first, span.second]
    arrays = [var for each in products for var in each.inputs + each.outputs]
    for var in arrays:
        check_type(var.aval)
        if var.aval.dtype not in _ALGORITHMS or not all(
            isinstance(n, int) and n for n in var.aval.shape
        ):
            raise UnsupportedError(f"no kernel has products of {var.aval.str_short(True)}")
    types = {*map(narrowest, span.first.inputs), *(x.aval.dtype for x in span.second.inputs)}
    dtype = types.pop() if len(types) == 1 and types <= {*HALVES} else F32
    for each in products:
        precision = each.params["precision"]
        if isinstance(precision, tuple):
            is_wide = dtype == F32 and any(x.aval.dtype == F32 for x in each.inputs)
            is_met = not is_wide or lax.Precision.HIGHEST not in precision
        else:
            exact = {_ALGORITHMS[x.aval.dtype] for x in each.inputs}
            is_met = precision is None or precision is _PRESETS.DEFAULT or {precision} == exact
        if not is_met:
            raise UnsupportedError(
                f"no kernel has products of {dtype} with the precision {precision}"
            )
    return dtype
