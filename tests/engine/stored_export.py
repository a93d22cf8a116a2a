"""Stores an export in the current format, for every later release to run.

When the format changes, run `python -m tests.engine.stored_export` under the oldest JAX that jaxops
supports, since newer ones read what it writes. Never replace a stored file.
"""

import gzip
from pathlib import Path

import jax

import jaxops
from jaxops.cuda.record import FORMAT_VERSION
from tests import emulator
from tests.attention.checks import as_kernels

FOLDER = Path(__file__).with_name("exports")
SHAPE = 1, 100, 2, 24  # Off the tile's size.


def step(q, k, v, cotangent):
    """Its calls have format 2. Those that format 1 was stored with were a `clip`'s."""
    causal = jaxops.fuse(lambda *xs: jax.nn.dot_product_attention(*xs, is_causal=True))
    result, pullback = jax.vjp(causal, q, k, v)
    return result, *pullback(cotangent)


def store():
    # Otherwise each operation would carry the paths of the files that called it.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    emulator.enable()
    args = [jax.ShapeDtypeStruct(SHAPE, "bfloat16")] * 4
    for platform in "cpu", "cuda":
        # The emulator also takes the calls that only Hopper gets, which have tensor maps.
        with as_kernels("wgmma" if platform == "cpu" else "any card"):
            exported = jax.export.export(
                jax.jit(lambda *xs: step(*xs)),
                platforms=[platform],
                disabled_checks=jaxops.export_checks(),
            )(*args)
        with open(FOLDER / f"format{FORMAT_VERSION}-{platform}.gz", "xb") as file:
            file.write(gzip.compress(exported.serialize(), mtime=0))


if __name__ == "__main__":
    store()
