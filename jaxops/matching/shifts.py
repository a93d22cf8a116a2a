"""Whether a gradient would flow through a row's maximum. The kernels give none.

A softmax written by hand may lack `stop_gradient`, but its shift cancels all the same. So this
follows how each value moves with the shift, until nothing does.
"""

from collections.abc import Callable, Container
from typing import NamedTuple

from jaxops.attention import pointwise
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.types import DIFFERENTIABLE
from jaxops.jaxpr.flat import Equation, Var
from jaxops.matching.search import Function


class Dependence(NamedTuple):
    """The value is x + degree * shift, or x * exp(degree * shift), where x does not move."""

    shift: Var
    degree: int
    is_factor: bool


def require_to_cancel(
    maximum: Equation, function: Function, keeps_rows: Callable[[Equation, Container[Var]], bool]
) -> None:
    """Each row has its own shift. `keeps_rows` says whether an equation that reads some of these
    values keeps their rows apart."""
    (most,) = maximum.outputs
    moving: dict[Var, Dependence] = {most: Dependence(most, 1, False)}
    readers = set(function.readers[most])
    while readers:
        if None in readers:
            raise _gradient_flows()
        reader = min(filter(None, readers), key=function.places.__getitem__)
        readers.remove(reader)
        result = _through(reader, list(map(moving.get, reader.inputs)))
        if result and not keeps_rows(reader, moving):
            raise _gradient_flows()
        if result and result.degree:
            moving[reader.outputs[0]] = result
            readers.update(function.readers[reader.outputs[0]])


def _gradient_flows() -> UnsupportedError:
    return UnsupportedError(
        "a gradient flows through its maximum, which stop_gradient would prevent"
    )


def _through(equation: Equation, operands: list[Dependence | None]) -> Dependence | None:
    name, (first, *others) = equation.name, filter(None, operands)
    types = (getattr(var.aval, "dtype", None) for var in equation.outputs)
    has_float = not equation.is_ordered and any(x in DIFFERENTIABLE for x in types)
    if name == "stop_gradient" or (not has_float and pointwise.is_elementwise(equation.eqn)):
        return None
    if any((x.shift, x.is_factor) != (first.shift, first.is_factor) for x in others):
        raise _gradient_flows()
    degrees = [x.degree if x else 0 for x in operands]
    if pointwise.is_identity(equation.eqn) or name in ("convert_element_type", "slice"):
        return first
    if first.is_factor:
        if name in ("mul", "dot_general", "div"):
            return first._replace(degree=degrees[0] + degrees[1] * (-1 if name == "div" else 1))
        if name == "log":
            return first._replace(is_factor=False)
        cases = list(zip(equation.inputs, degrees, strict=True))[name == "select_n" :]
        is_uniform = all(degree == first.degree or pointwise.is_zero(var) for var, degree in cases)
        if name in ("abs", "neg", "add", "sub", "reduce_sum", "select_n") and is_uniform:
            return first
    elif name == "reduce_max":
        return first
    elif name in ("add", "sub"):
        return first._replace(degree=degrees[0] + degrees[1] * (-1 if name == "sub" else 1))
    elif name == "exp":
        return first._replace(is_factor=True)
    elif name in ("max", "select_n"):  # What cancels this cancels all that it is made from.
        return Dependence(equation.outputs[0], 1, False)
    raise _gradient_flows()
