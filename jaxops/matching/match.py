"""Makes of a span one attention, and the jaxpr that takes its place."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jaxops.attention import cost, sharding
from jaxops.attention.definition import FACTORS, Attention
from jaxops.attention.kernels import GRAIN
from jaxops.attention.primitive import Pass
from jaxops.attention.trial import Trial
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.types import F32, I32
from jaxops.jaxpr import sources
from jaxops.jaxpr.flat import Var
from jaxops.matching import shifts
from jaxops.matching.excerpt import Excerpt, Leaf, Use, without
from jaxops.matching.formulas import Formulas, Shared
from jaxops.matching.layout import Arrangement, Layout
from jaxops.matching.precision import type_of_products
from jaxops.matching.search import Function, Span
from jaxops.matching.softmax import Softmax
from jaxops.translate.axes import SubAxis


class Match:
    """
    Attributes:
        inputs, outputs: The function's values that `jaxpr` takes and gives.
    """

    def __init__(self, span: Span, function: Function, shared: Shared) -> None:
        self.span, self._dtype = span, type_of_products(span, function)
        excerpt = self._excerpt = Excerpt(span, function)
        softmax = self._softmax = Softmax(excerpt) if span.reductions else None
        for each in span.reductions:
            if each.name == "reduce_max":
                shifts.require_to_cancel(each, function, excerpt.keeps_rows)
        layout = self._layout = Layout(excerpt, function, self._dtype)
        formulas = Formulas(excerpt, softmax, layout)
        extras = [layout.extra(excerpt.leaves[var]) for var in formulas.leaves]
        self._arrays, self._counted = layout.factors + extras, formulas.counted
        layout.finish([x for each in extras for x in each.order] + self._counted)
        attention = self._attention(formulas, shared)

        every = [*layout.factors, *map(layout.extra, excerpt.leaves.values())]
        layout.require_shardable(every, attention.shardable)
        self.inputs = list(dict.fromkeys(each.use.var for each in every))
        self.outputs = [x.use.var for x in layout.results] + [
            x.var for x in excerpt.outputs.values()
        ]

        sizes = attention.sizes(shapes := self._shapes())
        fusion = Pass(attention=attention, ratio=cost.ratio(attention, sizes, self._bytes(shapes)))
        avals = [var.aval for var in self.inputs]
        run = functools.partial(self._run, shared.setdefault(fusion, fusion))
        self.jaxpr = sources.traced_at(span.first.eqn, run, avals)
        if self.jaxpr.out_avals != [var.aval for var in self.outputs]:
            raise UnsupportedError("its scores are weakly typed, or less sharded than its values")
        if not cost.pays(sizes, fusion.ratio):
            written, kept = function.between(self.inputs, self.outputs), range(len(self.outputs))
            trial = Trial(
                written=written, fused=self.jaxpr, kept=tuple(kept), sizes=sizes, ratio=fusion.ratio
            )
            self.jaxpr = sources.traced_at(span.first.eqn, trial, avals)

    def bind(self, operands: Sequence[Array]) -> list[Array]:
        with sources.in_place_of(self.span.first.eqn):
            return jaxpr_as_fun(self.jaxpr)(*operands)

    @property
    def _is_scaled(self) -> bool:
        """Whether XLA multiplies the kernel's result by a scale for each row."""
        return bool(self._softmax and not self._softmax.is_standard)

    def _attention(self, formulas: Formulas, shared: Shared) -> Attention:
        layout, softmax = self._layout, self._softmax
        orders = [each.order for each in self._arrays] + [[each] for each in self._counted]
        return Attention(
            formulas.scoring(self._dtype, shared),
            layout.numbers(layout.queries),
            layout.numbers(layout.keys),
            tuple(map(layout.numbers, orders)),
            layout.numbers(layout.results[0].order),
            F32 if self._is_scaled else self._excerpt.result.var.aval.dtype,
            empty_is_nan=bool(softmax and softmax.is_standard and not softmax.weights.masks_last),
        )

    def _shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Those of the attention's inputs."""
        types = [self._dtype] * FACTORS + [x.use.var.aval.dtype for x in self._arrays[FACTORS:]]
        shapes = [each.shape for each in self._arrays] + [(x.extent,) for x in self._counted]
        return list(map(jax.ShapeDtypeStruct, shapes, types + [I32] * len(self._counted)))

    def _bytes(self, shapes: Sequence[jax.ShapeDtypeStruct]) -> cost.Bytes:
        def is_copied(x: jax.ShapeDtypeStruct, array: Arrangement) -> bool:
            is_padded = bool(array.features is not None and x.shape[-1] % GRAIN)
            return array.moves or is_padded or x.dtype != array.use.var.aval.dtype

        sizes = [x.size * x.dtype.itemsize for x in shapes]
        arrays = zip(sizes, shapes, self._arrays, strict=False)
        copied = sum(n for n, x, array in arrays if is_copied(x, array))
        return cost.Bytes(sizes[0], max(sizes[1:FACTORS]), copied)

    def _run(self, fusion: Pass, *args: Array) -> list[Array]:
        layout, values = self._layout, dict(zip(self.inputs, args, strict=True))
        operands = [each.of(values[each.use.var]) for each in self._arrays]
        operands += [lax.iota(I32, each.extent) for each in self._counted]
        typed = [
            lax.convert_element_type(x, y.dtype)
            for x, y in zip(operands, self._shapes(), strict=True)
        ]
        result, *statistics = fusion(*sharding.conformed(fusion.attention.axes, typed))

        rows = []
        if self._softmax:
            most, total = statistics
            reduced, scale = self._softmax.rows(most, total, self._leaf_of_rows(values))
            rows = [
                self._as_made(use, reduced[x], most) for x, use in self._excerpt.outputs.items()
            ]
            if self._is_scaled:
                order = [layout.rows.index(each) for each in layout.results[0].order]
                result *= lax.transpose(scale(), order)[..., None]
        return [*(each.back(result) for each in layout.results), *rows]

    def _as_made(self, use: Use, x: Array, like: Array) -> Array:
        """A reduction's result lacks the dimensions that only the values and the weights have."""
        order = [each for each in self._layout.rows if each in use.own]
        index = tuple(slice(None) if each in use.own else 0 for each in self._layout.rows)
        return Arrangement(use, order).back(jnp.broadcast_arrays(x, like)[0][index])

    def _leaf_of_rows(self, values: dict[Var, Array]) -> Leaf:
        rows = self._layout.rows

        def spread(own: Sequence[SubAxis], make: Callable[[list[SubAxis]], Array]) -> Array:
            if without(own, rows):
                raise UnsupportedError("it mixes its rows' statistics with a larger array")
            x = make([each for each in rows if each in own])
            return lax.expand_dims(x, [i for i, each in enumerate(rows) if each not in own])

        def of_array(var: Var) -> Array:
            use = self._excerpt.leaves[var]
            return spread(use.own, lambda order: Arrangement(use, order).of(values[use.var]))

        return self._excerpt.leaf(
            of_array, lambda x: spread([x], lambda _: lax.iota(I32, x.extent))
        )
