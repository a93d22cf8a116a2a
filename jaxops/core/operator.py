"""An operator: its primitives, and how it is applied."""

from collections.abc import Sequence

from jax import Array, lax
from jax.interpreters import ad

from jaxops.core import derivatives, primitives
from jaxops.core.function import Function
from jaxops.core.operator_pass import OperatorPass, Output
from jaxops.core.passes import Implementation
from jaxops.core.space import Space
from jaxops.cuda.dtypes import FLOATS


class Operator:
    def __init__(self, name: str) -> None:
        self.name = name
        forward, backward, tangent = self.primitives = primitives.family(name)
        ad.primitive_jvps[forward] = derivatives.forward_jvp
        ad.primitive_transposes[forward] = derivatives.forward_transpose
        for linear in (backward, tangent):
            ad.primitive_jvps[linear] = derivatives.linear_jvp
            ad.primitive_transposes[linear] = derivatives.linear_transpose

    def __call__(
        self,
        function: Function,
        operands: Sequence[Array],
        implementation: Implementation,
        space: Space | None = None,
        position_axis: int = 0,
    ) -> Array:
        """Applies `function` to operands of one rank."""
        (result,) = OperatorPass(
            primitives=self.primitives,
            implementation=implementation,
            space=space or Space.spanned_by(operands),
            function=function,
            wanted=(Output(0, function.result),),
            position_axis=position_axis,
        ).bind(operands)
        show_to_checkify(function, result)
        return result


def show_to_checkify(function: Function, result: Array) -> None:
    """`checkify` looks for NaN in the results of JAX's own arithmetic alone, used or not."""
    if not function.mask and function.result.dtype in FLOATS:  # What only selects makes no NaN.
        value = lax.stop_gradient(result)
        lax.mul(value, value)
