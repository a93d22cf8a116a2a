"""The description of a GPU, and that plans keep within it."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import special

import jaxops
from jaxops.cuda.device import ANY_GPU, H200, Device, common_to
from jaxops.lowering import lower
from tests import hlo
from tests.engine.test_rows import planned


def card(capability, multiprocessors):
    return SimpleNamespace(compute_capability=capability, core_count=multiprocessors)


def test_an_h200_has_the_figures_that_the_rules_were_timed_with():
    assert common_to([card("9.0", 132)] * 8) == H200
    assert (H200.clustered_multiprocessors, H200.resident_threads) == (120, 2**18)


def test_a_plan_for_two_kinds_of_card_runs_on_both_and_fills_the_larger():
    both = common_to([card("9.0", 132), card("8.6", 28)])
    assert not both.has_clusters and both.multiprocessors == 132


def test_a_device_that_runs_no_kernel_does_not_count():
    others = [card("6.1", 10), card("gfx942", 304), jax.devices("cpu")[0]]
    assert common_to(others) == ANY_GPU and not ANY_GPU.has_clusters
    assert common_to([*others, card("9.0", 132)]) == H200


@pytest.mark.parametrize(
    ("capability", "multiprocessors", "threads"), [(75, 40, 1024), (80, 108, 2048), (89, 128, 1536)]
)
def test_persistent_blocks_all_run_at_once(capability, multiprocessors, threads):
    plans = [x.plan for x in planned(0, 100, 2**26, Device.of(capability, multiprocessors))]
    persistent = [plan for plan in plans if plan.occupancy]
    assert len(persistent) > 20
    for plan in persistent:
        assert plan.grids[0].blocks <= multiprocessors * plan.occupancy
        assert plan.grids[0].threads * plan.occupancy <= threads


def test_the_emulator_runs_a_plan_with_clusters(emulated_cpu, monkeypatch):
    monkeypatch.setattr(lower, "target", lambda ctx: Device.of(90, 2))
    x = np.random.default_rng(0).normal(size=(2, 2**15 + 8)).astype("float32")
    softmax = jax.jit(jaxops.fuse(lambda x: jax.nn.softmax(jaxops.add(x, 1))))
    assert "__cluster_dims__" in hlo.lower(softmax, x, platform="cpu").as_text()
    np.testing.assert_allclose(softmax(x), special.softmax(np.float64(x), -1), 1e-5)
