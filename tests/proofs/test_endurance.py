"""Sizes past 32 bits, repeatability, threads and leaks."""

import functools
import resource
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops

pytestmark = pytest.mark.proof

ROWS, COLUMNS = 2**22 + 1, 1027  # More than 2**32 elements, and not a whole number of vectors.
PERIOD = 7

BINARY = {
    "add": jaxops.add,
    "pow": jaxops.pow,
    "clip": lambda x, y, **options: jaxops.clip(x, y, 1.75, **options),
    "maximum": jaxops.maximum,
    "minimum": jaxops.minimum,
}


def step(function, *operands):
    *operands, cotangent = operands
    result, pullback = jax.vjp(function, *operands)
    return result, *pullback(cotangent)


@functools.partial(jax.jit, static_argnums=(0, 1))
def repeating(rows, columns=COLUMNS):
    """Rows that repeat with a period that does not divide 2**32, so a wrapped index shows."""
    row, column = (lax.broadcasted_iota("int32", (rows, columns), axis) for axis in (0, 1))
    return (0.5 + (row + column) % PERIOD / 4).astype("bfloat16")


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("name", BINARY)
def test_more_than_2_to_the_32_elements(name):
    x, y = repeating(ROWS), jnp.linspace(0.6, 1.9, COLUMNS, dtype="bfloat16")
    kernels, plain = (functools.partial(BINARY[name], implementation=i) for i in ("cuda", "xla"))
    result, dx, dy = jax.jit(step, static_argnums=0)(kernels, x, y, x)

    # The last rows, and the sum of each of the period's rows times its count, from small arrays.
    tail = x[-PERIOD:]
    per_row = jax.vmap(lambda row: step(plain, row, y, row))(tail)
    counts = np.array(
        [len(range(row % PERIOD, ROWS, PERIOD)) for row in range(ROWS - PERIOD, ROWS)]
    )
    close = functools.partial(np.testing.assert_allclose, rtol=2**-7)
    close(np.float64(result[-PERIOD:]), np.float64(per_row[0]))
    close(np.float64(dx[-PERIOD:]), np.float64(per_row[1]))
    terms = np.float64(per_row[2])
    assert (abs(np.float64(dy) - counts @ terms) <= 2**-7 * (counts @ abs(terms))).all()


@pytest.mark.xdist_group("large")
def test_linspace_of_more_than_2_to_the_32_points():
    num = 2**32 + 11
    whole = jaxops.linspace(0, 255, num, dtype="uint8", implementation="cuda")
    with jax.enable_x64(True):
        for i in (2**31 + 5, 2**32 - 1, 2**32 + 3, num - 2, num - 1):
            assert int(lax.slice(whole, (i,), (i + 1,))[0]) == 255 * i // (num - 1)
    del whole

    points = functools.partial(jaxops.linspace, num=num, implementation="cuda")
    ends = jnp.bfloat16(-1), jnp.bfloat16(3)
    result, pullback = jax.vjp(points, *ends)
    with jax.enable_x64(True):
        for i, expected in (0, -1), (num // 2, 1), (3 * num // 4, 2), (num - 1, 3):
            assert float(lax.slice(result, (i,), (i + 1,))[0]) == expected
    # With the points as cotangents: num times the integrals of (4t - 1)(1 - t) and (4t - 1)t.
    np.testing.assert_allclose(np.float64(pullback(result)), [num / 6, 5 * num / 6], rtol=2**-7)


@pytest.mark.parametrize("name", [*BINARY, "linspace"])
def test_summed_gradients_repeat_bit_for_bit(name):
    rng = np.random.default_rng(0)
    function = BINARY.get(name, lambda x, y: jaxops.linspace(x[0], y[0], 67))
    for shapes in ((67, 129, 515), (1, 129, 1)), ((67, 1, 515), (1, 129, 515)), ((67, 99999), (1,)):
        x, y = (jnp.asarray(rng.uniform(0.5, 2, shape), "float32") for shape in shapes)
        cotangent = jnp.asarray(rng.normal(size=jax.eval_shape(function, x, y).shape), "float32")
        gradients = jax.jit(lambda *operands: step(function, *operands)[1:])
        first = gradients(x, y, cotangent)
        for _ in range(100):
            again = gradients(x, y, cotangent)
            assert all(map(jnp.array_equal, first, again))


def test_eight_threads_compile_and_call_at_once():
    def work(seed):
        rng = np.random.default_rng(seed)
        # Every thread asks for the same kernel first, and then for kernels of its own.
        for count in 5, 9 + seed, 17 + seed:
            xs = rng.normal(size=(count, 33, 1000 + seed)).astype("float32")
            largest = jax.jit(jax.value_and_grad(lambda xs: jaxops.maximum(*xs).max()))
            for _ in range(20):
                value, gradient = largest(xs)
                assert value == xs.max()
                np.testing.assert_array_equal(gradient, xs == xs.max())
        return seed

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == list(range(8))


def test_100_000_calls_grow_no_memory():
    x, y = jnp.ones((64, 4096)), jnp.ones(4096)
    call = jax.jit(functools.partial(step, jaxops.pow))

    def memory_after(calls):
        for i in range(calls):
            results = call(x, y, x)
            if i % 100 == 99:
                jax.block_until_ready(results)
        del results
        with open("/proc/self/statm") as statm:
            host = int(statm.read().split()[1]) * resource.getpagesize()
        return host, jax.devices()[0].memory_stats()["bytes_in_use"]

    (host, device), (host_after, device_after) = memory_after(10_000), memory_after(100_000)
    print(f"host memory grew by {host_after - host} bytes, device by {device_after - device}")
    assert device_after <= device
    assert host_after - host < 100_000 * 16  # Less than malloc's smallest block a call.


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("width", [COLUMNS, 50257])
def test_more_than_2_to_the_31_logits(width):
    def loss(logits, labels):
        wide = logits.astype("float32")
        return jax.nn.logsumexp(wide, -1) - jnp.take_along_axis(wide, labels[:, None], -1)[:, 0]

    def both(function, logits, labels):
        value, pullback = jax.vjp(lambda logits: function(logits, labels), logits)
        return value[-PERIOD:], pullback(jnp.ones_like(value))[0][-PERIOD:]

    logits = repeating(2**31 // width + 100, width)
    labels = jnp.arange(len(logits)) % width
    run = jax.jit(both, static_argnums=0)
    ours, theirs = (
        run(jaxops.fuse(loss), logits, labels),
        run(loss, logits[-PERIOD:], labels[-PERIOD:]),
    )
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-6)
    np.testing.assert_allclose(np.float32(ours[1]), np.float32(theirs[1]), rtol=2**-7)
