"""explain."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval

from jaxops.core.operator import PRIMITIVES
from jaxops.core.passes import Direction
from jaxops.cuda.dtypes import FLOATS, SPELLINGS
from jaxops.cuda.program import Program
from jaxops.fusion import graph
from jaxops.fusion.call import Call

_DERIVATIVES = {Direction.BACKWARD: "gradient", Direction.TANGENT: "tangent"}


@dataclass(frozen=True)
class Launch:
    """One jaxops kernel. Arrays are written as in a jaxpr: `f32[8,128]`."""

    name: str
    derivative: str  # "gradient" or "tangent" if the kernel computes that of its operations.
    operations: tuple[str, ...]
    sums: tuple[tuple[int, ...], ...]  # The axes of each kind of sum that it ends in.
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    bytes_moved: int
    repeats: int  # The product of the lengths of the scans around it.
    source: str
    notes: tuple[str, ...]  # What ended its region.

    def __str__(self) -> str:
        times = f", {self.repeats} times" * (self.repeats != 1)
        does = f"{self.derivative} of " * bool(self.derivative) + ", ".join(self.operations)
        lines = [
            f"{self.name}: {_size(self.bytes_moved)}{times}, from {self.source}",
            "; ".join([f"does   {does}", *(f"sum over {axes}" for axes in self.sums)]),
            f"reads  {' '.join(self.reads)}",
            f"writes {' '.join(self.writes)}",
            *self.notes,
        ]
        return "  " + "\n    ".join(lines)


@dataclass(frozen=True, repr=False)
class Report:
    """The jaxops kernels that a function and its gradient launch on a GPU."""

    forward: tuple[Launch, ...]
    backward: tuple[Launch, ...]
    residual_bytes: int  # All that is kept between the passes, XLA's arrays and arguments included.
    no_gradient: str | None = None  # JAX's reason, if it cannot differentiate the function.

    def __repr__(self) -> str:
        lines = []
        for title, launches in ("forward", self.forward), ("backward", self.backward):
            moved = sum(launch.bytes_moved * launch.repeats for launch in launches)
            count = f"{len(launches)} jaxops kernel{'s' * (len(launches) != 1)}"
            lines += [f"{title}: {count}, {_size(moved)} moved", *map(str, launches)]
        if self.no_gradient:
            return "\n".join([*lines[:-1], f"no gradient: {self.no_gradient}"])
        return "\n".join([*lines, f"residuals: {_size(self.residual_bytes)}"])


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Reports the jaxops kernels that `fn(*args, **kwargs)` and its gradient launch on a GPU.

    It only traces, so it needs no GPU, and an argument may be a `jax.ShapeDtypeStruct`. The
    gradient is with respect to every float array. Pass a fused function to see its regions.
    """
    call = Call.of(fn, args, kwargs)
    arrays = call.arrays

    def forward(arrays: list[Any]) -> Any:
        def of_floats(floats: dict[int, Any]) -> Any:
            results = call.rehearse([floats.get(i, x) for i, x in enumerate(arrays)])
            return list(filter(_is_float, results)), results

        return jax.vjp(
            of_floats, {i: x for i, x in enumerate(arrays) if _is_float(x)}, has_aux=True
        )

    try:
        first, (results, pullback, _) = jax.make_jaxpr(forward, return_shape=True)(arrays)
        second = jax.make_jaxpr(lambda pullback, g: pullback(g))(pullback, results)
    except Exception as error:  # A `while_loop`, say. If `fn` itself is at fault, it raises again.
        alone = jax.make_jaxpr(call.rehearse)(arrays)
        return Report(_launches(alone), (), 0, str(error).partition("\n")[0] or repr(error))
    residual_bytes = sum(map(_bytes, jax.tree.leaves(pullback)))
    return Report(_launches(first), _launches(second), residual_bytes)


def _is_float(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.dtype in FLOATS


def _launches(closed: Any) -> tuple[Launch, ...]:
    live, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))
    return tuple(_walk(live, None, 1))


def _walk(jaxpr: Any, caller: JaxprEqn | None, repeats: int) -> Iterator[Launch]:
    for eqn in graph.with_callers_source(jaxpr, caller):
        if eqn.primitive in PRIMITIVES:
            yield from _launch(eqn, repeats)
            continue
        length = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        for body in jaxprs_in_params(eqn.params):
            yield from _walk(body, eqn, repeats * length)


def _launch(eqn: Any, repeats: int) -> Iterator[Launch]:
    step, operands = eqn.params["step"], [atom.aval for atom in eqn.invars]
    kernel = step.kernel(operands)
    forwarded = kernel.forwarded(step.space.shape, tuple(x.shape for x in operands))
    computed = [i for i in range(len(kernel.outputs)) if i not in forwarded]
    if step.implementation == "xla" or 0 in step.space.shape or not computed:
        return
    reads = [operands[i] for i in kernel.only(computed)[1]]
    writes = [eqn.outvars[i].aval for i in computed]
    yield Launch(
        kernel.name,
        _DERIVATIVES.get(step.direction, ""),
        _operations(step.function.forward),
        tuple(dict.fromkeys(output.summed for output in kernel.outputs if output.summed)),
        tuple(map(_array, reads)),
        tuple(map(_array, writes)),
        sum(map(_bytes, [*reads, *writes])),
        repeats,
        graph.source_line(eqn),
        () if step.direction in _DERIVATIVES else step.function.notes,
    )


def _operations(program: Program) -> tuple[str, ...]:
    """Without those on constants, which the compiler folds."""
    varying = program.depending_on(range(len(program.inputs)))
    numbered = enumerate(program.instructions, len(program.inputs))
    return tuple(op.name for number, (op, _, _) in numbered if op.name and number in varying)


def _array(aval: Any) -> str:
    return f"{SPELLINGS[aval.dtype].cuda}[{','.join(map(str, aval.shape))}]"


def _bytes(x: Any) -> int:
    packed = isinstance(x.dtype, np.dtype) and x.dtype in SPELLINGS
    return -(-prod(x.shape) * (SPELLINGS[x.dtype].bits if packed else 8 * x.dtype.itemsize) // 8)


def _size(count: int) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"
