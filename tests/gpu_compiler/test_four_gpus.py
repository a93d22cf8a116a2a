"""Sharded programs run a kernel on each shard, and send nothing large."""

import jax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests import hlo
from tests.gpu_compiler.compiler import array, compile_for_gpu, gpu_mesh, results_of
from tests.gpu_compiler.subjects import SUBJECTS, like_x, step

pytestmark = pytest.mark.slow

# No shard, nor any row of one, has a mask of whole bytes.
SHAPE, SHARD = (3, 10, 14), (3, 5, 7)
SPECS = P(None, "rows", "columns"), P("columns")


def manual(f):
    return step(jax.shard_map(f, in_specs=SPECS, out_specs=SPECS[0]))


def mapped(f):
    return step(lambda x, p: lax.map(lambda row: f(row, p), x))


PROGRAMS = {
    "auto": (AxisType.Auto, step),
    "explicit": (AxisType.Explicit, step),
    "shard_map": (AxisType.Explicit, manual),
    "jvp": (AxisType.Auto, lambda f: lambda x, p: jax.jvp(f, (x, p), (-x, -p))),
    "vmap": (AxisType.Auto, lambda f: step(jax.vmap(f, (0, None)))),
    "checkpoint": (AxisType.Explicit, lambda f: step(jax.checkpoint(f))),
    "auto map": (AxisType.Auto, mapped),
    "explicit map": (AxisType.Explicit, mapped),
}


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_kernels_see_one_shard_and_only_the_parameters_gradient_is_sent(program, name):
    kind, transform = PROGRAMS[program]
    mesh = gpu_mesh(kind, rows=2, columns=2)
    x = array(*SHAPE, on=NamedSharding(mesh, SPECS[0]))
    p = array(SHAPE[-1], on=NamedSharding(mesh, SPECS[1]))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = compile_for_gpu(transform(like_x(name)), x, p)

    calls = hlo.compiled_calls(compiled)
    assert len({call.name for call in calls}) == 2
    for call in calls:
        assert call.name.startswith(SUBJECTS[name].kernel)
        largest = max(call.operands + call.results, key=lambda each: each.size)
        assert largest.shape[-2:] == SHARD[-2:]
    assert hlo.collectives(compiled) == ({} if program == "jvp" else {"all-reduce": 1})
    assert all(sent.size == SHARD[-1] for sent in results_of(compiled, *hlo.COLLECTIVES))
