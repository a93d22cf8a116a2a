"""What XLA's GPU compiler makes of a program with `fuse` and without: its bytes and its memory.

`python -m tests.gpu_compiler.harm FIRST COUNT` reports on so many random programs, from that seed.
"""

import re
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import geometric_mean
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxops
from jaxops.cuda.scatter import LATER_LAUNCH
from tests import hlo
from tests.gpu_compiler.compiler import array, compile_for_gpu
from tests.gpu_compiler.mixtures import mixture

SLACK = 4 * 2**20  # Bytes.
# The last is a control: it shows how far XLA's own choices vary when nothing of substance changes.
MODES = "forward", "with the gradient", "with the gradient, no fuse, and the arguments reversed"


class Needs(NamedTuple):
    moved: int
    temporary: int
    kernels: int  # Those of jaxops.

    def exceed(self, plain):
        too_slow = self.moved > 1.05 * plain.moved + SLACK
        return too_slow or self.temporary > 1.02 * plain.temporary + SLACK


def bytes_moved(compiled):
    """Those of each launch's operands and results. A loop's body counts once.

    So does a scatter's table. Its later launches touch one row of it for each that they are given.
    """
    text, moved = compiled.as_text(), 0
    inner = set(re.findall(r"(?:calls=|to_apply=|called_computations=\{)(%[\w.-]+)", text))
    for name, body in re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", text, re.S | re.M):
        sizes = {}
        for value, types, opcode, operands, rest in re.findall(hlo.INSTRUCTION + "(.*)", body):
            sizes[value] = sum(each.bytes for each in hlo.parsed(types))
            if opcode in ("fusion", "custom-call", "copy", "sort", "fft") and name not in inner:
                read = [sizes[each] for each in dict.fromkeys(re.findall(r"%[\w.-]+", operands))]
                is_later = re.search(rf'\bname = \\?"{LATER_LAUNCH}', rest)
                untouched = max(read[-1] - read[0], 0) if is_later else 0
                moved += sizes[value] + sum(read) - 2 * untouched
    return moved


def stepped(function, arguments):
    """Its forward and backward passes, and their arguments. A scalar's cotangent is 1."""
    results = jax.tree.leaves(jax.eval_shape(function, *arguments))
    floats = [i for i, x in enumerate(arguments) if jnp.issubdtype(x.dtype, jnp.floating)]

    def step(args, given):
        def of_floats(chosen):
            return jax.tree.leaves(function(*(chosen.get(i, x) for i, x in enumerate(args))))

        ys, pullback = jax.vjp(of_floats, {i: args[i] for i in floats})
        ys, given = jax.lax.optimization_barrier((ys, given))
        return ys, pullback(given)

    return step, (arguments, results)


def compiled(function, arguments, gradient):
    function, arguments = stepped(function, arguments) if gradient else (function, arguments)
    return compile_for_gpu(
        function, *jax.tree.map(lambda x: array(*x.shape, dtype=x.dtype), arguments)
    )


def needs(function, arguments, gradient):
    program = compiled(function, arguments, gradient)
    temporary = program.memory_analysis().temp_size_in_bytes
    return Needs(bytes_moved(program), temporary, len(hlo.compiled_calls(program)))


def compared(function, arguments, gradient):
    """With `fuse`, and without."""
    return [needs(each, arguments, gradient) for each in (jaxops.fuse(function), function)]


def _of_seed(seed):
    """Its pairs, in the order of `MODES`."""
    steps, function, arguments = mixture(seed)
    try:
        forward, step = (compared(function, arguments, gradient) for gradient in (False, True))
        reordered = needs(lambda *args: function(*args[::-1]), arguments[::-1], gradient=True)
        return seed, steps, [forward, step, [reordered, step[1]]]
    except jax.errors.JaxRuntimeError:
        for gradient in False, True:
            try:
                compiled(function, arguments, gradient)
            except jax.errors.JaxRuntimeError:  # XLA fails on it without `fuse` too.
                return seed, steps, []
        raise


def report(seeds):
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        results = [each for each in pool.map(_of_seed, seeds) if each[2]]
    for k, mode in enumerate(MODES):
        pairs = [every[k] for _, _, every in results]
        moved = geometric_mean(ours.moved / plain.moved for ours, plain in pairs)
        kept = sum(ours.temporary for ours, _ in pairs) / sum(x.temporary for _, x in pairs)
        kernels = sum(bool(ours.kernels) for ours, _ in pairs)
        print(f"{mode}: {len(pairs)} programs, {kernels} with kernels", end=", ")
        print(f"{moved:.0%} of the bytes in the mean, {kept:.0%} of the memory in all")
        for (seed, steps, _), (ours, plain) in zip(results, pairs, strict=True):
            if ours.exceed(plain):
                print(f"  seed {seed} ({', '.join(steps)}): {ours}, against {plain}")


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    report(range(first, first + count))
