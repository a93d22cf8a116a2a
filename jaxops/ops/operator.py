"""An operator: its primitives, and how it is applied."""

from collections.abc import Sequence

from jax import Array
from jax.interpreters import ad

from jaxops.autodiff import operators
from jaxops.lowering import primitive
from jaxops.lowering.fusion import Implementation
from jaxops.lowering.space import Space
from jaxops.translate.operator import Function, OperatorFusion, Output


class Operator:
    def __init__(self, name: str) -> None:
        self.name = name
        forward, backward, tangent = self.primitives = primitive.family(name)
        ad.primitive_jvps[forward] = operators.forward_jvp
        ad.primitive_transposes[forward] = operators.forward_transpose
        for linear in (backward, tangent):
            ad.primitive_jvps[linear] = operators.linear_jvp
            ad.primitive_transposes[linear] = operators.linear_transpose

    def __call__(
        self,
        function: Function,
        operands: Sequence[Array],
        implementation: Implementation,
        space: Space | None = None,
        position_axis: int = 0,
    ) -> Array:
        """Applies `function` to operands of one rank."""
        (result,) = OperatorFusion(
            primitives=self.primitives,
            implementation=implementation,
            space=space or Space.spanned_by(operands),
            function=function,
            wanted=(Output(0, function.result),),
            position_axis=position_axis,
        ).bind(operands)
        function.show_to_checkify(result)
        return result
