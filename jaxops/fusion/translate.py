"""Turns one equation into a `Function`, whose backward program JAX's own differentiation gives."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Primitive, jaxprs_in_params, primitives

from jaxops.core.function import Function, Type
from jaxops.core.operator import PRIMITIVES, Operator
from jaxops.core.passes import Direction, Implementation
from jaxops.cuda.dtypes import BOOL, F32, FLOATS, INTEGERS, DType, register
from jaxops.cuda.program import Builder, Op, Program, Value
from jaxops.fusion import scalar_ops
from jaxops.fusion.graph import Node, bind, is_view, transposes
from jaxops.fusion.scalar_ops import NotElementwiseError

FUSED = Operator("fused")

_CUSTOM_RULES = {"custom_jvp_call", "custom_vjp_call"}
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
_JAXS_OWN = {p.name: p for p in vars(primitives).values() if isinstance(p, Primitive)}

# The arguments that keep an operation linear: x is linear, 0 is zero and c is anything else.
_LINEAR = {
    "add": "[x0]{2}",
    "sub": "[x0]{2}",
    "neg": "x",
    "convert": "x",
    "mul": "x[c0]|[c0]x",
    "div": "x[c0]",
    "where": "[c0][x0]{2}",
}


class Step(NamedTuple):
    """An elementwise equation."""

    function: Function
    results: tuple[int, ...] = (0,)  # Which of the function's results the equation has.
    own_rule: bool = False  # Whether differentiating the forward program would give another.
    is_operator: bool = False
    implementation: Implementation = None


def translate(node: Node) -> Step | None:
    eqn = node.eqn
    avals = [var.aval for var in (*node.inputs, *node.outputs)]
    if eqn.effects or not node.outputs or not all(map(_is_plain, avals)):
        return None
    if eqn.primitive in PRIMITIVES:
        return _operator(eqn.params["step"])
    if eqn.primitive.name in _CUSTOM_RULES:
        return _with_custom_rule(eqn, [bool(var.origin.known) for var in node.inputs])
    if eqn.primitive.multiple_results or _is_namesake(eqn.primitive):
        return None
    # What a conversion's sharding says, its result's type says too.
    params = tuple((key, None if key == "sharding" else value) for key, value in eqn.params.items())
    inputs, result = tuple(var.aval.dtype for var in node.inputs), Type.of(node.outputs[0].aval)
    try:
        return _primitive(eqn.primitive, params, inputs, result)
    except TypeError:  # A parameter cannot be hashed, as none of an elementwise primitive's is.
        return None


def _is_plain(aval: Any) -> bool:
    return (
        isinstance(aval, ShapedArray)
        and isinstance(aval.dtype, np.dtype)
        and aval.dtype in (BOOL, *INTEGERS, *FLOATS)
        and not (aval.sharding.spec.unreduced or aval.sharding.spec.reduced)
    )


def _is_namesake(primitive: Primitive) -> bool:
    return _JAXS_OWN.get(primitive.name, primitive) is not primitive


def _operator(step: Any) -> Step | None:
    if step.direction is not Direction.FORWARD or step.position_axis is not None:
        return None
    results = tuple(wanted.number for wanted in step.wanted)
    if any(wanted.summed for wanted in step.wanted) or max(results) >= len(step.function.results):
        return None
    return Step(step.function, results, True, step.implementation != "xla", step.implementation)


@functools.lru_cache(maxsize=4096)
def _primitive(
    primitive: Primitive, params: tuple[Any, ...], inputs: tuple[DType, ...], result: Type
) -> Step | None:
    accuracy = result.dtype if result.dtype in FLOATS or not inputs else inputs[0]
    moving = [i for i, dtype in enumerate(inputs) if dtype in FLOATS and result.dtype in FLOATS]
    try:
        builder = Builder(inputs)
        value = scalar_ops.apply(primitive.name, dict(params), builder.inputs, accuracy)
        forward = builder.finish([value])
        # The rule is traced in float32 for a 16-bit type, which would round its constants.
        wide = dict(params)
        if "new_dtype" in wide:
            wide["new_dtype"] = register(wide["new_dtype"])
        scalars = [ShapedArray((), register(dtype)) for dtype in (*inputs, result.dtype)]
        with jax.enable_x64(True):  # The function may have enabled it for these operations alone.
            backward = _backward(
                lambda *xs: [primitive.bind(*xs, **wide)], scalars, 1, moving, accuracy
            )
    except NotElementwiseError:
        return None
    return Step(Function.saving_what_is_used([result], forward, backward))


def _with_custom_rule(eqn: Any, constant: Sequence[bool]) -> Step | None:
    inputs, outputs = [atom.aval for atom in eqn.invars], [var.aval for var in eqn.outvars]
    moving = [i for i, aval in enumerate(inputs) if aval.dtype in FLOATS and not constant[i]]
    # A broadcast operand's rule would sum, and might go on to do something that is not linear.
    whole = [*outputs, *(x for i, x in enumerate(inputs) if i in moving or x.shape)]
    if any(aval.shape != outputs[0].shape for aval in whole):
        return None
    try:
        builder = Builder([aval.dtype for aval in inputs])
        forward = builder.finish(_jaxpr(builder, eqn.params["call_jaxpr"], builder.inputs, F32))
        backward = _backward(lambda *xs: bind(eqn, xs), inputs + outputs, len(outputs), moving, F32)
    except Exception:  # The user's rule may also raise, which matters only if it is ever needed.
        return None
    function = Function.saving_what_is_used(list(map(Type.of, outputs)), forward, backward)
    inside = set(_implementations(eqn))
    demand: Implementation = "cuda" if "cuda" in inside else None
    return Step(function, tuple(range(len(outputs))), True, bool(inside - {"xla"}), demand)


def _implementations(eqn: JaxprEqn) -> Iterator[Implementation]:
    """Those of the operators that the equation calls."""
    if eqn.primitive in PRIMITIVES:
        yield eqn.params["step"].implementation
    for body in jaxprs_in_params(eqn.params):
        for inner in body.eqns:
            yield from _implementations(inner)


def with_rule(rule: Function | Callable[[], Step | None], j: int) -> Op:
    """Marks a value, which its arguments follow, as result `j` of a function with its own rule.

    A second derivative differentiates the backward program's XLA form, and must meet that rule
    there. To a kernel the mark is nothing. A rule that calls its own function has no end, so it
    can be given lazily.
    """

    def xla(value: Array, *args: Array) -> Array:
        function = rule if isinstance(rule, Function) else getattr(rule(), "function", None)
        if function is None:
            return value
        results = tuple(Type(register(each.dtype)) for each in function.results)
        rank = max(map(jnp.ndim, args))
        operands = [jnp.array(x, copy=False, ndmin=rank) for x in args]
        return FUSED(replace(function, results=results), operands, "xla")[j]

    return Op("", "{0}", xla, cost=0, positive=(0,), key=(rule, j))


def _backward(
    call: Callable[..., Sequence[Any]],
    avals: Sequence[ShapedArray],
    results: int,
    moving: Sequence[int],
    accuracy: DType,
) -> Program:
    """`avals` are of the inputs and then the results. Gradients are for the inputs `moving`."""
    count = len(avals) - results
    floats = [j for j in range(results) if avals[count + j].dtype in FLOATS]

    def pullback(*args: Any) -> Any:
        def of_moving(changed: dict[int, Any]) -> list[Any]:
            outputs = call(*(changed.get(i, x) for i, x in enumerate(args[:count])))
            return [outputs[j] for j in floats]

        _, pull = jax.vjp(of_moving, {i: args[i] for i in moving})
        return pull([args[count + j] for j in floats])

    builder, gradients = Builder([aval.dtype for aval in avals]), {}
    if moving and floats:
        values = _jaxpr(builder, jax.make_jaxpr(pullback)(*avals), builder.inputs, accuracy)
        gradients = dict(zip(moving, values, strict=True))
    return _linear(builder.finish([gradients.get(i) for i in range(count)]), count)


def _linear(program: Program, residuals: int) -> Program:
    """Drops the zero gradients that JAX filled in, and refuses a rule such as gradient clipping.

    Forward mode and higher derivatives rely on a backward program being linear in its cotangents.
    """
    kinds = ["c" if i < residuals else "x" for i in range(len(program.inputs))]
    for op, args, dtype in program.instructions:
        pattern = "".join(kinds[arg] for arg in args)
        if "x" not in pattern:
            is_zero = (op.name, pattern) == ("convert", "0") if args else op.xla() == 0
            kinds.append("0" if is_zero else "c")
        elif dtype in FLOATS and re.fullmatch(_LINEAR.get(op.name, ""), pattern):
            kinds.append("x")
        else:
            raise NotElementwiseError
    outputs = ["0" if output is None else kinds[output] for output in program.outputs]
    if "c" in outputs:
        raise NotElementwiseError
    return program.zeroing([kind == "0" for kind in outputs])


def _jaxpr(builder: Builder, closed: Any, args: Sequence[Value], accuracy: DType) -> list[Value]:
    """Records a jaxpr in which every array is a scalar, a broadcast of one, or of one shape."""
    jaxpr = closed.jaxpr
    if jaxpr.effects or any(
        isinstance(c, jax.core.Tracer) or np.size(c) != 1 for c in closed.consts
    ):
        raise NotElementwiseError
    values = dict(zip(jaxpr.invars, args, strict=True))
    for var, const in zip(jaxpr.constvars, closed.consts, strict=True):
        values[var] = builder.constant(np.reshape(const, ()), var.aval.dtype)

    def read(atom: Any) -> Value:
        aval = atom.aval
        if not _is_plain(aval) or (isinstance(atom, Literal) and aval.shape):
            raise NotElementwiseError
        if isinstance(atom, Literal):
            return builder.constant(atom.val, aval.dtype)
        return values[atom]._replace(dtype=aval.dtype)

    for eqn in jaxpr.eqns:
        outputs = _equation(builder, eqn, list(map(read, eqn.invars)), accuracy)
        values.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _equation(builder: Builder, eqn: Any, args: list[Value], accuracy: DType) -> list[Value]:
    name = eqn.primitive.name
    if name in _CALLS:
        return _jaxpr(builder, eqn.params[_CALLS[name]], args, accuracy)
    before, after = (atoms[0].aval if atoms else None for atoms in (eqn.invars, eqn.outvars))
    if not isinstance(before, ShapedArray) or not isinstance(after, ShapedArray):
        raise NotElementwiseError
    if name in _CUSTOM_RULES:
        scalars = [atom.aval.shape != after.shape for atom in eqn.invars]
        rule = functools.cache(lambda: _with_custom_rule(eqn, scalars))
        values = _jaxpr(builder, eqn.params["call_jaxpr"], args, accuracy)
        return [with_rule(rule, j)(value, *args) for j, value in enumerate(values)]
    if eqn.primitive in PRIMITIVES and (step := _operator(eqn.params["step"])):
        values = builder.inline(step.function.forward, args)
        return [with_rule(step.function, j)(values[j], *args) for j in step.results]
    if is_view(eqn) and (before.size == 1 or before.shape == after.shape) and not transposes(eqn):
        return args
    if _is_namesake(eqn.primitive):
        raise NotElementwiseError
    dtype = after.dtype if after.dtype in FLOATS else args[0].dtype
    return [scalar_ops.apply(name, eqn.params, args, accuracy if dtype == F32 else dtype)]
