"""Notes for `explain`, as equations that do nothing. They outlive `jit`'s cache of a trace."""

from typing import Any

from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from jaxops.fusion import flat

LEFT_TO_XLA = Primitive("jaxops_left_to_xla")
LEFT_TO_XLA.multiple_results = True
FIELDS = "operations", "dtype", "shape", "reason"


def _nothing(*_: Any, **__: Any) -> list[Any]:
    return []


LEFT_TO_XLA.def_impl(_nothing)
LEFT_TO_XLA.def_abstract_eval(_nothing)
mlir.register_lowering(LEFT_TO_XLA, _nothing)


def left_to_xla(eqn: JaxprEqn, operations: tuple[str, ...], array: Any, reason: str) -> None:
    with flat.in_place_of(eqn):
        LEFT_TO_XLA.bind(
            **dict(zip(FIELDS, (operations, array.dtype, array.shape, reason), strict=True))
        )
