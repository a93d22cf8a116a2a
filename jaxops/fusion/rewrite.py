"""Runs a jaxpr with each region as one call, and everything else as it was."""

import functools
from collections.abc import Container, Sequence
from typing import Any

import jax

from jaxops.attention.primitive import Pass
from jaxops.fusion import bodies, calls, lending, notes, profit
from jaxops.fusion.binding import Binder
from jaxops.fusion.borders import Borders
from jaxops.fusion.fusible import FusibleOps
from jaxops.fusion.loops.loop import FusedLoop
from jaxops.fusion.loops.unrolling import is_unrolled, straight_body
from jaxops.fusion.negations import without_negated_terms
from jaxops.fusion.region import Region, Unit
from jaxops.fusion.rematerialise import Rematerialiser
from jaxops.fusion.schedule import schedule
from jaxops.fusion.storage import End, Storage
from jaxops.ir.graph import UnsupportedError
from jaxops.jaxpr import compat, flat, sources
from jaxops.jaxpr.flat import Equation, FirstReaders
from jaxops.matching.rewrite import with_attention
from jaxops.translate.primitives import Kind, is_a
from jaxops.translate.region import bind_for_xla


def run(
    closed: Any,
    *args: Any,
    tangents: int = 0,
    constants: Sequence[int] = (),
    merged: Container[End] = (),
) -> list[Any]:
    """So many of the last arguments are `tangents`. XLA can fold those that are `constants`, and
    stores no argument or result of the types that are `merged`."""
    for body_of in straight_body, flat.jit_body:  # Beside a derivative, an inner `fuse` is kept.
        inputs, results, every = flat.flatten(closed, body_of)
        if not (kept := profit.differentiated(every, inputs[len(inputs) - tangents :])):
            break
    attended, unattended = with_attention(whole := flat.Flat(inputs, results, every), kept)
    if rewritten := attended or without_negated_terms(whole, kept):
        return run(rewritten, *args, tangents=tangents, constants=constants, merged=merged)
    for i in constants:
        inputs[i].value = args[i]
    if kept and not tangents:
        notes.of_equations(ordered := [x for x in every if x in kept], profit.DIFFERENTIATED)
        for equation in ordered:
            notes.of_loops_in(equation.eqn, profit.DIFFERENTIATED)
    equations = [each for each in every if not each.is_alias]
    ops = FusibleOps([each for each in equations if each not in kept], results)
    function, drawn = flat.Flat(inputs, results, equations), profit.of_random_bits(equations, ops)
    storage = Storage(function, merged)
    borders = Borders(storage, drawn)
    ops.refuse(unattended)
    ops.refuse(dict.fromkeys(drawn, profit.RANDOM))
    ops.refuse({x: "the second product adds it" for x in storage.second_products if x in ops})
    remat = Rematerialiser(ops)

    # Backwards, to learn what each unit must produce, and which are needed at all.
    readers: FirstReaders = {var.origin: None for var in results}
    units: list[Unit] = []
    for unit in reversed(schedule(function, ops, remat, borders)):
        if isinstance(unit, Region):
            own = (each.equation for each in unit.ops[unit.repeated :])
            made = (var for each in own if each not in remat.from_indices for var in each.outputs)
            units.append((unit, {var: readers[var] for var in made if var in readers}))
            for (op, _), (source, _) in reversed(unit.operands.items()):
                readers[source.origin] = op.equation
        elif unit.is_ordered or any(var in readers for var in unit.outputs):
            units.append((unit, {}))
            readers.update((var.origin, unit) for var in unit.inputs)
    units.reverse()
    for equation, reason in ops.refusals.items():
        if not _is_free(equation):
            notes.of_equations([equation], reason)

    if _is_untouched(closed, [unit for unit, _ in units], ops):
        return flat.flatten(closed, lambda _: None).run(args)

    # Aliases are made only when something reads them, since a region looks through them.
    values = dict(zip(inputs, args, strict=True))
    bind_region = Binder(ops, borders, lending.spared(units, results, borders))
    done: set[Equation] = set()
    for each, wanted in calls.restored(units, ops, storage):
        if isinstance(each, Equation):
            done.add(each)
            operands = flat.compute(each.inputs, values)
            if each.is_written_out:  # It may return one of its operands.
                for var, y in zip(each.outputs, each.bind(operands), strict=True):
                    values.setdefault(var, y)
                continue
            if flat.is_loop(each.eqn) and each not in kept and (loop := _as_loop(each, storage)):
                values.update(loop(operands, readers, run))
                continue
            if isinstance(fusion := each.params.get("fusion"), Pass) and each not in kept:
                fusion.show_to_checkify(*operands)
            if each in ops.refusals:
                inner = functools.partial(run, merged=storage.merged_ends(each))
                outputs: Sequence[Any] = bodies.bind(each.eqn, operands, inner)
            else:
                outputs = (flat.bind if each in kept else bind_for_xla)(each.eqn, operands)
            values.update(zip(each.outputs, outputs, strict=True))
        elif wanted:
            done.update(op.equation for op in each.ops)
            passed = borders.passed_on(each, done)
            with sources.in_place_of(each.ops[each.repeated].equation.eqn):
                outputs = bind_region(each, wanted, passed, values)
            values.update(zip(wanted, outputs, strict=False))
            for var, y in zip(passed, outputs[len(wanted) :], strict=True):
                if jax.typeof(y) == var.aval:  # The region may have sharded it further.
                    values[var] = y
    return flat.compute(results, values)


def _is_untouched(closed: Any, units: Sequence[Region | Equation], ops: FusibleOps) -> bool:
    """XLA then gets the very program."""
    if any(isinstance(x, Region) or calls.changes(x, ops) for x in units):
        return False
    return not any("fusion" in x.params for eqn in closed.eqns for x in flat.nested(eqn))


def _as_loop(equation: Equation, storage: Storage) -> FusedLoop | None:
    try:
        if is_unrolled(equation.eqn) and storage.merges_beside(equation):
            raise UnsupportedError("it is unrolled, so XLA merges it with what lies beside it")
        return FusedLoop(equation)
    except UnsupportedError as reason:
        notes.of_loop(equation.eqn, str(reason))
        return None


def _is_free(equation: Equation) -> bool:
    """Whether it moves no memory by itself, or else is explained by what it holds."""
    holds = compat.name_of(equation.eqn) in (*bodies.CONTROL_FLOW, "shard_map")
    return holds or is_a(equation, Kind.IOTA | Kind.RESHAPE) or "fusion" in equation.params
