"""Programs in which what fuses lies beside what does not, as their users write them."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special, stats

from benchmarks.workload import Operand, Workload
from benchmarks.workloads.indexing import messages

_program = partial(Workload, composite=True, takes_ops=False, rereads=True)


def _normal(*shape: int, dtype: str = "float32", gradient: bool = True) -> Operand:
    return Operand(shape, dtype, normal=True, gradient=gradient)


def _whole(*shape: int, below: int) -> Operand:
    return Operand(shape, "int32", 0, below, whole=True, gradient=False)


def gaussian_sum(targets: Array, sources: Array, charges: Array) -> Array:
    distances = jnp.square(targets[:, None, :] - sources[None, :, :]).sum(2)
    return jnp.sum(charges * jnp.exp(-distances), 1)


def gravity(places: Array, masses: Array) -> Array:
    apart = places - places[:, None]
    softened = jnp.sum(apart * apart, 2, keepdims=True) + 0.1
    return jnp.sum(masses[:, None] * apart * lax.rsqrt(softened) ** 3, 1)


def negative_binomial(log_mean: Array, log_shape: Array, counts: Array) -> Array:
    shape, k = jnp.exp(log_shape), counts.astype("float32")
    chance = jax.nn.sigmoid(log_mean - log_shape)
    ways = special.gammaln(k + shape) - special.gammaln(k + 1) - special.gammaln(shape)
    return jnp.sum(ways + special.xlogy(k, chance) + special.xlog1py(shape, -chance), 1)


def mlp_by_token(tokens: Array, up: Array, bias: Array, down: Array) -> Array:
    return jax.vmap(lambda token: down @ jax.nn.gelu(up @ token + bias))(tokens)


def policy_losses(logits: Array, reference: Array) -> tuple[Array, ...]:
    ours, theirs = (jax.nn.log_softmax(x.astype("float32")) for x in (logits, reference))
    chances = jnp.exp(ours)
    return -jnp.sum(chances * ours, 1), jnp.sum(chances * (ours - theirs), 1), ours[:, 0]


_POINTS, _NUMBERS = _normal(2**14, 3), Operand((2**14,), "float32")
_LOGITS, _EDGES = partial(_normal, 2048, 2**17, dtype="bfloat16"), _whole(2**21, below=2**17)
_MLP = (2**15, 768), (3072, 768), (3072,), (768, 3072)
PROGRAMS = [
    _program("sum over pairs", gaussian_sum, (_POINTS, _POINTS, _NUMBERS), (_NUMBERS,)),
    _program("gravity", gravity, (_POINTS, _NUMBERS)),
    _program(
        "negative binomial",
        negative_binomial,
        (_normal(128, 200_000), _normal(128, 1), _whole(200_000, below=11)),
        (_normal(128),),
    ),
    _program("MLP by token", mlp_by_token, tuple(_normal(*x, dtype="bfloat16") for x in _MLP)),
    _program(
        "policy losses", policy_losses, (_LOGITS(), _LOGITS(gradient=False)), (_normal(2048),) * 3
    ),
    _program("normal quantile", stats.norm.ppf, (Operand((2**24,), "float32", 0.001, 0.999),)),
    _program("messages", messages, (_normal(2**17, 128), _normal(2**21), _EDGES, _EDGES)),
]


def convolutions(x: Array, weights: Array, scales: Array) -> Array:
    """No CUDA graph holds a convolution, so the host launches the kernels between them."""
    for scale in scales:
        y = lax.conv_general_dilated(
            x, weights, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )
        x = jnp.tanh(jax.nn.standardize(y.astype("float32"), (0, 1, 2)) * scale).astype(x.dtype)
    return x


def of_every_size() -> Iterator[Workload]:
    weights, scales = (
        _normal(3, 3, 64, 64, dtype="bfloat16"),
        Operand((16, 64), "float32", 0.2, 0.4),
    )
    for n in range(21, 26):
        x = _normal(2 ** (n - 16), 32, 32, 64, dtype="bfloat16")
        yield _program(f"`2**{n}` elements", convolutions, (x, weights, scales), allowed_error=0.1)
