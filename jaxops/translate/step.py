"""One step of a loop, as a function of one thread's small arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxops.cuda.tiling import SECTOR
from jaxops.ir.domain import Axes
from jaxops.ir.graph import Graph
from jaxops.ir.loop import Role, Yield, spans
from jaxops.ir.types import DType, register
from jaxops.ir.views import NO_MARGINS, Margins
from jaxops.jaxpr import flat
from jaxops.jaxpr.flat import Var
from jaxops.passes import pipeline
from jaxops.passes.facts import Facts
from jaxops.translate.region import bind_forwards
from jaxops.translate.small.graph import graph_of

# Instructions. A multiprocessor issues four in each of the 32 cycles that a warp's sectors take.
HIDES_SECTORS = 128


def cast(x: Any, dtype: DType) -> Array:
    """Even to 64 bits with x64 off. That setting must be left as it is for a user's rules, so the
    arithmetic on a step's values is `lax`'s, which unlike `jax.numpy` never narrows them."""
    with jax.enable_x64(True):
        return lax.convert_element_type(x, dtype)


def traced(
    function: Callable[..., Any], *groups: Iterable[Any], body_of: Any = flat.jit_body
) -> tuple[list[list[Var]], Any]:
    """It takes a list of arrays for each group of abstract values. Returns those inputs, and its
    results with a `Var` for each array."""
    elements = [[ShapedArray(x.shape, x.dtype, x.weak_type) for x in group] for group in groups]
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*elements)
    inputs, outputs, _ = flat.flatten(closed, body_of)
    return jax.tree.unflatten(jax.tree.structure((elements, shapes)), [*inputs, *outputs])


def avals(variables: Iterable[Var]) -> list[Any]:
    return [var.aval for var in variables]


def widened(variables: Iterable[Var]) -> list[Any]:
    """Their abstract values in at least 32 bits."""
    return [ShapedArray(var.aval.shape, register(var.aval.dtype)) for var in variables]


def sizes(variables: Iterable[Var]) -> tuple[int, ...]:
    return tuple(var.elements for var in variables)


class Wanted(NamedTuple):
    kind: Yield
    value: Var  # Unless it is stacked, the carry's input.
    summed: Axes = ()  # Of the space.
    margins: Margins = NO_MARGINS  # Of zeros, around a stack.


@dataclass(frozen=True, eq=False)
class Step:
    """
    Attributes:
        roles: Of the inputs, in the order of the loop's operands.
        nexts: What each carry becomes.
        goes_on: Whether the element takes this step, if it stops by itself.
        linear: The inputs that are tangents or cotangents.
        sensitivities: Those that go forwards in place of an adjoint, and the cotangents they meet.
        margins: What lies around the part of a scanned input's array that is read.
    """

    roles: dict[Var, Role]
    nexts: dict[Var, Var]
    wanted: Sequence[Wanted]
    goes_on: Var | None = None
    linear: frozenset[Var] = frozenset()
    sensitivities: frozenset[Var] = frozenset()
    margins: Mapping[Var, Margins] = field(default_factory=dict)

    def in_role(self, *roles: Role) -> list[Var]:
        return [var for var, role in self.roles.items() if role in roles]

    @property
    def stacked(self) -> list[Var]:
        return [value for kind, value, *_ in self.wanted if kind is Yield.STACKED]

    @property
    def yields(self) -> list[Var]:
        return [*self.nexts.values(), *self.stacked, *filter(None, [self.goes_on])]

    @property
    def has_margins(self) -> bool:
        return any(map(any, [*self.margins.values(), *(x.margins for x in self.wanted)]))

    def margins_as(self, new: Mapping[Var, Var]) -> dict[Var, Margins]:
        """Those of the inputs that have these in their place."""
        return {new[var]: each for var, each in self.margins.items() if var in new}

    def margins_of_stacks(self, cotangents: Sequence[Var]) -> dict[Var, Margins]:
        stacks = (each.margins for each in self.wanted if each.kind is Yield.STACKED)
        return dict(zip(cotangents, stacks, strict=True))

    def sorted_out(self, arrays: Sequence[Array]) -> tuple[dict[Var, Array], list[Array]]:
        """From one for each thing that is wanted, to those of last carries and those of stacks."""
        pairs = list(zip(self.wanted, arrays, strict=True))
        lasts = {var: x for (kind, var, *_), x in pairs if kind is Yield.LAST}
        return lasts, [x for (kind, *_), x in pairs if kind is Yield.STACKED]

    @property
    def is_constant(self) -> bool:
        return not self.inputs_of(each.value for each in self.wanted)

    def pruned(self) -> Step:
        """Without the inputs that nothing wanted depends on. One always stays."""
        live = self.inputs_of(each.value for each in self.wanted)
        live = live or self.inputs_of([next(iter(self.roles))])
        return replace(
            self,
            roles={var: role for var, role in self.roles.items() if var in live},
            nexts={var: value for var, value in self.nexts.items() if var in live},
            linear=self.linear & live,
            margins={var: each for var, each in self.margins.items() if var in live},
        )

    def inputs_of(self, targets: Iterable[Var]) -> set[Var]:
        """Those that they depend on, through any number of steps."""
        reached, pending = set(), [*targets, *filter(None, [self.goes_on])]
        while pending:
            if (var := pending.pop()) not in reached:
                reached.add(var)
                pending += var.producer.inputs if var.producer else []
                pending += filter(None, [self.nexts.get(var)])
        return reached.intersection(self.roles)

    @functools.cached_property
    def cost(self) -> int:
        return self.graph(for_xla=True).cost

    @property
    def may_have_time_last(self) -> bool:
        """Whether threads need not read and write side by side. A warp then takes a sector for
        each thread, which is slow unless they fill it, or unless arithmetic hides that."""
        streams = *self.in_role(Role.SCANNED), *self.stacked
        narrow = sum(x.elements * x.aval.dtype.itemsize < SECTOR for x in streams)
        return self.cost >= HIDES_SECTORS * narrow

    def graph(self, for_xla: bool = False) -> Graph:
        """It loads each element of each input, and stores those of each yield. XLA's may hold what
        no kernel has."""
        graph = graph_of(self.body, for_xla)
        elements = dict(zip(self.roles, spans(sizes(self.roles)), strict=True))
        linear, sensitivities = (
            {k for var in each for k in elements.get(var, ())}
            for each in (self.linear | self.sensitivities, self.sensitivities)
        )
        facts = Facts(linear, sensitivities, is_step=True)
        return pipeline.run(pipeline.Phase.ARITHMETIC, graph, facts)

    def without_rules(self) -> Step:
        inputs, yields, _ = self.body
        read, made = (
            dict(zip(*x, strict=True)) for x in [(self.roles, inputs), (self.yields, yields)]
        )
        return Step(
            {read[var]: role for var, role in self.roles.items()},
            {read[var]: made[value] for var, value in self.nexts.items()},
            [
                x._replace(value=(made if x.kind is Yield.STACKED else read)[x.value])
                for x in self.wanted
            ],
            self.goes_on and made[self.goes_on],
            frozenset(read[x] for x in self.linear if x in read),
            frozenset(read[x] for x in self.sensitivities if x in read),
            self.margins_as(read),
        )

    @functools.cached_property
    def body(self) -> flat.Flat:
        """From the inputs to the yields, without custom rules."""

        def function(xs: list[Array]) -> list[Array]:
            return flat.compute(self.yields, dict(zip(self.roles, xs, strict=True)), _bind_plainly)

        with jax.enable_x64(True):
            (inputs,), yields = traced(function, avals(self.roles), body_of=flat.any_body)
        return flat.Flat(inputs, yields, flat.needed(yields))


def _bind_plainly(eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    fusion = eqn.params.get("fusion")
    return fusion.without_rules(*args) if fusion else bind_forwards(eqn, args)
