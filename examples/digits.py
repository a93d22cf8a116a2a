"""Trains a small Flax network on scikit-learn's digits, with `jaxops.fuse` around its loss.

The network has a maxout layer, a quantised PACT activation and GeM pooling.

    python examples/digits.py
"""

import sys
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxops

EPOCHS = 20
BATCH = 32
REQUIRED_ACCURACY = 0.95


class Maxout(nn.Module):
    """The larger of two convolutions."""

    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        pieces = [nn.Conv(self.features, (3, 3))(x) for _ in range(2)]
        return jaxops.maximum(*pieces)


class Pact(nn.Module):
    """Clips to a learned limit and rounds to four bits, with a straight-through gradient."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        limit = self.param("limit", nn.initializers.constant(4.0), ())
        clipped = jaxops.clip(x, 0.0, limit)
        rounded = jnp.round(clipped * (15 / limit)) * (limit / 15)
        return clipped + jax.lax.stop_gradient(rounded - clipped)


class Gem(nn.Module):
    """Pools each channel with a learned power: 1 is the mean, and infinity the maximum."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        p = self.param("p", nn.initializers.constant(3.0), ())
        return jaxops.pow(jaxops.pow(jaxops.clip(x, 1e-6), p).mean((1, 2)), 1 / p)


class Network(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = Maxout(16)(images)
        x = Pact()(nn.Conv(64, (4, 4), padding="VALID")(x))
        return nn.Dense(10)(Gem()(x))


@jaxops.fuse
def loss(params: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
    logits = Network().apply(params, images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def main() -> int:
    digits = load_digits()
    images = (digits.images[..., None] / 8 - 1).astype(np.float32)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, digits.target, test_size=0.25, random_state=0, stratify=digits.target
    )
    batches = len(train_images) // BATCH
    optimiser = optax.adamw(optax.cosine_onecycle_schedule(EPOCHS * batches, 0.01))

    @jax.jit
    def step(params: Any, moments: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, ...]:
        value, gradients = jax.value_and_grad(loss)(params, images, labels)
        updates, moments = optimiser.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, value

    params = jax.jit(Network().init)(jax.random.key(0), images[:1])
    moments = optimiser.init(params)
    rng = np.random.default_rng(0)
    for epoch in range(1, EPOCHS + 1):
        values = []
        for batch in rng.permutation(len(train_images))[: batches * BATCH].reshape(batches, BATCH):
            params, moments, value = step(params, moments, train_images[batch], train_labels[batch])
            values.append(value)
        if epoch % 5 == 0:
            print(f"Epoch {epoch:2}: loss {np.mean(jax.device_get(values)):.4f}")

    predictions = np.argmax(jax.jit(Network().apply)(params, test_images), axis=1)
    accuracy = np.mean(np.asarray(predictions) == test_labels)
    print(f"Test accuracy on {jax.devices()[0].device_kind}: {accuracy:.1%}")
    if accuracy < REQUIRED_ACCURACY:
        print(f"That is below {REQUIRED_ACCURACY:.0%}.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
