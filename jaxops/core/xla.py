"""Runs a kernel as ordinary JAX operations."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from jaxops.core.space import Space, mesh_of
from jaxops.cuda.dtypes import register
from jaxops.cuda.kernel import Kernel
from jaxops.cuda.program import POSITION


def evaluate(kernel: Kernel, space: Space, operands: Sequence[Array]) -> list[Array]:
    mesh = mesh_of([jax.typeof(x) for x in operands])
    sharding = NamedSharding(mesh, space.spec(space.shape)) if any(space.partitions) else None

    # Programs choose their own types, whatever the user's settings.
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        values: list[Any] = [lax.convert_element_type(x, register(x.dtype)) for x in operands]
        for op, args, dtype in kernel.program.instructions:
            if op is POSITION:
                axis = kernel.position_axis
                assert axis is not None
                values.append(lax.broadcasted_iota(dtype, space.shape, axis, out_sharding=sharding))
            else:
                values.append(op.xla(*(values[arg] for arg in args)))

        outputs = []
        for number, (dtype, summed) in zip(kernel.program.outputs, kernel.outputs, strict=True):
            assert number is not None
            value = jnp.broadcast_to(values[number], space.shape, out_sharding=sharding)
            if summed:
                value = jnp.sum(value, summed, keepdims=True)
            # By way of the register, so that float64 rounds to 16 bits as it does in a kernel.
            outputs.append(value.astype(register(dtype)).astype(dtype))
        return outputs
