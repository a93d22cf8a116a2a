"""Runs a jaxpr with each region as one call, and everything else as it was."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.autodiff.regions import FUSED
from jaxops.fusion import bodies, notes, profit
from jaxops.fusion.fusible import FusibleOps
from jaxops.fusion.loop import FirstReaders, FusedLoop
from jaxops.fusion.region import Operand, Region
from jaxops.fusion.rematerialise import Rematerialiser
from jaxops.fusion.schedule import schedule
from jaxops.fusion.sharing import SharedFusions
from jaxops.ir.graph import UnsupportedError
from jaxops.jaxpr import compat, flat, sources
from jaxops.jaxpr.flat import Equation, Var
from jaxops.lowering.space import partitions_of, varying_over
from jaxops.translate.placed import reshaped
from jaxops.translate.primitives import Kind, is_a
from jaxops.translate.region import RegionFusion, bind_for_kernel, bind_for_xla, unfused_body


def run(closed: Any, *args: Any, tangents: int = 0, constants: Sequence[int] = ()) -> list[Any]:
    """So many of the last arguments are `tangents`. XLA can fold those that are `constants`."""
    for body_of in unfused_body, flat.jit_body:  # Beside a derivative, an inner `fuse` is kept.
        inputs, results, every = flat.flatten(closed, body_of)
        if not (kept := profit.differentiated(every, inputs[len(inputs) - tangents :])):
            break
    for i in constants:
        inputs[i].value = args[i]
    if kept and not tangents:
        notes.of_equations(ordered := [x for x in every if x in kept], profit.DIFFERENTIATED)
        for equation in ordered:
            notes.of_loops_in(equation.eqn, profit.DIFFERENTIATED)
    equations = [each for each in every if not each.is_alias]
    ops = FusibleOps(each for each in equations if each not in kept)
    ops.refuse(dict.fromkeys(profit.of_random_bits(equations, ops), profit.RANDOM))
    remat = Rematerialiser(ops)

    # Backwards, to learn what each unit must produce, and which are needed at all.
    readers: FirstReaders = {var.origin: None for var in results}
    units: list[tuple[Region | Equation, FirstReaders]] = []
    for unit in reversed(list(schedule(flat.Flat(inputs, results, equations), ops, remat))):
        if isinstance(unit, Equation):
            if unit in ops.refusals and not _is_free(unit):
                notes.of_equations([unit], ops.refusals[unit])
            singles = [unit]
        elif (reason := unit[1]) is not None:
            singles = [op.equation for op in reversed(unit[0].ops)]
            if not remat.from_indices.keys() >= set(singles):
                notes.of_equations(singles[::-1], reason)
        else:
            region, singles = unit[0], []
            own = (each.equation for each in region.ops[region.repeated :])
            made = (var for each in own if each not in remat.from_indices for var in each.outputs)
            units.append((region, {var: readers[var] for var in made if var in readers}))
            for (op, _), (source, _) in reversed(region.operands.items()):
                readers[source.origin] = op.equation
        for equation in singles:
            if equation.is_ordered or any(var in readers for var in equation.outputs):
                units.append((equation, {}))
                readers.update((var.origin, equation) for var in equation.inputs)

    # Aliases are made only when something reads them, since a region looks through them.
    values, shared = dict(zip(inputs, args, strict=True)), SharedFusions()
    for each, wanted in reversed(units):
        if isinstance(each, Equation):
            operands = flat.compute(each.inputs, values)
            if flat.is_loop(each.eqn) and each not in kept and (loop := _as_loop(each)):
                values.update(loop(operands, readers, run))
                continue
            if each in ops.refusals:
                outputs: Sequence[Any] = bodies.bind(each.eqn, operands, run)
            else:
                outputs = (flat.bind if each in kept else bind_for_xla)(each.eqn, operands)
            values.update(zip(each.outputs, outputs, strict=True))
        elif wanted:
            with sources.in_place_of(each.ops[each.repeated].equation.eqn):
                outputs = _call(each, wanted, values, ops, shared)
            values.update(zip(wanted, outputs, strict=True))
    return flat.compute(results, values)


def _as_loop(equation: Equation) -> FusedLoop | None:
    try:
        return FusedLoop(equation)
    except UnsupportedError as reason:
        notes.of_loop(equation.eqn, str(reason))
        return None


def _call(
    region: Region,
    results: FirstReaders,
    values: dict[Var, Any],
    ops: FusibleOps,
    shared: SharedFusions,
) -> list[Any]:
    like, inputs, space = region.like.aval, region.inputs, region.space

    def body(*operands: Array) -> list[Array]:
        given, inside = dict(zip(inputs, operands, strict=True)), dict[Var, Any]()

        @functools.cache
        def gathered(operand: Operand) -> Array:
            return operand.placed.in_own_order(given[operand])

        for op in region.ops:
            args = []
            for var in op.equation.inputs:
                if (operand := region.operands.get((op, var))) is not None:
                    seen = op.points if op.window else var
                    shape = seen.aval.shape if op.window else op.reads[var].shape
                    args.append(_as(seen, reshaped(gathered(operand), shape)))
                else:  # Each use has its own copy of an iota, which may lie along any dimension.
                    args += flat.compute([var], inside if var in op.reads else {})
            outputs = args if op.window else bind_for_kernel(op.equation.eqn, args)
            inside.update(zip(op.equation.outputs, outputs, strict=True))
        return [region.made[var].to_space(inside[var]) for var in results]

    arrays = flat.compute([source for source, _ in inputs], values)
    operands = [
        varying_over(placed.to_space(x), like.manual_axis_type.varying)
        for x, (_, placed) in zip(arrays, inputs, strict=True)
    ]
    operands = space.conform(operands)
    endings = [_ending(var, reader, ops) for var, reader in results.items()]
    endings += ["the rest would not fit in one kernel"] * region.is_full
    demands = any("cuda" in op.implementations for op in region.ops)
    arrays_placed = *(x.placed for x in inputs), *(region.made[var] for var in results)
    like_this = RegionFusion(
        primitives=FUSED,
        implementation="cuda" if demands else None if profit.always_pays(region) else "xla",
        space=space,
        has_statistics=region.has_statistics,
        is_transposed=any(placed.order for placed in arrays_placed),
        notes=tuple(dict.fromkeys(endings)),
    )
    fusion = shared.running(jax.make_jaxpr(body)(*map(jax.typeof, operands)), like_this)
    fusion.show_to_checkify(*operands)
    outputs = zip(fusion(*operands), results, strict=True)
    return [region.made[var].from_space(y, var.aval.shape) for y, var in outputs]


def _as(var: Var, x: Array) -> Array:
    """Broadcasts and shards `x` as `var` is."""
    sharding = var.aval.sharding if any(partitions_of(var.aval)) else None
    if x.shape != var.aval.shape:
        return jnp.broadcast_to(x, var.aval.shape, out_sharding=sharding)
    return x if partitions_of(x) == partitions_of(var.aval) else jax.reshard(x, var.aval.sharding)


def _ending(var: Var, reader: Equation | None, ops: FusibleOps) -> str:
    """Why the region does not go on past this result."""
    assert var.producer is not None
    last = var.producer if ops[var.producer].reduced else reader
    if last is None:
        return "ends at a result of the function"
    return f"ends at {last.label}, {sources.source_line(last.eqn)}"


def _is_free(equation: Equation) -> bool:
    """Whether it moves no memory by itself, or else is explained by what it holds."""
    holds = compat.name_of(equation.eqn) in (*bodies.CONTROL_FLOW, "shard_map")
    return holds or is_a(equation, Kind.IOTA | Kind.RESHAPE) or "fusion" in equation.params
