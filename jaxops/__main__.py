"""`python -m jaxops`: checks the installation, and on a GPU times the operators and `fuse`."""

import functools
import importlib.metadata
import os
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator, Sequence
from platform import python_version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops import _native
from jaxops.cuda import runtime

Function = Callable[[Any, Any], jax.Array]

CHECKED_SHAPE = 301, 67  # Vectors, a tail, and sums over more than one block.
FUSED_SHAPE = 2**10, 2**11  # A smaller loss stays with XLA.
TIMED_SHAPE = 2**14, 2**12  # 268 MB, far more than a GPU's cache.


def operators(library: Any) -> dict[str, Function]:
    """Functions of a matrix and a row. Away from ties, jaxops and jax.numpy agree on them."""
    return {
        "clip": lambda x, y: library.clip(x, y, 1.75),
        "maximum": library.maximum,
        "minimum": library.minimum,
        "add": library.add,
        "pow": library.pow,
        "linspace": lambda x, y: library.linspace(x[0, 0], y[0], x.size),
    }


def loss(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(x * weight, -1)


def recurrence(x: jax.Array, decay: jax.Array) -> jax.Array:
    return jax.lax.scan(lambda h, now: (h / (1 + decay) + now,) * 2, decay, x)[1]


def subjects() -> Iterator[tuple[str, Function, Function, tuple[int, int]]]:
    """Each has a name, a function of ours, its plain twin, and the shape to check it on."""
    for (name, ours), theirs in zip(
        operators(jaxops).items(), operators(jnp).values(), strict=True
    ):
        yield name, ours, theirs, CHECKED_SHAPE
    yield "fuse loss", jaxops.fuse(loss), loss, FUSED_SHAPE
    yield "fuse scan", jaxops.fuse(recurrence), recurrence, CHECKED_SHAPE


def operands(shape: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    rng = np.random.default_rng(0)
    x, y = (jnp.asarray(rng.random(each, np.float32) + 1) for each in (shape, shape[1]))
    return x, y


def with_gradients(function: Function) -> Any:
    def step(x: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
        return function(x, y), *jax.grad(lambda x, y: (function(x, y) ** 2).sum(), (0, 1))(x, y)

    return jax.jit(step)


def check(ours: Function, theirs: Function, args: Sequence[jax.Array]) -> tuple[str, bool]:
    """The implementation that ran, and whether its value and gradients are right."""
    lowered = with_gradients(ours).lower(*args)
    pairs = zip(lowered.compile()(*args), with_gradients(theirs)(*args), strict=True)
    right = all(a.shape == b.shape and np.allclose(a, b, rtol=1e-4) for a, b in pairs)
    return "cuda" if runtime.TARGET in lowered.as_text() else "xla", right


def microseconds(function: Function, args: Sequence[jax.Array], calls: int = 10) -> float:
    compiled = jax.jit(function)

    def run() -> None:
        for _ in range(calls):
            result = compiled(*args)
        result.block_until_ready()

    return min(timeit.repeat(run, number=1, repeat=5)) / calls * 1e6


def unused_gpu() -> str | None:
    """Why JAX is not on this machine's NVIDIA GPU, unless there is none or the user hid it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or os.environ.get("JAX_PLATFORMS"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        driver = int(subprocess.check_output(query, text=True, timeout=60).split(".")[0])
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
    major = 13 if driver >= 580 else 12  # CUDA 13 needs driver 580.
    cause = (
        "JAX's CUDA plugin did not start" if runtime.cuda_plugins() else "JAX has no CUDA plugin"
    )
    return (
        f"this machine has an NVIDIA GPU, but {cause}. For driver {driver}, run "
        f'`pip install --upgrade "jax[cuda{major}]"`, or set JAX_PLATFORMS=cpu to do without it.'
    )


def version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"{package} (from source)"


def report() -> None:
    print(f"{version('jaxops')}, {version('jax')}, {version('jaxlib')}, Python {python_version()}")
    device = jax.devices()[0]
    print(f"device: {device.device_kind} ({device})")

    on_gpu = str(device).startswith("cuda")
    if on_gpu:
        print(f"NVRTC {_native.nvrtc_version()}")
        print(f"times: forward, float32{list(TIMED_SHAPE)}")
    elif reason := unused_gpu():
        raise RuntimeError(reason)

    time = functools.partial(microseconds, args=operands(TIMED_SHAPE) if on_gpu else ())
    wrong = []
    for name, ours, theirs, shape in subjects():
        implementation, right = check(ours, theirs, operands(shape))
        line = f"{name:<10}{implementation:<5}value and gradients {'ok' if right else 'WRONG'}"
        if on_gpu:
            line += f"{time(ours):8.0f} us, jax.numpy {time(theirs):6.0f} us"
        print(line)
        wrong += [] if right else [name]
    if wrong:
        raise RuntimeError(
            f"wrong results from {', '.join(wrong)}. Reinstall jaxops; if that does not mend it, "
            "report this output."
        )


def main() -> None:
    try:
        report()
    except RuntimeError as error:  # JAX's errors and the native module's are of this class too.
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
