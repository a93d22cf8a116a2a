"""Turns one equation into a `Function`, whose backward program JAX's own differentiation gives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Primitive

from jaxops.core.function import Function, Type
from jaxops.core.operator import PRIMITIVES
from jaxops.core.passes import Direction, Implementation
from jaxops.cuda.dtypes import BOOL, F32, FLOATS, INTEGERS, DType, register
from jaxops.cuda.program import Builder, Program, Value
from jaxops.fusion import scalar_ops
from jaxops.fusion.graph import VIEWS, Node, bind, transposes
from jaxops.fusion.scalar_ops import NotElementwiseError

_CUSTOM_RULES = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", **_CUSTOM_RULES}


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
        return _with_custom_rule(node)
    if eqn.primitive.multiple_results:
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
        backward = _backward(
            lambda *xs: [primitive.bind(*xs, **wide)], scalars, 1, moving, accuracy
        )
    except NotElementwiseError:
        return None
    return Step(Function.saving_what_is_used([result], forward, backward))


def _with_custom_rule(node: Node) -> Step | None:
    inputs, outputs = [var.aval for var in node.inputs], [var.aval for var in node.outputs]
    moving = [
        i for i, var in enumerate(node.inputs) if var.aval.dtype in FLOATS and not var.origin.known
    ]
    # A broadcast operand's rule would sum, and might go on to do something that is not linear.
    whole = [*outputs, *(x for i, x in enumerate(inputs) if i in moving or x.shape)]
    if any(aval.shape != outputs[0].shape for aval in whole):
        return None
    try:
        builder = Builder([aval.dtype for aval in inputs])
        forward = builder.finish(_equation(builder, node.eqn, builder.inputs, F32))
        call = functools.partial(bind, node.eqn)
        backward = _backward(lambda *xs: call(xs), [*inputs, *outputs], len(outputs), moving, F32)
    except Exception:  # The user's rule may also raise, which matters only if it is ever needed.
        return None
    function = Function.saving_what_is_used(list(map(Type.of, outputs)), forward, backward)
    return Step(function, tuple(range(len(outputs))), own_rule=True)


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
    # A gradient that no cotangent reaches is a zero that JAX has filled in.
    program = builder.finish([gradients.get(i) for i in range(count)])
    reached = program.depending_on(range(count, len(avals)))
    return program.zeroing([output not in reached for output in program.outputs])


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
        if not _is_plain(atom.aval) or (isinstance(atom, Literal) and atom.aval.shape):
            raise NotElementwiseError
        if isinstance(atom, Literal):
            return builder.constant(atom.val, atom.aval.dtype)
        return values[atom]._replace(dtype=atom.aval.dtype)

    for eqn in jaxpr.eqns:
        outputs = _equation(builder, eqn, list(map(read, eqn.invars)), accuracy)
        values.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _equation(builder: Builder, eqn: JaxprEqn, args: list[Value], accuracy: DType) -> list[Value]:
    name = eqn.primitive.name
    before, after = (atoms[0].aval if atoms else None for atoms in (eqn.invars, eqn.outvars))
    if name in _CALLS:
        return _jaxpr(builder, eqn.params[_CALLS[name]], args, accuracy)
    if not isinstance(before, ShapedArray) or not isinstance(after, ShapedArray):
        raise NotElementwiseError
    if name in VIEWS and (before.size == 1 or before.shape == after.shape):
        if not transposes(eqn):
            return args
    elif eqn.primitive in PRIMITIVES and len({atom.aval for atom in eqn.outvars}) == 1:
        step = eqn.params["step"]
        if step.position_axis is None and not any(wanted.summed for wanted in step.wanted):
            return builder.inline(step.kernel(args).program, args)
    dtype = after.dtype if after.dtype in FLOATS else args[0].dtype
    return [scalar_ops.apply(name, eqn.params, args, accuracy if dtype == F32 else dtype)]
