"""Every kind of gather and scatter, launched by itself, so that each array has its own memory."""

from unittest import mock

import jax

import jaxops
from jaxops.autodiff.regions import FUSED
from jaxops.cuda import record
from jaxops.cuda.device import ANY_GPU
from jaxops.jaxpr import flat
from jaxops.lowering import sharding
from jaxops.lowering.launch import Launcher
from tests.conftest import kernels_of_every_index
from tests.engine.standalone import Recorded
from tests.fusion.checks import with_gradients
from tests.indexing.spellings import SPELLINGS, TERMS, Index, Spelling

CASES = {
    **{
        name: SPELLINGS[name]
        for name in (
            *("take", "a middle axis", "an odd width", "along the first axis", "a vector"),
            *("a normalised gather", "a clamped addition", "segments of each example", "messages"),
        )
    },
    "a false promise": Spelling(SPELLINGS["sorted segments"].function, [TERMS, Index()]),
}


def launches(name, dtype="bfloat16"):
    made, usual, args = [], record.call, CASES[name].drawn(dtype)

    def noted(attributes, operands, results, **options):
        results = jax.block_until_ready(usual(attributes, operands, results, **options))
        aliases = tuple(options["input_output_aliases"].items())
        made.append(Recorded(attributes, operands, results, aliases))
        return results

    def bind(eqn, operands):
        if eqn.primitive not in FUSED:
            return flat.bind(eqn, operands)
        with jax.disable_jit():
            return sharding.whole(
                Launcher(eqn.primitive.name, ANY_GPU), *eqn.params.values(), operands
            )

    with kernels_of_every_index(), mock.patch.object(record, "call", noted):
        step = jax.make_jaxpr(with_gradients(jaxops.fuse(CASES[name].function)))(*args)
        flat.flatten(step).run(args, bind)
    return made


if __name__ == "__main__":
    print(f"{sum(len(launches(name)) for name in CASES)} launches have run")
