"""Runs a kernel as a program of its own, under AddressSanitizer and UBSan."""

import os
import subprocess
from math import prod
from pathlib import Path

import numpy as np

from jaxops.cuda.dtypes import bits
from tests import emulator

SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
POISON = b"\xff"  # NaN in every float type.


class SanitizerError(AssertionError):
    pass


def check(case, folder, *, aligned=True, launch=None):
    """`launch` takes the place of the case's own."""
    attributes, results = launch or case.launch
    operands = list(map(_packed, case.data()))
    buffers = operands + [POISON * -(-prod(r.shape) * bits(r.dtype) // 8) for r in results]
    # One element past malloc's alignment is as far off as a buffer can be.
    dtypes = [*case.kernel.program.inputs, *(result.dtype for result in results)]
    skews = np.array([0 if aligned else dtype.itemsize for dtype in dtypes], np.int64)

    fields = [
        *(x.tobytes() for x in (attributes["stages"], attributes["geometry"], skews)),
        *buffers,
    ]
    done = subprocess.run(
        [_build(attributes, folder, aligned)],
        input=b"".join(np.int64(len(field)).tobytes() + field for field in fields),
        capture_output=True,
        env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
    )
    if done.returncode:
        raise SanitizerError(f"{case} exited with {done.returncode}\n{done.stderr.decode()}")

    after = np.split(np.frombuffer(done.stdout, np.uint8), np.cumsum(list(map(len, buffers))))
    assert [x.tobytes() for x in after[: len(operands)]] == operands, f"{case} wrote to an operand"
    case.check(list(map(_unpacked, after[len(operands) :], results[: len(case.kernel.outputs)])))


def _build(attributes, folder, aligned):
    name, path = attributes["name"], folder / "kernel"
    second = f"{name}_finish" if len(attributes["stages"]) > 2 else name
    parts = [
        "" if aligned else "#define JAXOPS_UNALIGNED",
        attributes["source"],
        f"EMULATE(stage0, {name})",
        f"EMULATE(stage1, {second})",
        Path(__file__).with_suffix(".cc").read_text(),
    ]
    source = path.with_suffix(".cc")
    source.write_text("\n".join(parts))
    # Older AddressSanitizers crash at random in a position-independent executable.
    flags = [*emulator.KERNEL_FLAGS, *SANITIZERS, "-g1", "-no-pie"]
    subprocess.run([*emulator.CXX, *flags, source, "-o", path], check=True)
    return path


def _packed(array):
    """Masks fill each byte from its low bits up."""
    if (width := bits(array.dtype)) >= 8:
        return array.tobytes()
    each = np.unpackbits(array.astype(np.uint8).reshape(-1, 1), 1, width, "little")
    return np.packbits(each, bitorder="little").tobytes()


def _unpacked(memory, like):
    if (width := bits(like.dtype)) >= 8:
        return np.frombuffer(memory.tobytes(), like.dtype).reshape(like.shape)
    each = np.unpackbits(memory, count=prod(like.shape) * width, bitorder="little")
    return np.packbits(each.reshape(-1, width), 1, "little").reshape(like.shape)
