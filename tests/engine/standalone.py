"""Runs a kernel as a program of its own, under AddressSanitizer and UBSan."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxops.ir.types import SPELLINGS
from tests import emulator
from tests.engine.memory import Memory

SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


class SanitizerError(AssertionError):
    pass


def check(case, folder, *, aligned=True, launch=None):
    """`launch` takes the place of the case's own."""
    launch = launch or case.launch
    memory = Memory(case, launch, aligned)
    memory.check(run(launch.attributes, memory.buffers, memory.skews, folder, aligned))


class Recorded(NamedTuple):
    """A launch that has run through XLA."""

    attributes: dict
    operands: list
    results: list
    aliases: tuple = ()  # Operands, each with the result that takes its memory.


def replay(launch, folder, aligned=True):
    """It must give the same results again."""
    attributes, operands, results, aliases = launch
    buffers = [np.asarray(x).tobytes() for x in operands]
    given = {j: buffers[i] for i, j in aliases}
    buffers += [given.get(j, bytes(y.nbytes)) for j, y in enumerate(results)]
    skews = [0 if aligned else x.dtype.itemsize for x in (*operands, *results)]
    written = run(attributes, buffers, skews, folder, aligned)[len(operands) :]
    for actual, expected in zip(written, results, strict=True):
        assert actual.tobytes() == np.asarray(expected).tobytes()


def run(attributes, buffers, skews, folder, aligned=True):
    """Returns the bytes of each buffer afterwards."""
    shared_bytes, tensors = attributes.get("shared_bytes", 0), attributes.get("tensors", [])
    types = {each.ffi: each.bits // 8 for each in SPELLINGS.values()}
    maps = [
        (i, types[attributes["buffers"][2 * i]], *rest, *[0] * 9)
        for i, *rest in np.reshape(tensors, (-1, 6))
    ]
    words = attributes["stages"], [shared_bytes], attributes["geometry"], maps, skews
    fields = [*(np.int64(x).tobytes() for x in words), *buffers]
    done = subprocess.run(
        [_build(attributes, folder, aligned)],
        input=b"".join(np.int64(len(field)).tobytes() + field for field in fields),
        capture_output=True,
        env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
    )
    if done.returncode:
        name = attributes["name"]
        raise SanitizerError(f"{name} exited with {done.returncode}\n{done.stderr.decode()}")
    return np.split(np.frombuffer(done.stdout, np.uint8), np.cumsum(list(map(len, buffers))))[:-1]


def _build(attributes, folder, aligned):
    name, path = attributes["name"], folder / "kernel"
    second = f"{name}_finish" if len(attributes["stages"]) > 2 else name
    parts = [
        "" if aligned else "#define JAXOPS_UNALIGNED",
        attributes["source"],
        f"EMULATE(grid0, {name})",
        f"EMULATE(grid1, {second})",
        Path(__file__).with_suffix(".cc").read_text(),
    ]
    source = path.with_suffix(".cc")
    source.write_text("\n".join(parts))
    # Older AddressSanitizers crash at random in a position-independent executable.
    flags = [*emulator.KERNEL_FLAGS, *SANITIZERS, "-g1", "-no-pie", "-pthread"]
    flags += ["-DEMULATE_CLUSTERS"] * ("__cluster_dims__" in attributes["source"])
    subprocess.run([*emulator.CXX, *flags, source, "-o", path], check=True)
    return path
