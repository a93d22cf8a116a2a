"""A call that does not agree with itself is an error, whether it is new or was stored."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxops.cuda import call as custom_call
from jaxops.ir.types import F32, U2
from tests.engine.cases import Case, edited, execute
from tests.engine.test_stored_export import load

pytestmark = pytest.mark.emulated

SHAPE = 40_001, 67  # That of the stored export, which is large enough for a sum in two launches.


class Call(NamedTuple):
    launch: custom_call.Call
    operands: list[np.ndarray]


@functools.cache
def new():
    case = Case(SHAPE, F32, inputs=((),), outputs=((0,),))
    assert len(case.launch.attributes["stages"]) == 4
    return Call(case.launch, case.data())


@functools.cache
def stored():
    """The backward kernel of the stored export, which has two launches and no checksum."""
    with mlir.make_ir_context():
        module = ir.Module.parse(load(1, "cuda").mlir_module())
        operations = (op for f in module.body for op in f.regions[0].blocks[0])
        *_, last = (op for op in operations if "mhlo.backend_config" in op.attributes)
        attributes = {
            each.name: each.attr.value if hasattr(each.attr, "value") else np.array(each.attr)
            for each in ir.DictAttr(last.attributes["mhlo.backend_config"])
        }
        results = [jax.ShapeDtypeStruct(result.type.shape, F32) for result in last.results]
    assert len(attributes["stages"]) == 4 and "checksum" not in attributes
    return Call(
        custom_call.Call(None, attributes, results), [np.zeros(SHAPE, U2), np.ones(SHAPE, F32)]
    )


DAMAGE = {
    "no stages": ("stages", lambda words: words[:0]),
    "one launch of two": ("stages", lambda words: words[:2]),
    "stages twice": ("stages", lambda words: np.tile(words, 2)),
    "no blocks": ("stages", lambda words: words * [0, 1, 1, 1]),
    "negative blocks": ("stages", lambda words: words * [1, 1, -1, 1]),
    "2**32 more blocks": ("stages", lambda words: words + np.int64([2**32, 0, 0, 0])),
    "2**32 more threads": ("stages", lambda words: words + np.int64([0, 2**32, 0, 0])),
    "half of the threads": ("stages", lambda words: words // [1, 2, 1, 1]),
    "half of the second launch's threads": ("stages", lambda words: words // [1, 1, 1, 2]),
    "no geometry": ("geometry", lambda words: words[:0]),
    "short geometry": ("geometry", lambda words: words[:-1]),
    "geometry twice": ("geometry", lambda words: np.tile(words, 2)),
    "another name": ("name", lambda name: name[:-1]),
    "another digest": ("digest", lambda digest: digest[::-1]),
    "another source": ("source", lambda source: source.replace("threadIdx.x", "blockIdx.x")),
}


def assert_refused(call, damage):
    attributes, (key, change) = call.launch.attributes, damage
    damaged = call.launch._replace(attributes={**attributes, key: change(attributes[key])})
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"does not match its.*Lower or export"):
        execute([damaged], [call.operands])


@functools.cache
def after_running(call):
    execute([call().launch], [call().operands])
    return call()


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("call", [new, stored])
def test_damage_is_refused_even_after_the_sound_call_has_run(call, damage):
    assert_refused(after_running(call), DAMAGE[damage])


@pytest.mark.parametrize("key", ["stages", "geometry"])
def test_a_change_to_any_word_of_a_new_call_is_refused(key):
    for step in np.eye(len(new().launch.attributes[key]), dtype=np.int64):
        assert_refused(new(), (key, step.__add__))


def test_a_launch_too_many_is_refused_without_a_checksum():
    case = Case((5, 7), F32, inputs=((),), outputs=((),))
    attributes = {key: value for key, value in case.launch.attributes.items() if key != "checksum"}
    call = Call(case.launch._replace(attributes=attributes), case.data())
    case.check(*execute([call.launch], [call.operands]))
    assert_refused(call, DAMAGE["stages twice"])


@pytest.mark.parametrize("left_over", [0, 55, 56])
def test_a_sound_digest_is_accepted_wherever_the_source_ends_in_a_block(left_over):
    case = Case((5, 7), F32, inputs=((),), outputs=((),))
    source = case.launch.attributes["source"]
    launch = edited(case.launch, source=source + "\n" * ((left_over - len(source)) % 64))
    case.check(*execute([launch], [case.data()]))
