"""JAX's default generator. A graph holds a key as one 64-bit number."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from jaxops.ir.graph import Op, Value
from jaxops.ir.types import U32, U64
from jaxops.translate.emit import Site, Unrolled, each_index


def _joined(high: Array, low: Array) -> Array:
    high, low = (lax.convert_element_type(x, U64) for x in (high, low))
    return high << np.uint64(32) | low


def _hashed(*words: Array) -> Array:
    return _joined(*threefry2x32_p.bind(*jax.numpy.broadcast_arrays(*words)))


_JOINED = Op("", "u64({0}) << 32 | {1}", _joined, cost=0)
_HIGH = Op("", "u32({0} >> 32)", lambda x: (x >> np.uint64(32)).astype(U32), cost=0)
_LOW = Op("", "u32({0})", lambda x: x.astype(U32), cost=0)
_THREEFRY = Op("threefry", "threefry({args})", _hashed, "kernels/threefry.cuh", cost=72)


def is_key(aval: Any) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)


@functools.cache
def threefry_key() -> Any:
    """Its type."""
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype


def as_words(x: Array) -> Array:
    """A key as the two numbers that memory holds. Any other array as it is."""
    return jax.random.key_data(x) if is_key(jax.typeof(x)) else x


def from_words(x: Array, like: Any) -> Array:
    return jax.random.wrap_key_data(x, impl="threefry2x32") if is_key(like) else x


def of_word(word: Any) -> np.uint64:
    """The key that has it twice."""
    return np.uint64(word) << np.uint64(32) | np.uint64(word)


def _words(x: Value) -> list[Value]:
    return x.args if x.node.op is _JOINED else [_HIGH(x, dtype=U32), _LOW(x, dtype=U32)]


def wrap(_: Site, words: Unrolled) -> list[Unrolled]:
    return each_index(lambda *xs: [_JOINED(*xs, dtype=U64)], words[..., 0], words[..., 1])


def unwrap(_: Site, keys: Unrolled) -> list[Unrolled]:
    return [np.stack(each_index(_words, keys), -1)]


def threefry(_: Site, *words: Unrolled) -> list[Unrolled]:
    return each_index(lambda *xs: _words(_THREEFRY(*xs, dtype=U64)), *words)
