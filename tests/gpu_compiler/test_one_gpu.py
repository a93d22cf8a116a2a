"""Every operator and fused layer, under every transformation and control-flow primitive."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from tests.gpu_compiler.compiler import array, compile_for_gpu, kernels, results_of
from tests.gpu_compiler.subjects import SUBJECTS, like_x, step

pytestmark = pytest.mark.slow

# No row, and no whole array, has a mask of whole bytes.
SHAPES = (7, 3, 3), (5, 3, 1001), (3, 5, 7), (1031, 3, 11)
FORWARD, BACKWARD, TANGENT = "", "_backward", "_tangent"


def jvp(f):
    return lambda x, p: jax.jvp(f, (x, p), (jnp.cos(x), -p))


def while_loop(f):
    return lambda x, p: lax.while_loop(lambda y: y.sum() < 100, lambda y: f(y, p), x)


def fori_loop(f):
    return lambda x, p: lax.fori_loop(0, 3, lambda _, y: f(y, p), x)


def exported(f):
    def call(*args):
        export = jax.export.export(
            jax.jit(f), platforms=["cuda"], disabled_checks=jaxops.export_checks()
        )
        return export(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args)).call(*args)

    return call


def total(f):
    return lambda x, p: jnp.sin(f(x, p)).sum()


def scan(f):
    return lambda x, p: lax.scan(lambda y, row: (f(y + row, p),) * 2, x[0], x)[1]


# Each with the pass that it needs beside the forward one.
TRANSFORMATIONS = {
    "jit": (lambda f: f, FORWARD),
    "vjp": (step, BACKWARD),
    "jvp": (jvp, TANGENT),
    "linearize": (lambda f: lambda x, p: jax.linearize(total(f), x, p)[1](-x, -p), TANGENT),
    "vmap": (lambda f: step(jax.vmap(f, (0, None))), BACKWARD),
    "vmap of a gradient": (lambda f: jax.vmap(step(f), (0, None)), BACKWARD),
    "forward over reverse": (lambda f: jvp(jax.grad(total(f), (0, 1))), BACKWARD),
    "reverse over reverse": (lambda f: step(jax.grad(total(f))), BACKWARD),
    "checkpoint": (lambda f: step(jax.checkpoint(f)), BACKWARD),
    "export": (lambda f: exported(step(f)), BACKWARD),
}
CONTROL_FLOW = {
    "cond": (lambda f: step(lambda x, p: lax.cond(p[0] > 0, f, jnp.multiply, x, p)), BACKWARD),
    "while_loop": (lambda f: jvp(while_loop(f)), TANGENT),
    "scan": (lambda f: step(scan(f)), BACKWARD),
    "map": (lambda f: step(lambda x, p: lax.map(lambda row: f(row, p), x)), BACKWARD),
    "fori_loop": (lambda f: step(fori_loop(f)), BACKWARD),
}
PROGRAMS = TRANSFORMATIONS | CONTROL_FLOW
# XLA copies into a branch's or a loop's own buffers, and a kernel cannot overwrite its carry.
COPIES = {"cond": 1, "while_loop": 3, "scan": 2, "map": 1, "fori_loop": 3}


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_kernels_compile_and_bring_no_copies(program, name):
    # The shapes and types take turns, so that each meets every subject and every program.
    turn = list(PROGRAMS).index(program) + list(SUBJECTS).index(name)
    shape, dtype = SHAPES[turn % 4], ("float32", "bfloat16", "float16")[turn % 3]
    x, p = array(*shape, dtype=dtype), array(shape[-1], dtype=dtype)
    transform, derivative = PROGRAMS[program]
    compiled = compile_for_gpu(transform(like_x(name)), x, p)

    kernel = SUBJECTS[name].kernel
    assert {kernel, kernel + derivative} <= set(kernels(compiled))
    copies = [y for y in results_of(compiled, "copy", "transpose") if y.size >= x.size]
    assert len(copies) <= COPIES.get(program, 0)
