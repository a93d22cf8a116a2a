"""What the tests of a kernel among XLA's own operations share."""

import jax
from jax import lax

from tests import hlo
from tests.fusion.checks import abstract

X, W, MATRIX = abstract(8192, 1024), abstract(1024), abstract(1024, 1024)
ORDER = abstract(len(X), dtype="int32")
BOTH = ["jaxops_fused", "jaxops_fused_backward"]


def rms(x, w):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True)) * w


def in_place(x, w, matrix):
    return jax.nn.softmax(rms(x @ matrix, w)) @ matrix[:, :8]


def overwritten(function, *args):
    return hlo.lower(function, *args).as_text().count("output_operand_aliases")
