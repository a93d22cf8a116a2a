"""Bad input is refused while tracing, by an error that names the operator and the value."""

import contextlib
import functools
import re

import jax
import numpy as np
import pytest

import jaxops
from tests.operators.samples import array

OPERATORS = ("clip", "maximum", "minimum", "add", "pow", "linspace")
X = array([1, 2, 3])


def trace(operator, *operands, **options):
    """Nothing is compiled or run, so whatever this raises was raised while tracing."""
    if operator == "linspace":
        options["num"] = 3
    return jax.eval_shape(functools.partial(getattr(jaxops, operator), *operands, **options))


@contextlib.contextmanager
def refusal(kind, operator, *mentions):
    with pytest.raises(kind, match=rf"^jaxops\.{operator}:") as raised:
        yield
    for mention in mentions:
        raised.match(re.escape(mention))


@pytest.mark.parametrize("operator", OPERATORS)
class TestEveryOperator:
    @pytest.mark.parametrize("name", ["triton", "CUDA", ""])
    def test_an_unknown_implementation(self, operator, name):
        with refusal(ValueError, operator, repr(name), "cuda", "xla"):
            trace(operator, X, X, implementation=name)

    def test_operands_that_do_not_broadcast(self, operator):
        with refusal(ValueError, operator, "(3,)", "(2, 4)"):
            trace(operator, X, array(np.ones((2, 4))))

    def test_an_empty_dimension_does_not_stretch(self, operator):
        with refusal(ValueError, operator, "(3,)", "(0,)"):
            trace(operator, X, array([]))

    @pytest.mark.parametrize("operand", [[1.0, 2.0, 3.0], (1.0,), "1", {}], ids=repr)
    def test_an_operand_that_is_not_an_array(self, operator, operand):
        for operands in (operand, X), (X, operand):
            with refusal(TypeError, operator):
                trace(operator, *operands)

    def test_none_as_the_first_operand(self, operator):
        with refusal(TypeError, operator, "None"):
            trace(operator, None, X)

    @pytest.mark.parametrize("operand", [np.array(["a"]), np.array([None])], ids=repr)
    def test_an_array_of_something_other_than_numbers(self, operator, operand):
        with refusal(TypeError, operator):
            trace(operator, operand, X)

    def test_a_random_key(self, operator):
        with refusal(TypeError, operator, "key"):
            trace(operator, jax.random.key(0), X)

    @pytest.mark.parametrize("operand", [array([1], "complex64"), 1j], ids=repr)
    def test_a_complex_operand(self, operator, operand):
        with refusal(TypeError, operator, "complex"):
            trace(operator, X, operand)


@pytest.mark.parametrize("operator", OPERATORS[:-1])
@pytest.mark.parametrize("dtype", ["bool", "float8_e4m3fn", "int4"])
def test_an_unsupported_result_type(operator, dtype):
    with refusal(TypeError, operator, dtype, "float32"):
        trace(operator, array([1], dtype), array([1], dtype))


@pytest.mark.parametrize("operator", ["maximum", "minimum", "add", "pow"])
@pytest.mark.parametrize(
    ("dtype", "scalar"),
    [
        ("int8", 128),
        ("int8", -129),
        ("uint8", -1),
        ("int32", 2**31),
        ("uint32", 2**32),
        ("int64", 2**63),
        ("uint64", 2**64),
    ],
)
def test_a_python_integer_that_does_not_fit(operator, dtype, scalar):
    x = array([1], dtype)
    for operands in (x, scalar), (scalar, x):
        with jax.enable_x64("64" in dtype), refusal(OverflowError, operator, str(scalar), dtype):
            trace(operator, *operands)


@pytest.mark.parametrize("operator", ["maximum", "minimum"])
@pytest.mark.parametrize("count", [0, 129])
def test_too_few_or_too_many_inputs(operator, count):
    with refusal(ValueError, operator, str(count), "128"):
        trace(operator, *[X] * count)


def branching(params, x):
    return x if params["w"].sum() > x.sum() else -x


def nesting(x, n):
    return jaxops.fuse(lambda y: y * int(n))(x)


# Each with what its message must say.
MISTAKES = {
    "jaxops.maximum([X, X])": "maximum(*arrays)",
    "jaxops.minimum(X, X, 'split')": "operand 3 must be an array or a scalar, not str",
    "jaxops.clip(X, (0, 1))": "clip(x, *bounds)",
    "jaxops.clip(X, 0, [1, 2, 3])": "max must be an array",
    "jaxops.clip({'w': X}, 0, 1)": "jax.tree.map",
    "jaxops.clip(jax.ShapeDtypeStruct((2,), 'float32'), 0, 1)": "jax.eval_shape",
    "jaxops.add(X, None)": "y must be an array or a scalar, not NoneType (None). Pass a number",
    "jaxops.add(X, X, axis=(0, 1))": "Name one dimension",
    "jaxops.power(X, '2')": "without quotes",
    "jaxops.linspace(0, 1, 2**70)": "num, the number of points, must be at least 1 and at most",
    "jaxops.linspace(0, 1, 0.1)": "not the step",
    "jaxops.linspace([0, 1], 2)": "start must be an array",
    "jaxops.linspace(0, 300, dtype='int8')": "stop=300 does not fit int8",
    "jaxops.linspace(0, X, axis=2)": "axis=2 is not from -2 to 1",
    "jax.jit(lambda e: jaxops.linspace(0, 1, endpoint=e))(True)": "endpoint must be True or False",
    "jaxops.fuse(3)": "fuse(f)(x)",
    "jaxops.explain(X)": "explain(f, x)",
    "jaxops.fuse(branching)({'b': X, 'w': X}, X)": "tracing the function branching",
    "jaxops.explain(branching, x=X, params={'w': X + 1})": "arguments x and params",
    "jaxops.fuse(lambda x, n: x.reshape(n))(X, np.array(3))": "the argument n",
    "jaxops.fuse(nesting)(X, np.array(3))": "the argument n",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_newcomers_mistake_gets_its_cause_or_remedy_in_the_users_terms(mistake):
    with pytest.raises((TypeError, ValueError), match=re.escape(MISTAKES[mistake])) as raised:
        eval(mistake)
    assert not re.search(r"jaxops/|tracers\[|arrays\[", str(raised.value))


@pytest.mark.parametrize("value", ["half", None, ["split"]], ids=repr)
@pytest.mark.parametrize(
    ("operator", "option", "choices"),
    [
        ("clip", "at_bounds", ("zero", "pass", "split")),
        ("maximum", "ties", ("all", "split", "first")),
        ("minimum", "ties", ("all", "split", "first")),
    ],
)
def test_an_unknown_option_lists_the_known_ones(operator, option, choices, value):
    # With one operand the option changes nothing, and must be checked all the same.
    for operands in (X,), (X, X):
        with refusal(ValueError, operator, option, repr(value), *choices):
            trace(operator, *operands, **{option: value})
