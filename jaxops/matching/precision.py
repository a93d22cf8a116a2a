"""The type in which an attention's kernels take their operands. None is narrower than XLA's."""

from jax import lax

from jaxops.attention import pointwise
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.types import BF16, F16, F32, HALVES, DType
from jaxops.jaxpr.flat import Equation, Var
from jaxops.matching.search import Function, Span
from jaxops.translate.primitives import is_a
from jaxops.translate.translate import check_type

_PRESETS = lax.DotAlgorithmPreset
_ALGORITHMS = {BF16: _PRESETS.BF16_BF16_F32, F16: _PRESETS.F16_F16_F32, F32: _PRESETS.TF32_TF32_F32}


def type_of_products(span: Span, function: Function) -> DType:
    """Queries and keys that were widened for the first product need not be, if the second one is
    narrow: its weights are rounded as far as their gradients would be."""

    def narrowest(var: Var) -> DType:
        while (maker := function.makers.get(var)) and is_a(maker, pointwise.REARRANGING):
            var = maker.inputs[0]
        return (maker.inputs[0] if maker and widens(maker) else var).aval.dtype

    products = span.first, span.second
    for aval in (var.aval for each in products for var in each.inputs + each.outputs):
        check_type(aval)
        if aval.dtype not in _ALGORITHMS or not all(isinstance(n, int) and n for n in aval.shape):
            raise UnsupportedError(f"no kernel has products of {aval.str_short(True)}")
    types = {*map(narrowest, span.first.inputs), *(x.aval.dtype for x in span.second.inputs)}
    dtype = types.pop() if len(types) == 1 and types <= {*HALVES} else F32
    for each in products:
        if not _is_precise_enough(each, dtype):
            precision = each.params["precision"]
            raise UnsupportedError(
                f"no kernel has products of {dtype} with the precision {precision}"
            )
    return dtype


def widens(equation: Equation) -> bool:
    """Whether it casts 16 bits to float32."""
    if equation.eqn.primitive is not lax.convert_element_type_p:
        return False
    return equation.inputs[0].aval.dtype in HALVES and equation.outputs[0].aval.dtype == F32


def _is_precise_enough(product: Equation, dtype: DType) -> bool:
    precision, types = product.params["precision"], {x.aval.dtype for x in product.inputs}
    if isinstance(precision, tuple):
        return not (dtype == F32 and F32 in types and lax.Precision.HIGHEST in precision)
    return precision in (None, _PRESETS.DEFAULT) or {precision} == set(map(_ALGORITHMS.get, types))
