"""The kernels of random programs with loops, for the checks that run a kernel by itself.

tests/fusion/test_random_programs.py checks their values.
"""

import functools
from typing import NamedTuple

import numpy as np

import jaxops
from jaxops.cuda import call
from jaxops.cuda.dims import shape_along
from jaxops.cuda.loop import Loop
from tests.engine.memory import POISON
from tests.engine.view_kinds import described
from tests.fusion import programs, vocabulary

SEEDS = range(3)


class LoopCase(NamedTuple):
    loop: Loop
    launch: call.Call
    looks_for_poison = True

    @property
    def space(self):
        return self.loop.space

    def data(self):
        shape = functools.partial(self.loop.time.shape, self.loop.space)
        return [np.ones(shape_along(shape(x.role), x.dims), x.dtype) for x in self.loop.operands]

    def check(self, outputs):
        for output in outputs:
            assert (output.view(f"S{output.itemsize}") != POISON * output.itemsize).all()


@functools.cache
def of_program(seed):
    program = programs.generate_loops(seed)
    context = vocabulary.UNCHECKED._replace(has_while_gradients=True)
    fused = jaxops.fuse(lambda *inputs: program.run(inputs, context)[-1])
    found = (each for each in described(fused, program.inputs) if isinstance(each[-1], Loop))
    return [LoopCase(each[-1], call.describe(*each)) for each in found]


def every():
    return [case for seed in SEEDS for case in of_program(seed)]
