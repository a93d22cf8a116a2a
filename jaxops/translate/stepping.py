"""Runs a loop through XLA: JAX's own loop of one thread's step, mapped over the threads."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxops.ir.domain import Shape
from jaxops.ir.loop import Role, Timeline, Yield, spans
from jaxops.ir.types import register
from jaxops.jaxpr import flat
from jaxops.jaxpr.flat import Var
from jaxops.lowering import xla
from jaxops.lowering.space import Space, varying_alike
from jaxops.translate.step import Step, Wanted, sizes

# From a step's inputs to its yields.
Function = Callable[[Sequence[Array]], list[Array]]


def run(step: Step, space: Shape, time: Timeline, operands: Sequence[Array]) -> list[Array]:
    """Nothing is saved or resumed, and no array has margins."""
    function = _in_float64(step) if step.sensitivities else _as_written(step)
    parallel = [d for d in range(len(space) - 1) if d != time.axis]
    # Each step sums its terms, unless a shape is symbolic, which `psum` does not take.
    names = {} if any(map(jax.export.is_symbolic_dim, space)) else {d: object() for d in parallel}

    def of_threads(*xs: Array) -> list[Array]:
        return _of_one_thread(step, function, space[time.axis], time.reverse, names, xs)

    for d in reversed(parallel):
        of_threads = jax.vmap(
            of_threads,
            tuple(None if x.shape[d] == 1 else 0 for x in operands),
            [None if d in each.summed and names else 0 for each in step.wanted],
            axis_name=names.get(d),
            axis_size=space[d],
        )
    by_thread = (jnp.moveaxis(x, time.axis, -2) for x in operands)
    shared = ([k for k, d in enumerate(parallel) if x.shape[d] == 1] for x in operands)

    def placed(y: Array, wanted: Wanted) -> Array:
        axes = tuple(map(parallel.index, wanted.summed))
        y = y.sum(axes) if axes and not names else y
        return jnp.moveaxis(jnp.expand_dims(y, axes), -2, time.axis)

    return list(map(placed, of_threads(*map(lax.squeeze, by_thread, shared)), step.wanted))


def _of_one_thread(
    step: Step,
    function: Function,
    steps: int,
    reverse: bool,
    names: dict[int, Any],
    operands: Sequence[Array],
) -> list[Array]:
    """Each array has an axis of time, and one of elements. `names` are those of the others."""
    values = {}
    for (var, role), x in zip(step.roles.items(), operands, strict=True):
        values[var] = x.reshape(*[steps] * (role is Role.SCANNED), *var.aval.shape)
    stacked, count = [x for x in step.wanted if x.kind is Yield.STACKED], len(step.nexts)

    def yields(carries: Sequence[Array], xs: Sequence[Array] = ()) -> list[Array]:
        given = values | dict(zip([*step.nexts, *scanned], [*carries, *xs], strict=True))
        return varying_alike([*function(list(given.values())), operands[0]])[:-1]

    def total(terms: Array, wanted: Wanted) -> Array:
        axes = tuple(names[d] for d in wanted.summed if d in names)
        wide = lax.psum(terms.astype(register(terms.dtype)), axes) if axes else terms
        return wide.astype(terms.dtype).ravel()

    def scanning(carries: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        made = yields(carries, xs)
        return made[:count], list(map(total, made[count:], stacked))

    scanned, first = step.in_role(Role.SCANNED), [values[var] for var in step.nexts]
    stacks: list[Array] = []
    if step.goes_on:
        last = lax.while_loop(lambda x: yields(x)[-1].reshape(()), lambda x: yields(x)[:-1], first)
    else:
        last, stacks = lax.scan(scanning, first, [values[var] for var in scanned], steps, reverse)
    lasts, in_turn = dict(zip(step.nexts, last, strict=True)), iter(stacks)
    return [
        total(lasts[x.value], x)[None] if x.kind is Yield.LAST else next(in_turn)
        for x in step.wanted
    ]


def _as_written(step: Step) -> Function:
    def bind(eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
        return flat.bind(eqn, varying_alike(args))

    def function(xs: Sequence[Array]) -> list[Array]:
        made = zip(step.body.run(xs, bind), step.yields, strict=True)
        return [jnp.asarray(y, var.aval.dtype) for y, var in made]

    return function


def _in_float64(step: Step) -> Function:
    """Sensitivities are widened only in the graph."""
    graph = step.graph(for_xla=True)

    def joined(elements: Sequence[Array], like: Var) -> Array:
        return jnp.stack(elements).reshape(like.aval.shape)

    def function(xs: Sequence[Array]) -> list[Array]:
        made = xla.evaluate(graph, Space((), ()), [y for x in xs for y in jnp.unstack(x.ravel())])
        parts = (made[each.start : each.stop] for each in spans(sizes(step.yields)))
        return list(map(joined, parts, step.yields))

    return function
