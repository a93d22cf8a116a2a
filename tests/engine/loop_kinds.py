"""The kernels of random programs with loops, for the checks that run a kernel by itself.

tests/fusion/test_random_programs.py checks their values.
"""

import functools
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

import jaxops
from benchmarks.workloads import simulations
from jaxops.cuda import call
from jaxops.cuda.loop.arrays import Arrays
from jaxops.ir.graph import Graph
from tests import hlo
from tests.engine.memory import POISON
from tests.engine.view_kinds import described
from tests.fusion import programs, vocabulary
from tests.fusion.checks import uniform, with_gradients
from tests.simulations.bodies import NESTED, scanned

SEEDS = range(3)


class LoopCase(NamedTuple):
    graph: Graph
    launch: call.Call
    looks_for_poison = True

    @property
    def space(self):
        return self.graph.space

    def data(self):
        return [np.ones(x.shape, x.dtype) for x in Arrays(self.graph).read]

    def check(self, outputs):
        for output in outputs:
            assert (output.view(f"S{output.itemsize}") != POISON * output.itemsize).all()


@functools.cache
def of_program(seed):
    context = vocabulary.UNCHECKED._replace(has_while_gradients=True)
    found = described(programs.generate_loops(seed), context)
    return [LoopCase(x[1], call.describe(*x)) for x in found if x[1].loop]


@functools.cache
def of_small_arrays():
    """With sums across lanes, gathered stores, carries in shared memory, keys and an inner loop."""
    x, b, rates = uniform(2, 35, 37), uniform(2, 35, 7), uniform(37, 7)
    steps = [
        (with_gradients(jaxops.fuse(simulations.selective_scan)), x, x, b, b, rates),
        (with_gradients(jaxops.fuse(simulations.kalman_filter)), uniform(37, 35)),
        (jaxops.fuse(simulations.pendulum_episodes), np.arange(37)),
        (jaxops.fuse(scanned(NESTED["a long loop"])), uniform(5, 3, 4), uniform(4, 4)),
    ]
    with mock.patch.object(call, "describe", wraps=call.describe) as describe:
        for step in steps:
            jax.clear_caches()
            hlo.lower(*step)
    found = dict.fromkeys(each.args for each in describe.call_args_list)
    return [LoopCase(x[1], call.describe(*x)) for x in found if x[1].loop]


def every():
    return [case for seed in SEEDS for case in of_program(seed)] + of_small_arrays()
