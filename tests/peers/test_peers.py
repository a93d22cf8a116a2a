"""jaxops against the CPU kernels of PaddlePaddle, Caffe2 and PyTorch, as `record.py` saw them."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import oracle
from tests.operators.harness import assert_identical, evaluate
from tests.operators.samples import INF, array, grid
from tests.peers.differences import DIFFERENCES, PADDLE, REFUSALS

RECORDED = {
    (path.stem, name): case
    for path in sorted((Path(__file__).parent / "recorded").glob("*.json"))
    for name, case in json.loads(path.read_text())["cases"].items()
}
DIFFERING = {(peer, entry.case): entry for entry in DIFFERENCES for peer in entry.peers}
REFUSED = {(entry.peer, entry.case): entry for entry in REFUSALS}
MATCHING = [key for key in RECORDED if key not in DIFFERING and key not in REFUSED]

# Our allowed error plus as much again for the peer: pow's derivatives, linspace in float64.
ULPS = {"pow": 2 * 8, "linspace": 2 * 5}


def decode(item):
    if not isinstance(item, dict):
        return float(item) if isinstance(item, str) else item
    return array([decode(v) for v in item["data"]], item["dtype"]).reshape(item["shape"])


def recorded(case):
    gradients = map(decode, case.get("gradients", ()))
    return {"value": decode(case["value"]), **dict(enumerate(gradients))}


def ours(case, implementation):
    call = [case.get(field) for field in ("operator", "operands", "options", "cotangent")]
    return run(json.dumps(call), implementation)


@functools.cache  # Most calls were put to several peers.
def run(call, implementation):
    operator, operands, options, cotangent = json.loads(call)
    operands = [decode(operand) for operand in operands]
    wrt = [i for i, x in enumerate(operands) if cotangent and isinstance(x, np.ndarray)]
    function = functools.partial(
        getattr(jaxops, operator), implementation=implementation, **options
    )
    with jax.enable_x64(any(f'"{dtype}"' in call for dtype in ("int64", "float64"))):
        value, gradients = evaluate(function, operands, decode(cotangent), wrt)
    return {"value": value, **dict(enumerate(gradients))}


def assert_matches(actual, expected, operator, part):
    expected = np.asarray(expected, actual.dtype)
    assert actual.shape == expected.shape
    if operator in ULPS and oracle.is_float(actual.dtype):
        assert oracle.ulp_distance(actual, expected, actual.dtype).max() <= ULPS[operator], part
    elif part == "value":
        assert_identical(actual, expected)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=f"gradient {part}")


@pytest.mark.parametrize(("peer", "name"), MATCHING)
@pytest.mark.slow
@pytest.mark.unsampled
def test_matches_the_peer(implementation, peer, name):
    case = RECORDED[peer, name]
    results, theirs = ours(case, implementation), recorded(case)
    assert results.keys() == theirs.keys()
    for part, result in results.items():
        assert result.dtype == theirs[part].dtype
        assert_matches(result, theirs[part], case["operator"], part)


@pytest.mark.parametrize(("peer", "name"), DIFFERING)
def test_differs_from_the_peer_only_as_intended(implementation, peer, name):
    case, difference = RECORDED[peer, name], DIFFERING[peer, name]
    results, theirs = ours(case, implementation), recorded(case)
    assert difference.results.keys() <= results.keys() == theirs.keys()
    for part, result in results.items():
        their_numbers, our_numbers = difference.results.get(part, (theirs[part], theirs[part]))
        assert_matches(theirs[part], their_numbers, case["operator"], part)
        assert_matches(result, our_numbers, case["operator"], part)


@pytest.mark.parametrize(("peer", "name"), REFUSED)
def test_carries_out_what_the_peer_refuses(check, peer, name):
    case = RECORDED[peer, name]
    assert REFUSED[peer, name].message in case["error"]
    check(case["operator"], *map(decode, case["operands"]), **case["options"])


@pytest.mark.parametrize("operator", ["maximum", "minimum"])
def test_paddles_ties_are_first_with_the_inputs_swapped(check, operator):
    case = RECORDED[PADDLE, f"{operator} with ties"]
    x, y = map(decode, case["operands"])
    _, (dy, dx) = check(operator, y, x, cotangent=decode(case["cotangent"]), ties="first")
    assert_identical([dx, dy], [decode(gradient) for gradient in case["gradients"]])


@pytest.mark.parametrize(
    ("operator", "count", "option"),
    [("clip", 3, "at_bounds"), ("maximum", 2, "ties"), ("minimum", 2, "ties")],
)
def test_split_is_what_jax_numpy_does(implementation, operator, count, option):
    operands = grid(*[array([-INF, -1, 0, 0.5, 1, INF])] * count)
    cotangent, wrt = np.arange(1, operands[0].size + 1, dtype="float32"), range(count)
    options = {option: "split", "implementation": implementation}
    (value, gradients), (their_value, their_gradients) = (
        evaluate(function, operands, cotangent, wrt)
        for function in (
            functools.partial(getattr(jaxops, operator), **options),
            getattr(jnp, operator),
        )
    )
    np.testing.assert_array_equal([value, *gradients], [their_value, *their_gradients])
