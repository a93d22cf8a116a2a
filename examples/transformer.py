"""Trains a small transformer on Python's own source, with and without `jaxops.fuse`.

It prints both loss curves, and each one's step time and peak memory. `fuse` makes kernels only on a
GPU; on a CPU the model is smaller, and the two runs are alike.

    python examples/transformer.py [--steps 300] [--seed 0]
"""

import argparse
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import jaxops

ON_GPU = jax.default_backend() == "gpu"
DEPTH, WIDTH, LENGTH, BATCH = (6, 512, 512, 32) if ON_GPU else (2, 64, 64, 16)
DTYPE = jnp.bfloat16 if ON_GPU else jnp.float32
HEAD, BYTES = 64, 256


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        packed = nn.Dense(3 * WIDTH, dtype=DTYPE)(nn.LayerNorm(dtype=DTYPE)(x))
        q, k, v = (part.reshape(*x.shape[:2], -1, HEAD) for part in jnp.split(packed, 3, -1))
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = x + nn.Dense(WIDTH, dtype=DTYPE)(mixed.reshape(x.shape))
        hidden = nn.Dense(4 * WIDTH, dtype=DTYPE)(nn.LayerNorm(dtype=DTYPE)(x))
        return x + nn.Dense(WIDTH, dtype=DTYPE)(nn.gelu(hidden))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, text: jax.Array) -> jax.Array:
        x = nn.Embed(BYTES, WIDTH, dtype=DTYPE)(text)
        x = x + nn.Embed(LENGTH, WIDTH, dtype=DTYPE)(jnp.arange(LENGTH))
        for _ in range(DEPTH):
            x = Block()(x)
        return nn.Dense(BYTES, dtype=DTYPE)(nn.LayerNorm(dtype=DTYPE)(x))


def loss(params: Any, text: jax.Array) -> jax.Array:
    logits = Transformer().apply(params, text[:, :-1]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


class Run(NamedTuple):
    losses: np.ndarray
    step_ms: float
    peak_mib: float


def train(
    name: str, loss: Callable[..., jax.Array], text: np.ndarray, steps: int, seed: int
) -> Run:
    optimiser = optax.adamw(optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 10, steps))

    def step(params: Any, moments: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(params, batch)
        updates, moments = optimiser.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, value

    starts = np.random.default_rng(seed).integers(len(text) - LENGTH, size=(steps, BATCH, 1))
    batches = text[starts + np.arange(LENGTH + 1)].astype(np.int32)
    params = jax.jit(Transformer().init)(jax.random.key(seed), batches[0, :, 1:])
    moments = optimiser.init(params)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, moments, batches[0]).compile()

    losses, seconds = [], []
    for i in (progress := trange(steps, desc=name)):
        start = time.perf_counter()
        params, moments, value = compiled(params, moments, batches[i])
        losses.append(float(value))
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    memory: Any = compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return Run(np.array(losses), 1e3 * float(np.median(seconds)), peak / 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.steps < 10:
        parser.error("--steps must be at least 10")

    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(map(Path.read_bytes, files)), np.uint8)
    print(f"{len(text) / 1e6:.1f} MB of Python, on {jax.devices()[0].device_kind}")
    plain = train("plain", loss, text, options.steps, options.seed)
    fused = train("fused", jaxops.fuse(loss), text, options.steps, options.seed)

    print(f"{'':<22}{'plain':>9}{'fused':>9}")
    for steps in np.array_split(np.arange(options.steps), 10):
        means = "".join(f"{run.losses[steps].mean():9.3f}" for run in (plain, fused))
        print(f"{f'Loss up to step {steps[-1] + 1}':<22}{means}")
    print(f"{'Step time (ms)':<22}{plain.step_ms:9.1f}{fused.step_ms:9.1f}")
    print(f"{'Peak memory (MiB)':<22}{plain.peak_mib:9.0f}{fused.peak_mib:9.0f}")


if __name__ == "__main__":
    main()
