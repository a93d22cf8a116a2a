"""The accuracy rule: at most twice the unfused error, plus one rounding."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.attention import cost
from jaxops.cuda.device import ANY_GPU, H200, Device
from jaxops.fusion import notes
from jaxops.lowering import lower
from tests import hlo
from tests.attention import oracle
from tests.conftest import GPU, without_programs
from tests.fusion.checks import cpu_jit

# Tuning these tiny products would take most of a test's time.
jit = functools.partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0}) if GPU else cpu_jit

WAYS = {"wgmma": H200, "mma.sync": Device.of(80, 108), "any card": ANY_GPU}


@contextlib.contextmanager
def as_kernels(way="wgmma"):
    """At any size, and as planned for that kind of card."""
    with (
        without_programs(),
        mock.patch.multiple(cost, ratio=lambda *_: 0, pays=lambda *_: True),
        mock.patch.object(lower, "target", lambda _: WAYS[way]),
    ):
        yield


def normal(*shape, dtype="bfloat16", seed=0):
    return jnp.asarray(
        np.random.default_rng([seed, *shape]).normal(size=shape).astype(jnp.dtype(dtype))
    )


def qkv(batch=1, queries=80, keys=None, heads=2, shared=1, width=16, values=None, dtype="bfloat16"):
    """As [batch, length, heads, width]. So many query heads share a key's."""
    keys, values = keys or queries, values or width
    shapes = (
        (queries, heads, width),
        (keys, heads // shared, width),
        (keys, heads // shared, values),
    )
    return [normal(batch, *shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def step(fn):
    """From the arguments and the cotangents, to the results and then the gradients."""

    def both(args, cotangents):
        def of_floats(floats):
            return jax.tree.leaves(fn(*(floats.get(i, x) for i, x in enumerate(args))))

        results, pullback = jax.vjp(of_floats, {i: x for i, x in enumerate(args) if is_float(x)})
        return [*results, *pullback(cotangents)[0].values()]

    return both


def cotangents_for(fn, args, seed=7):
    results = jax.tree.leaves(jax.eval_shape(fn, *args))
    return [normal(*y.shape, dtype=y.dtype, seed=seed) for y in results]


def kernels_of(fn, *args):
    """Those of attention, in a step, each by its name's last word."""
    calls = hlo.kernels(step(fn), args, jax.tree.leaves(jax.eval_shape(fn, *args)))
    return [name.rpartition("_")[2] for name in calls if name.startswith("jaxops_attention")]


def assert_fuses(fn, *args):
    assert "attention" in kernels_of(jaxops.fuse(fn), *args), refusals(fn, *args)


def fused_step(fn, *args):
    assert_fuses(fn, *args)
    return jit(step(jaxops.fuse(fn)))(args, cotangents_for(fn, args))


def refusals(fn, *args):
    with mock.patch.object(notes, "is_large", lambda _: True), without_programs():
        left = jaxops.explain(jaxops.fuse(fn), *args).left_to_xla
    return list(dict.fromkeys(x.reason for x in left if "attention" in x.reason + x.operations[0]))


def three_ways(fn, args):
    """The step's arrays with `fuse`, without it, and in float64.

    The error of a few numbers is mostly chance, so those are stacked for several cotangents.
    """
    assert_fuses(fn, *args)
    plain = fn if GPU else oracle.as_on_a_gpu(fn, *args)
    steps = [jit(step(each)) for each in (jaxops.fuse(fn), plain)]
    exact = cpu_jit(step(oracle.in_float64(fn, *args)))

    def run(seed):
        given = args, cotangents_for(fn, args, seed)
        fused, plain = (each(*given) for each in steps)
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            arrays = jax.tree.map(np.asarray, given)
            return (
                fused,
                plain,
                exact(*jax.tree.map(lambda x: np.float64(x) if is_float(x) else x, arrays)),
            )

    has_few = any(is_float(x) and x.size < 16 for x in args)
    return [run(seed) for seed in range(7, 15 if has_few else 8)]


def assert_accurate(fn, *args, factor=2, may_be_finite=False):
    """Returns the results and the gradients. They must be NaN where JAX's are, unless they
    `may_be_finite`."""
    runs = three_ways(fn, args)
    fused, plain, _ = runs[0]
    assert list(map(jax.typeof, fused)) == list(map(jax.typeof, plain))
    for k, like in enumerate(fused):
        ours, theirs, truth = (
            np.stack([np.asarray(run[way][k]).astype(np.float64) for run in runs])
            for way in range(3)
        )
        finite = np.isfinite(theirs)
        assert np.isfinite(ours[finite]).all(), f"array {k} is not finite where JAX's is"
        if not may_be_finite:
            np.testing.assert_array_equal(ours[~finite], theirs[~finite])
        finite &= np.isfinite(truth)
        ours, theirs = (np.linalg.norm(x[finite] - truth[finite]) for x in (ours, theirs))
        rounding = float(jnp.finfo(like.dtype).eps) / 2 * np.linalg.norm(truth[finite])
        assert ours <= factor * theirs + rounding, f"array {k} is off by {ours}, and JAX's {theirs}"
    return fused
