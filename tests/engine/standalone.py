"""Runs a kernel as a program of its own, under AddressSanitizer and UBSan."""

import os
import subprocess
from pathlib import Path

import numpy as np

from tests import emulator
from tests.engine.memory import Memory

SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


class SanitizerError(AssertionError):
    pass


def check(case, folder, *, aligned=True, launch=None):
    """`launch` takes the place of the case's own."""
    launch = launch or case.launch
    attributes = launch.attributes
    memory = Memory(case, launch, aligned)
    words = attributes["stages"], attributes["geometry"], np.int64(memory.skews)
    fields = [*(x.tobytes() for x in words), *memory.buffers]
    done = subprocess.run(
        [_build(attributes, folder, aligned)],
        input=b"".join(np.int64(len(field)).tobytes() + field for field in fields),
        capture_output=True,
        env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
    )
    if done.returncode:
        raise SanitizerError(f"{case} exited with {done.returncode}\n{done.stderr.decode()}")
    ends = np.cumsum(list(map(len, memory.buffers)))
    memory.check(np.split(np.frombuffer(done.stdout, np.uint8), ends))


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
