"""An attention that is too small to pay, unless a `vmap` is yet to give it a batch.

Until one does, it stands for its own operations, as they were written.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxops.attention import cost
from jaxops.attention.primitive import jvp_by_xla, without_kernels
from jaxops.cuda.attention.kernel import Sizes
from jaxops.jaxpr import flat
from jaxops.lowering.fusion import Computation
from jaxops.lowering.primitive import new_primitive

TRIAL = new_primitive("jaxops_attention_on_trial")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trial(Computation):
    """Its two jaxprs give the same outputs, of which it has those that are `kept`."""

    primitives: tuple[Any, ...] = (TRIAL,)
    written: Any
    fused: Any
    kept: tuple[int, ...]
    sizes: Sizes
    ratio: float

    def __repr__(self) -> str:
        return "<attention on trial>"

    def __call__(self, *operands: Array) -> list[Array]:
        if cost.pays(self.sizes, self.ratio):
            return self._run(self.fused, *operands)
        return TRIAL.bind(*operands, fusion=self)

    def _run(self, closed: Any, *operands: Array) -> list[Array]:
        inputs, outputs, _ = flat.flatten(closed)
        return flat.Flat(inputs, [outputs[j] for j in self.kept], []).run(operands)

    def outputs(self, operands: Sequence[ShapedArray]) -> list[ShapedArray]:
        return [self.written.out_avals[j] for j in self.kept]

    def by_xla(self, operands: Sequence[Array]) -> list[Array]:
        return self._run(self.written, *operands)

    def keeping(self, used: Sequence[bool], operands: int) -> tuple[Self, list[bool]]:
        return replace(self, kept=tuple(compress(self.kept, used))), [True] * operands


def _batch(axis: Any, operands: Any, places: Any, *, fusion: Trial) -> tuple[list[Array], Any]:
    if all(at is None for at in places):
        return fusion(*operands), [None] * len(fusion.kept)
    written, fused = (
        jax.make_jaxpr(jax.vmap(jaxpr_as_fun(closed), tuple(places)))(*map(jax.typeof, operands))
        for closed in (fusion.written, fusion.fused)
    )
    sizes = fusion.sizes._replace(extents=(*fusion.sizes.extents, axis.size))
    outputs = replace(fusion, written=written, fused=fused, sizes=sizes)(*operands)
    return outputs, [0] * len(outputs)


ad.primitive_jvps[TRIAL] = jvp_by_xla
batching.fancy_primitive_batchers[TRIAL] = _batch
mlir.register_lowering(TRIAL, without_kernels)
