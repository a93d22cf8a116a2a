"""Chains the steps of a region into one `Function`, forward and, by the chain rule, backward."""

import functools
from collections import defaultdict
from collections.abc import Sequence

from jaxops.core import scalar
from jaxops.core.function import Function, Type
from jaxops.cuda.program import Builder, Program, Value
from jaxops.fusion.graph import Var, View
from jaxops.fusion.regions import Member, Members, Region
from jaxops.fusion.translate import with_rule


class _Tape:
    """The region's forward computation, recorded in a builder."""

    def __init__(self, builder: Builder, inputs: Sequence[View], members: Members, ruled: bool):
        self.builder, self.members, self.ruled = builder, members, ruled
        self.values: dict[Var | View, Value] = dict(zip(inputs, builder.inputs, strict=False))
        self.residuals: dict[Member, list[Value]] = {}

    def read(self, view: View) -> Value:
        var = view.source
        key = view if view in self.values else var
        if key not in self.values:  # It is known, and the compiler will fold what makes it.
            if var.producer is None:
                return self.builder.constant(var.value, var.aval.dtype)
            self.record(self.members[var.producer])
        return self.values[key]

    def record(self, member: Member) -> None:
        args, step = list(map(self.read, member.operands)), member.step
        if step is None:
            self.values[member.node.outputs[0]] = args[0]
            return
        function = step.function
        outputs = self.builder.inline(function.forward, args)
        self.residuals[member] = (
            outputs[-1:] if function.mask is not None else [args[i] for i in function.saved]
        )
        for var, j in zip(member.node.outputs, step.results, strict=True):
            marked = self.ruled and step.own_rule and not var.known
            self.values[var] = with_rule(function, j)(outputs[j], *args) if marked else outputs[j]


def compose(region: Region, results: Sequence[Var], members: Members) -> Function:
    """The function from the region's inputs to `results`, before any of them is summed."""
    inputs = region.inputs
    dtypes = [view.source.aval.dtype for view in inputs]
    types = [Type.of(var.aval) for var in results]

    builder = Builder(dtypes)
    tape = _Tape(builder, inputs, members, ruled=False)
    for member in region.members:
        tape.record(member)
    values = [tape.values[var] for var in results]

    def backward(builder: Builder, residuals: dict[Member, list[Value]]) -> Program:
        cotangents = dict(zip(results, builder.inputs[-len(results) :], strict=True))
        return builder.finish(_gradients(region, residuals, cotangents))

    if masked := _only_masked_step(region):
        (mask,) = tape.residuals[masked]
        forward = builder.finish([*values, mask])
        builder = Builder([mask.dtype, *(each.dtype for each in types)])
        program = backward(builder, defaultdict(list, {masked: builder.inputs[:1]}))
        return Function(tuple(types), forward, program, ())

    forward = builder.finish(values)
    builder = Builder([*dtypes, *(each.dtype for each in types)])
    replay = _Tape(builder, inputs, members, ruled=True)
    for member in region.members:
        replay.record(member)
    return Function.saving_what_is_used(types, forward, backward(builder, replay.residuals))


def _gradients(
    region: Region, residuals: dict[Member, list[Value]], cotangents: dict[Var, Value]
) -> list[Value | None]:
    builder = next(iter(cotangents.values())).builder
    terms: dict[Var | View, list[Value]] = defaultdict(list)
    for var, cotangent in cotangents.items():
        terms[var].append(cotangent)

    def total(key: Var | View) -> Value | None:
        return functools.reduce(scalar.ADD, terms[key]) if terms[key] else None

    for member in reversed(region.members):
        gradients = list(map(total, member.node.outputs))
        if step := member.step:
            given = dict(zip(step.results, gradients, strict=True))
            linear = [given.get(j) for j in range(len(step.function.results))]
            gradients = builder.inline(step.function.backward, residuals[member], linear)
        for view, gradient in zip(member.operands, gradients, strict=True):
            if gradient is not None:
                terms[view if view in region.inputs else view.source].append(
                    scalar.widen(gradient, view.source.aval.dtype)
                )
    return list(map(total, region.inputs))


def _only_masked_step(region: Region) -> Member | None:
    """The step whose mask is all that the backward pass needs, as in a maximum of two sums."""
    steps = [(member, member.step.function) for member in region.members if member.step]
    needy = [
        (member, function)
        for member, function in steps
        if len(function.backward.inputs) > len(function.results)
    ]
    if len(steps) < len(region.members):  # A kernel with sums does not write masks.
        return None
    return needy[0][0] if len(needy) == 1 and needy[0][1].mask is not None else None
