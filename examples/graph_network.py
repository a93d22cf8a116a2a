"""Finds the communities of a graph with hubs, with and without `jaxops.fuse`.

A node's own features say little, so a network must pass messages along the edges. This prints both
runs' losses, accuracies and step times. `fuse` makes kernels only on a GPU; on a CPU the graph is
smaller, and the two runs are alike.

    python examples/graph_network.py
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops

ON_GPU = jax.default_backend() == "gpu"
NODES, WIDTH, DTYPE = (2**15, 128, jnp.bfloat16) if ON_GPU else (2**10, 32, jnp.float32)
COMMUNITIES, DEGREE, STEPS = 8, 16, 60


class Graph(NamedTuple):
    features: np.ndarray
    senders: np.ndarray
    receivers: np.ndarray
    shares: np.ndarray  # Of each edge, among those that reach its receiver.
    labels: np.ndarray


def planted_graph() -> Graph:
    """The nth busiest node sends 1/n as often as the first. Most edges stay in their community."""
    rng, edges = np.random.default_rng(0), NODES * DEGREE
    labels = np.arange(NODES) % COMMUNITIES
    senders = (NODES ** rng.random(edges)).astype(np.int32) - 1
    receivers = rng.integers(NODES, size=edges, dtype=np.int32)
    receivers += (labels[senders] - labels[receivers]) * (rng.random(edges) < 0.7)
    features = rng.normal(size=(NODES, WIDTH)) + np.eye(COMMUNITIES, WIDTH)[labels]
    return Graph(features, senders, receivers, 1 / np.bincount(receivers)[receivers], labels)


class Network(nn.Module):
    @nn.compact
    def __call__(self, graph: Graph) -> jax.Array:
        h, shares = nn.Dense(WIDTH, dtype=DTYPE)(graph.features), graph.shares.astype(DTYPE)
        for _ in range(2):
            messages = nn.Dense(WIDTH, dtype=DTYPE)(h)[graph.senders] * shares[:, None]
            h = nn.relu(jax.ops.segment_sum(messages, graph.receivers, NODES))
        return nn.Dense(COMMUNITIES)(h)


def loss(params: Any, graph: Graph) -> tuple[jax.Array, jax.Array]:
    """On the first half of the nodes, with the accuracy on the second."""
    logits, is_seen = Network().apply(params, graph), jnp.arange(NODES) < NODES // 2
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, graph.labels)
    return losses.mean(where=is_seen), (logits.argmax(-1) == graph.labels).mean(where=~is_seen)


def train(name: str, loss: Callable[..., Any], graph: Graph) -> None:
    optimiser = optax.adam(1e-2)

    @jax.jit
    def step(params: Any, moments: Any, graph: Graph) -> Any:
        scores, gradients = jax.value_and_grad(loss, has_aux=True)(params, graph)
        updates, moments = optimiser.update(gradients, moments)
        return optax.apply_updates(params, updates), moments, scores

    params = jax.jit(Network().init)(jax.random.key(0), graph)
    moments, seconds = optimiser.init(params), []
    for _ in range(STEPS):
        start = time.perf_counter()
        params, moments, (value, accuracy) = jax.block_until_ready(step(params, moments, graph))
        seconds.append(time.perf_counter() - start)
    print(f"{name}: loss {value:.3f}, accuracy {accuracy:.1%}, {1e3 * np.median(seconds):.2f} ms")


if __name__ == "__main__":
    on_device = jax.device_put(planted_graph())
    train("plain", loss, on_device)
    train("fused", jaxops.fuse(loss), on_device)
