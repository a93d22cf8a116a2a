"""Straight-line scalar programs: what a kernel does at each point of its index space."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxops.cuda.dtypes import BOOL, FLOATS, DType, register, spell


@dataclass(frozen=True)
class Op:
    """A scalar function in two spellings, which must agree. Calling it on `Value`s records it.

    Attributes:
        name: What `explain` calls it; empty for plumbing that it leaves out.
        cuda: A C++ expression. `{0}` is the first argument, `{args}` all of them.
            `{constant[0]}` says whether the first is known while compiling, and `{exact[0]}` is a
            type that holds it exactly.
        xla: The same function of JAX arrays, which broadcast.
        header: The file in lib/ that `cuda` needs.
        cost: Roughly its instructions, by which plans and regions are sized.
        hasty: Whether `cuda` has a quicker form for ordinary values, which the template argument
            `Hasty` selects. `Haste` in lib/kernels/math.cuh explains.
        positive: Whether the result is likely to be above 0: always, or if one of these arguments
            is. `{positive[0]}` passes the hint on. A wrong one costs time, and changes no result.
        key: Tells apart operations whose `xla` differs though their `cuda` does not.
    """

    name: str
    cuda: str
    xla: Callable[..., Any] = field(compare=False)
    header: str = "kernels/math.cuh"
    cost: int = 1
    hasty: bool = False
    positive: bool | tuple[int, ...] = ()
    key: Hashable = None

    def __call__(self, *args: Value, dtype: DType | None = None) -> Value:
        """The result has the first argument's type unless `dtype` says otherwise."""
        return args[0].builder.emit(self, args, args[0].dtype if dtype is None else dtype)


def _supplied_by_the_engine() -> None:
    raise AssertionError("whoever runs a program supplies its position")


# The point's coordinate along the kernel's `position_axis`.
POSITION = Op("", "position", _supplied_by_the_engine)


class Instruction(NamedTuple):
    op: Op
    args: tuple[int, ...]  # Values are numbered from the inputs on through the instructions.
    dtype: DType  # Nominal: the value is held in `register(dtype)`, and not rounded.


@dataclass(frozen=True)
class Program:
    inputs: tuple[DType, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[int | None, ...]  # None is a gradient that is zero everywhere.

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.instructions, self.outputs))

    @functools.cached_property
    def dtypes(self) -> tuple[DType, ...]:
        return (*self.inputs, *(instruction.dtype for instruction in self.instructions))

    @functools.cached_property
    def cost(self) -> int:
        return sum(instruction.op.cost for instruction in self.instructions)

    @functools.cached_property
    def used_inputs(self) -> tuple[int, ...]:
        used = {*self.outputs, *(arg for each in self.instructions for arg in each.args)}
        return tuple(i for i in range(len(self.inputs)) if i in used)

    def depending_on(self, inputs: Iterable[int]) -> set[int]:
        """These inputs, and every value that is computed from one of them."""
        reached = set(inputs)
        for number, instruction in enumerate(self.instructions, len(self.inputs)):
            if not reached.isdisjoint(instruction.args):
                reached.add(number)
        return reached

    def zeroing(self, zero: Sequence[bool]) -> Program:
        outputs = [None if z else output for output, z in zip(self.outputs, zero, strict=True)]
        return _pruned(self.inputs, self.instructions, outputs, range(len(self.inputs)))

    def select(self, outputs: Sequence[int]) -> Program:
        """The program that computes only these of the outputs."""
        kept = [self.outputs[i] for i in outputs]
        return _pruned(self.inputs, self.instructions, kept, range(len(self.inputs)))

    def keeping_inputs(self, inputs: Sequence[int]) -> Program:
        """The same program without its other inputs, which it must not use."""
        return _pruned(self.inputs, self.instructions, self.outputs, inputs)


def _pruned(
    inputs: Sequence[DType],
    instructions: Sequence[Instruction],
    outputs: Sequence[int | None],
    kept_inputs: Sequence[int],
) -> Program:
    numbered = list(enumerate(instructions, len(inputs)))
    live = set(outputs)
    for number, instruction in reversed(numbered):
        if number in live:
            live.update(instruction.args)

    renumbered = {old: new for new, old in enumerate(kept_inputs)}
    kept = []
    for number, (op, args, dtype) in numbered:
        if number in live:
            kept.append(Instruction(op, tuple(renumbered[arg] for arg in args), dtype))
            renumbered[number] = len(renumbered)
    return Program(
        tuple(inputs[i] for i in kept_inputs),
        tuple(kept),
        tuple(None if output is None else renumbered[output] for output in outputs),
    )


class Value(NamedTuple):
    builder: Builder
    number: int
    dtype: DType

    def constant(self, value: Any, dtype: DType | None = None) -> Value:
        return self.builder.constant(value, self.dtype if dtype is None else dtype)


class Builder:
    """Records a program. An instruction that is already there is not recorded twice."""

    def __init__(self, inputs: Sequence[DType]) -> None:
        self.inputs = [Value(self, i, dtype) for i, dtype in enumerate(inputs)]
        self._numbers: dict[Instruction, int] = {}

    def emit(self, op: Op, args: Sequence[Value], dtype: DType) -> Value:
        instruction = Instruction(op, tuple(arg.number for arg in args), dtype)
        number = self._numbers.setdefault(instruction, len(self.inputs) + len(self._numbers))
        return Value(self, number, dtype)

    def constant(self, value: Any, dtype: DType) -> Value:
        scalar = np.asarray(value).astype(register(dtype))[()]
        return self.emit(
            Op("", _literal(scalar), lambda: scalar, cost=0, positive=bool(scalar > 0)), (), dtype
        )

    def inline(
        self,
        program: Program,
        args: Sequence[Value],
        linear: Sequence[Value | None] = (),
        position: Callable[[Value], Value] = lambda position: position,
    ) -> list[Any]:
        """Records `program` on `args` and then `linear`, the inputs that it is linear in.

        None there is a symbolic zero. What depends on such zeros and on no other linear input is
        None too, so it costs nothing, and never meets an infinite derivative.
        """
        values: list[Any] = [*args, *linear]
        active = {i for i, value in enumerate(linear, len(args)) if value is not None}
        for op, numbers, dtype in program.instructions:
            if not active.isdisjoint(numbers):
                active.add(len(values))
            elif any(values[n] is None for n in numbers):
                values.append(None)
                continue
            operands = [values[n] or self.constant(0, program.dtypes[n]) for n in numbers]
            value = self.emit(op, operands, dtype)
            values.append(position(value) if op is POSITION else value)
        return [None if output is None else values[output] for output in program.outputs]

    def finish(self, outputs: Sequence[Value | None]) -> Program:
        return _pruned(
            [value.dtype for value in self.inputs],
            list(self._numbers),
            [None if value is None else value.number for value in outputs],
            range(len(self.inputs)),
        )


def _literal(scalar: Any) -> str:
    name = spell(scalar.dtype)
    if scalar.dtype == BOOL:
        return str(scalar).lower()
    if scalar.dtype not in FLOATS:
        return f"{name}({int(scalar) % 2**64}ull)"
    if np.isnan(scalar):
        return f"not_a_number<{name}>()"
    if np.isinf(scalar):
        return f"{'-' * bool(scalar < 0)}infinity<{name}>()"
    return f"{name}({float(scalar)!r})"
