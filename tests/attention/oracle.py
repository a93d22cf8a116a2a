"""A function's value in float64, whatever types it names. It shares no code with jaxops."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal


def _is_float(dtype):
    return jnp.issubdtype(dtype, jnp.floating)


def _interpreted(closed, args, bind):
    values = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    values.update(zip(closed.jaxpr.invars, args, strict=True))

    def read(atom):
        return jnp.asarray(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else values[atom]

    for eqn in closed.jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if eqn.primitive.name in ("jit", "custom_jvp_call"):
            body = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
            results = _interpreted(body, operands, bind)
        else:
            results = bind(eqn, operands)
        results = results if isinstance(results, list | tuple) else [results]
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, closed.jaxpr.outvars))


def _as_written(eqn, operands):
    return eqn.primitive.bind(*operands, **eqn.params)


def _widened(x):
    return jnp.asarray(x).astype("float64") if _is_float(jax.typeof(x).dtype) else x


def _in_float64(eqn, operands):
    name, params = eqn.primitive.name, eqn.params
    if name == "dot_general":
        return lax.dot_general(*map(_widened, operands), params["dimension_numbers"])
    if name == "convert_element_type" and _is_float(params["new_dtype"]):
        return operands[0].astype("float64")
    return _as_written(eqn, list(map(_widened, operands)))


def _rounded(x, dtype):
    """A float32 stays one, and XLA cannot take this back as it can a cast."""
    exponent, mantissa = {"float16": (5, 10), "bfloat16": (8, 7), "tf32": (8, 10)}.get(
        dtype, (8, 23)
    )
    rounded = lax.reduce_precision(x, exponent, mantissa)
    return (
        jnp.where(abs(x) < 2**-14, jnp.round(x * 2**24) / 2**24, rounded)
        if exponent == 5
        else rounded
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _rounding(x, forward, backward):
    return _rounded(x, forward)


_rounding.defvjp(
    lambda x, forward, _: (_rounded(x, forward), None),
    lambda forward, backward, _, g: (_rounded(g, backward),),
)


_ALGORITHMS = {
    lax.DotAlgorithmPreset.BF16_BF16_F32: "bfloat16",
    lax.DotAlgorithmPreset.F16_F16_F32: "float16",
}


def _with_tensor_cores(eqn, operands):
    if eqn.primitive.name != "dot_general":
        return _as_written(eqn, operands)

    def taken(dtype):
        narrow = _ALGORITHMS.get(eqn.params["precision"])
        return narrow or ("tf32" if dtype == "float32" else dtype.name)

    dtype = eqn.outvars[0].aval.dtype
    wide = (_rounding(x.astype("float32"), taken(x.dtype), x.dtype.name) for x in operands)
    product = lax.dot_general(*wide, eqn.params["dimension_numbers"])
    return _rounding(product, dtype.name, taken(dtype)).astype(dtype)


def in_float64(fn, *like):
    """It is traced for arguments `like` these. Call the result with x64 on."""
    closed = jax.make_jaxpr(fn)(*like)
    return lambda *args: list(map(_widened, _interpreted(closed, args, _in_float64)))


def as_on_a_gpu(fn, *like):
    """A GPU rounds what its products take and give, and float32 to TF32. A CPU need not."""
    closed = jax.make_jaxpr(fn)(*like)
    return lambda *args: _interpreted(closed, args, _with_tensor_cores)
