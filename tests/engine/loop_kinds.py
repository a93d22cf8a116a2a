"""The kernels of random programs with loops, for the checks that run a kernel by itself.

tests/fusion/test_random_programs.py checks their values.
"""

import functools
from typing import NamedTuple

import numpy as np

from jaxops.cuda import call
from jaxops.ir.domain import shape_along
from jaxops.ir.graph import Graph
from tests.engine.memory import POISON
from tests.engine.view_kinds import described
from tests.fusion import programs, vocabulary

SEEDS = range(3)


class LoopCase(NamedTuple):
    graph: Graph
    launch: call.Call
    looks_for_poison = True

    @property
    def space(self):
        return self.graph.space

    def data(self):
        loop, loads = self.graph.loop, self.graph.loads.values()
        shapes = (loop.time.shape(self.space, role) for role in loop.roles)
        return [
            np.ones(shape_along(n, x.dims), x.dtype) for n, x in zip(shapes, loads, strict=True)
        ]

    def check(self, outputs):
        for output in outputs:
            assert (output.view(f"S{output.itemsize}") != POISON * output.itemsize).all()


@functools.cache
def of_program(seed):
    context = vocabulary.UNCHECKED._replace(has_while_gradients=True)
    found = described(programs.generate_loops(seed), context)
    return [LoopCase(x[1], call.describe(*x)) for x in found if x[1].loop]


def every():
    return [case for seed in SEEDS for case in of_program(seed)]
