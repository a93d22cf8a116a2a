"""Meshes of virtual CPU devices, and the check that every sharded program must pass."""

from math import prod

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests import hlo
from tests.transformations.cases import CASES, assert_agree, value_and_gradients

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
KINDS = {"auto": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT), "mixed": (EXPLICIT, AUTO)}
# A shard of 3 by 3 has a mask of 18 bits, which is not whole bytes.
SHAPE, SPECS, SHARD = (12, 6), (P("rows", "columns"), P("columns")), (3, 3)


def make_mesh(kind="auto", sizes=(4, 2)):
    devices = np.reshape(jax.devices("cpu")[: prod(sizes)], sizes)
    return Mesh(devices, ("rows", "columns"), axis_types=KINDS[kind])


def shardings(mesh, specs=SPECS):
    return tuple(NamedSharding(mesh, spec) for spec in specs)


def place(mesh, args, specs=SPECS):
    return jax.device_put(tuple(args), shardings(mesh, specs))


def check(program, case, args, *, shard, jit=jax.jit, expected=None, masks_move=False):
    """`program(f)` gives the twin's values, with no more collectives and every kernel on a shard.

    Returns the compiled program.
    """
    ours, twin = (
        jit(program(f)).lower(*args).compile() for f in (CASES[case].ours("cuda"), CASES[case].twin)
    )
    assert {space(call)[-len(shard) :] for call in hlo.compiled_calls(ours)} == {shard}
    assert hlo.collectives(ours, but="u8" if masks_move else None) <= hlo.collectives(twin)
    assert_agree(ours(*args), twin(*args) if expected is None else expected)
    return ours


def space(call):
    rank = len(next(each for each in call.operands if each.dtype != "u8").shape)  # Not a mask's.
    arrays = [each for each in call.operands + call.results if len(each.shape) == rank]
    arrays = [each for each in arrays if each.dtype != "u8"]
    return max(arrays, key=lambda each: each.size).shape


def unsharded(case, args):
    return jax.jit(value_and_gradients(CASES[case].twin))(*args)
