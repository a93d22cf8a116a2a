"""Binds a region as one primitive, whose fusion has the region's own jaxpr."""

import functools
from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.autodiff.regions import FUSED
from jaxops.fusion import profit
from jaxops.fusion.borders import Borders, Passed
from jaxops.fusion.fusible import FusibleOps
from jaxops.fusion.region import Operand, Region
from jaxops.fusion.sharing import SharedFusions
from jaxops.jaxpr import flat, sources
from jaxops.jaxpr.flat import Equation, FirstReaders, Var
from jaxops.lowering.space import partitions_of, varying_over
from jaxops.translate.placed import reshaped
from jaxops.translate.primitives import Kind, is_a
from jaxops.translate.region import RegionFusion, bind_for_kernel


class Binder:
    """For the regions of one function."""

    def __init__(self, ops: FusibleOps, borders: Borders, spared: Container[Var]) -> None:
        self._ops, self._borders, self._spared = ops, borders, spared
        self._shared = SharedFusions()

    def __call__(
        self, region: Region, results: FirstReaders, passed: Passed, values: dict[Var, Any]
    ) -> list[Array]:
        """Returns the results, and then the operands that it passes on."""
        inputs = region.inputs
        orders = {var: self._borders.order_of(var) or range(var.aval.ndim) for var in results}
        written = {var: region.transposed(var, order) for var, order in orders.items()}
        # The derivative of a scatter's maximum fits no kernel, so it is not asked for in vain.
        scattered = (x for x in results if is_a(x.producer, Kind.SCATTER))
        stopped = {x.producer for x in scattered if self._borders.storage.has_no_gradient(x)}

        def body(*operands: Array) -> list[Array]:
            given = dict(zip(inputs, operands, strict=True))
            inside = _operations(region, given, stopped)
            made = (written[x].to_space(lax.transpose(inside[x], orders[x])) for x in results)
            return [*made, *(given[region.passable[var]] for var in passed)]

        def as_made(var: Var, y: Array) -> Array:
            if var in passed:
                return region.passable[var].placed.from_space(y, var.aval.shape)
            y = written[var].from_space(y, tuple(var.aval.shape[axis] for axis in orders[var]))
            return lax.transpose(y, np.argsort(orders[var]).tolist())

        arrays = flat.compute([source for source, _ in inputs], values)
        varying = region.like.aval.manual_axis_type.varying
        operands = region.space.conform(
            [
                varying_over(x.placed.to_space(y), varying)
                for x, y in zip(inputs, arrays, strict=True)
            ]
        )
        is_transposed = any(x.order for x in (*(x.placed for x in inputs), *written.values()))
        like = self._fusion(region, results, passed, is_transposed)
        fusion = self._shared.running(jax.make_jaxpr(body)(*map(jax.typeof, operands)), like)
        fusion.show_to_checkify(*operands)
        return list(map(as_made, [*results, *passed], fusion(*operands)))

    def _fusion(
        self, region: Region, results: FirstReaders, passed: Passed, is_transposed: bool
    ) -> RegionFusion:
        """Without its jaxpr."""
        endings = [self._ending(var, reader) for var, reader in results.items()]
        endings += ["the rest would not fit in one kernel"] * region.is_full
        demands = any("cuda" in op.implementations for op in region.ops)
        return RegionFusion(
            primitives=FUSED,
            implementation="cuda" if demands else None,
            space=region.space,
            has_statistics=region.has_statistics,
            saves_work=profit.saves_work(region),
            is_on_trial=not profit.is_demanded(region),
            borders=tuple(self._borders.of(region, results, passed, self._spared)),
            convolutions=self._borders.convolutions([*(x.source for x in region.inputs), *results]),
            allowance=self._borders.allowance(region),
            is_repeated=bool(region.repeated),
            is_transposed=is_transposed,
            notes=tuple(dict.fromkeys(endings)),
        )

    def _ending(self, var: Var, reader: Equation | None) -> str:
        """Why the region does not go on past this result."""
        assert var.producer is not None
        last = var.producer if self._ops[var.producer].reduced else reader
        if last is None:
            return "ends at a result of the function"
        return f"ends at {last.label}, {sources.source_line(last.eqn)}"


def _operations(
    region: Region, given: dict[Operand, Array], stopped: Container[Equation | None]
) -> dict[Var, Any]:
    """Runs them on operands that lie in the space, and returns all that they make. Those that are
    `stopped` get no tangents."""
    inside: dict[Var, Any] = {}

    @functools.cache
    def in_own_order(operand: Operand) -> Array:
        return operand.placed.in_own_order(given[operand])

    for op in region.ops:
        args = []
        for var in op.equation.inputs:
            if (operand := region.operands.get((op, var))) and var in op.fetches:
                fetched = reshaped(given[operand], var.aval.shape)
                args.append(lax.convert_element_type(fetched, var.aval.dtype))
            elif operand:
                seen = op.points if op.window else var
                shape = seen.aval.shape if op.window else op.reads[var].shape
                args.append(_as(seen, reshaped(in_own_order(operand), shape)))
            else:  # Each use has its own copy of an iota, which may lie along any dimension.
                args += flat.compute([var], inside if var in op.reads else {})
        args = lax.stop_gradient(args) if op.equation in stopped else args
        outputs = args if op.window else bind_for_kernel(op.equation.eqn, args)
        inside.update(zip(op.equation.outputs, outputs, strict=True))
    return inside


def _as(var: Var, x: Array) -> Array:
    """Broadcasts and shards `x` as `var` is."""
    sharding = var.aval.sharding if any(partitions_of(var.aval)) else None
    if x.shape != var.aval.shape:
        return jnp.broadcast_to(x, var.aval.shape, out_sharding=sharding)
    return x if partitions_of(x) == partitions_of(var.aval) else jax.reshard(x, var.aval.sharding)
