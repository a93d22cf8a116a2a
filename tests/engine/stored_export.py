"""Stores an export in the current format, for every later release to run.

When the format changes, run `python -m tests.engine.stored_export` under the oldest JAX that jaxops
supports, since newer ones read what it writes. Never replace a stored file.
"""

import gzip
from pathlib import Path

import jax
import numpy as np

import jaxops
from jaxops.cuda.call import FORMAT_VERSION
from tests import emulator

FOLDER = Path(__file__).with_name("exports")
SHAPE = 40_001, 67  # With a tail, and large enough for a sum in two launches.


def step(x, low, cotangent):
    result, pullback = jax.vjp(lambda x, low: jaxops.clip(x, low, 5, implementation="cuda"), x, low)
    return result, *pullback(cotangent)


def store():
    # Otherwise each operation would carry the paths of the files that called it.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    emulator.enable()
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in (SHAPE, SHAPE[1:], SHAPE)]
    for platform in "cpu", "cuda":
        exported = jax.export.export(
            jax.jit(step), platforms=[platform], disabled_checks=jaxops.export_checks()
        )(*args)
        with open(FOLDER / f"format{FORMAT_VERSION}-{platform}.gz", "xb") as file:
            file.write(gzip.compress(exported.serialize(), mtime=0))


if __name__ == "__main__":
    store()
