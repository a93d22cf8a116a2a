"""Every kind of attention kernel, launched by itself, so that each array has its own allocation."""

from unittest import mock

import jax
import numpy as np

import jaxops
from jaxops.attention.primitive import ATTENTION
from jaxops.cuda.attention import call
from jaxops.jaxpr import flat
from tests.attention.checks import WAYS, as_kernels, cotangents_for, step
from tests.attention.spellings import SPELLINGS
from tests.engine.standalone import Recorded

# Between them they have every role and every optional array, and lengths and widths off the tile.
CASES = [
    ("causal_with_grouped_heads", {"queries": 150, "heads": 2, "width": 72}),
    ("learned_bias", {}),
    ("with_lengths_and_a_residual", {"heads": 1, "dtype": "float32"}),
    ("small_parameters", {}),
    ("packed_documents", {"dtype": "float16"}),
    ("dropout", {}),
    ("sinks", {}),
    ("squared_relu", {"heads": 1, "queries": 77}),
    ("shared_queries", {"queries": 600, "heads": 1, "keys": 33}),
]


def launches(case, way):
    (name, sizes), made, usual = case, [], call.custom_call
    fn, arguments = SPELLINGS[name]
    args = jax.device_put(arguments(**sizes))
    given = args, cotangents_for(fn, args)

    def noted(kernel, plan, *operands):
        results = jax.block_until_ready(usual(kernel, plan, *operands))
        attributes, taken, _ = call.describe(kernel, plan)
        made.append(Recorded(attributes, operands or [np.zeros((), taken[0].dtype)], results))
        return results

    def bind(eqn, operands):
        if eqn.primitive not in ATTENTION:
            return flat.bind(eqn, operands)
        return eqn.params["fusion"].on_device(WAYS[way], False, *operands)

    with as_kernels(way), mock.patch.object(call, "custom_call", noted):
        flat.flatten(jax.make_jaxpr(step(jaxops.fuse(fn)))(*given)).run(
            jax.tree.leaves(given), bind
        )
    return made


if __name__ == "__main__":
    every = [x for case in CASES for way in ("wgmma", "mma.sync") for x in launches(case, way)]
    print(f"{len(every)} launches have run")
