"""The kernels of random programs with views, for the checks that run a kernel by itself.

tests/fusion/test_random_programs.py checks their values.
"""

import functools
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

import jaxops
from jaxops.cuda import call
from jaxops.ir.domain import shape_along
from jaxops.ir.graph import Graph
from tests import hlo
from tests.conftest import kernels_of_every_region
from tests.engine.memory import POISON
from tests.fusion import programs, vocabulary
from tests.fusion.checks import with_gradients

SEEDS = range(9)


class ViewCase(NamedTuple):
    graph: Graph
    launch: call.Call
    looks_for_poison = True

    @property
    def space(self):
        return self.graph.space

    def data(self):
        loads = zip(self.graph.loads.values(), self.graph.views_read, strict=True)
        return [
            np.ones(view.shape(shape_along(self.space, x.dims)), view.pairs_of or x.dtype)
            for x, view in loads
        ]

    def check(self, outputs):
        """Every element has been written, but for those outside a window."""
        for j, output in enumerate(outputs):
            writes = [each for each in self.graph.writes if each.store == j]
            each = np.prod(shape_along(self.space, writes[0].dims))
            expected = each * len(writes) * (1 if writes[0].view.pairs_of is None else 2)
            assert (
                np.sum(output.view(f"S{output.itemsize}") != POISON * output.itemsize) == expected
            )


def described(program, context=vocabulary.UNCHECKED):
    """The arguments of `call.describe` for each kernel of a random program's step."""
    fused = jaxops.fuse(lambda *inputs: program.run(inputs, context)[-1])
    spy = mock.patch.object(call, "describe", wraps=call.describe)
    jax.clear_caches()
    with jax.enable_x64(True), kernels_of_every_region(), spy as describe:
        hlo.lower(with_gradients(fused), *program.inputs)
    return dict.fromkeys(each.args for each in describe.call_args_list)


@functools.cache
def of_program(seed):
    found = described(programs.generate_views(seed))
    return [ViewCase(args[1], call.describe(*args)) for args in found if args[1].views]


def every():
    return [case for seed in SEEDS for case in of_program(seed)]
