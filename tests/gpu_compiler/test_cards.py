"""Kernels are planned for the card that a program is compiled for, whatever this machine has."""

import re

import jax
import pytest
from jax.sharding import AbstractMesh, Mesh, NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests import hlo
from tests.gpu_compiler.compiler import CARDS, array, compile_for_gpu, gpus

pytestmark = pytest.mark.slow

SOFTMAX = jaxops.fuse(jax.nn.softmax)
LONG_ROWS = 1024, 2**17  # A cluster serves these best.


def on(card, *shape):
    return array(*shape, dtype="bfloat16", on=SingleDeviceSharding(gpus(1, card)[0]))


@jaxops.fuse
def norm(x, weight):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True)) * weight


@pytest.mark.unsampled
@pytest.mark.parametrize("card", CARDS)
def test_a_walking_kernel_launches_one_wave_of_the_card(card):
    def gradients(x, weight, cotangent):
        return jax.vjp(norm, x, weight)[1](cotangent)

    x = on(card, 2**16, 1024)
    text = compile_for_gpu(gradients, x, on(card, 1024), x).as_text()
    (call,) = (line for line in text.splitlines() if "jaxops_fused_backward_finish" in line)
    blocks = int(re.search(r"stages = dense<\[(\d+)", call)[1])
    occupancy = int(re.search(r"__launch_bounds__\(\d+, (\d+)\)", call)[1])
    assert blocks == CARDS[card]["core_count"] * occupancy


@pytest.mark.unsampled
@pytest.mark.parametrize("card", CARDS)
def test_only_a_card_with_clusters_gets_them(card):
    by_rows = NamedSharding(Mesh(gpus(2, card), "rows"), P("rows"))
    for x in on(card, *LONG_ROWS), array(*LONG_ROWS, dtype="bfloat16", on=by_rows):
        assert ("__cluster_dims__" in compile_for_gpu(SOFTMAX, x).as_text()) == (card == "H200")


def test_a_card_that_is_not_known_gets_no_clusters():
    x = on("H200", *LONG_ROWS)
    export = jax.export.export(
        jax.jit(SOFTMAX), platforms=["cuda"], disabled_checks=jaxops.export_checks()
    )
    named = AbstractMesh(
        (1,), ("rows",), abstract_device=jax.sharding.AbstractDevice("Another", 108, "cuda")
    )
    elsewhere = array(*LONG_ROWS, dtype="bfloat16", on=NamedSharding(named, P()))
    # The sharding of the result is what brings in the H200's backend.
    here = jax.jit(SOFTMAX, out_shardings=x.sharding)
    for text in export(x).mlir_module(), hlo.lower(here, elsewhere).as_text():
        assert "jaxops_fused" in text and "__cluster_dims__" not in text
