"""The table of JAX's primitives. A new one needs only an entry here: its derivative is JAX's."""

import enum
import functools
import math
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Primitive, primitives

from jaxops.ir import power, scalar
from jaxops.ir.graph import Op, Reducer, UnsupportedError, Value
from jaxops.ir.scalar import DECIDING, of_lax
from jaxops.ir.types import (
    BOOL,
    FLOAT8S,
    FLOATS,
    INTEGERS,
    DType,
    spell,
)
from jaxops.jaxpr import compat
from jaxops.jaxpr.flat import Equation
from jaxops.translate import arithmetic, axes, emit, indexing, slices
from jaxops.translate.axes import AxisRule, Placing, fresh
from jaxops.translate.emit import Emitter, Site, Unrolled
from jaxops.translate.expansions import picking
from jaxops.translate.operator import OperatorFusion
from jaxops.translate.slices import Finder


class Kind(enum.Flag):
    """All that the search for regions knows of a primitive."""

    ELEMENTWISE = enum.auto()
    REDUCTION = enum.auto()
    PICK = enum.auto()  # A gather that is no `GATHER`. It fuses if it takes one element a row.
    GATHER = enum.auto()
    SCATTER = enum.auto()
    IOTA = enum.auto()
    RESHAPE = enum.auto()
    TRANSPOSE = enum.auto()
    REVERSAL = enum.auto()
    REPETITION = enum.auto()
    SLICE = enum.auto()
    JOIN = enum.auto()
    PRODUCT = enum.auto()
    OTHER = enum.auto()
    MOVEMENT = RESHAPE | TRANSPOSE | REVERSAL | REPETITION | SLICE | JOIN
    INDEXING = GATHER | SCATTER


class Stores(enum.Flag):
    """Which arrays around one of XLA's own operations are always in memory."""

    NOTHING = 0
    OPERANDS = enum.auto()
    RESULTS = enum.auto()
    GRADIENTS = enum.auto()  # Of its operands.
    COTANGENTS = enum.auto()  # Of its results.
    ALIAS = enum.auto()  # Its result is its operand's memory.
    ALL = OPERANDS | RESULTS | GRADIENTS | COTANGENTS


class Rule(NamedTuple):
    """
    Attributes:
        emit: None if no kernel has it.
        cost: Its instructions an element, unless they are those of the operations that it emits.
        slices: Those that it takes or joins.
        is_irrational: Whether its derivative has a constant that JAX would round to 16 bits.
    """

    kind: Kind = Kind.OTHER
    axes: AxisRule = axes.of_elementwise
    emit: Emitter | None = None
    cost: int | None = None
    slices: Finder | None = None
    stores: Stores = Stores.NOTHING
    is_irrational: bool = False


_SPECIAL = "kernels/special.cuh"
_NUMBERS = *FLOATS, *INTEGERS
_ANY = *_NUMBERS, BOOL
_STORED = *_ANY, *FLOAT8S


def _elementwise(
    function: Callable[..., Value],
    types: Container[DType] = FLOATS,
    integers: Op | None = None,
    params: Sequence[str] = (),
    accuracy: Any = None,
    **traits: Any,
) -> Rule:
    """`function` takes values, the first of one of these `types`, and then these `params`."""

    def scalar_function(equation: Equation, *args: Value) -> list[Value]:
        dtype, given = args[0].dtype, equation.params
        if given.get("out_dtype") is not None or given.get("accuracy") not in (None, accuracy):
            raise UnsupportedError(f"no kernel has {equation.name}")
        if FLOAT8S[0] not in types and any(arg.dtype in FLOAT8S for arg in args):
            raise UnsupportedError(f"no kernel has {equation.name} of float8")
        if integers and dtype in INTEGERS:
            return [integers(*args)]
        if dtype not in types:
            raise UnsupportedError(f"no kernel has {equation.name} of {dtype}")
        return [function(*args, **{name: given[name] for name in params})]

    def emitter(site: Site, *args: Unrolled) -> list[Unrolled]:
        return emit.each_index(partial(scalar_function, site.equation), *args)

    return Rule(Kind.ELEMENTWISE, emit=emitter, **traits)


def _math(name: str, cost: int, cuda: str = "", **traits: Any) -> Rule:
    """A function of floats. By default CUDA has it under the same name."""
    return _elementwise(of_lax(name, cuda or name + "({args})", cost), **traits)


def _special(name: str, cost: int, cuda: str) -> Rule:
    return _elementwise(of_lax(name, f"special::{cuda}({{args}})", cost, header=_SPECIAL))


def _iterated(name: str, cuda: str) -> Rule:
    """XLA takes each of its steps over whole arrays. Here they are one call, whatever they cost."""
    op = of_lax(name, cuda, 100, header="kernels/incomplete.cuh", beats_xla=True)
    return _elementwise(op)


def _of_bits(name: str, cuda: str) -> Rule:
    return _elementwise(
        of_lax(name, cuda + "({args})", 4, header=arithmetic.BITS, **DECIDING), INTEGERS
    )


def _by_type(op_for: Callable[[DType], Op], **options: Any) -> Rule:
    """One that is only as accurate as its type needs."""
    cached = functools.cache(op_for)
    return _elementwise(lambda *args: cached(args[0].dtype)(*args), **options)


def _test(op: Op) -> Rule:
    return _elementwise(partial(op, dtype=BOOL), _ANY)


def _reduction(reducer: Reducer, types: Container[DType] = _ANY) -> Rule:
    def emitter(site: Site, x: Unrolled) -> list[Unrolled]:
        if (dtype := site.equation.inputs[0].aval.dtype) not in types:
            raise UnsupportedError(f"no kernel has {site.equation.name} of {dtype}")
        return emit.reduction(reducer, site, x)

    return Rule(Kind.REDUCTION, axes.of_reduction, emitter, cost=1)


def _slicing(kind: Kind, find: Finder) -> Rule:
    emitter = partial(emit.taken if kind is Kind.SLICE else emit.joined, find)
    return Rule(kind, partial(axes.of_slices, find), emitter, 0, find)


def _scatter(reducer: Reducer) -> Rule:
    emitter = partial(indexing.scatter, reducer)
    return Rule(Kind.SCATTER, indexing.relate, emitter, 3, stores=Stores.RESULTS)


_PI, _LN2 = (f"decltype({{0}})({x!r})" for x in (math.pi, math.log(2)))
_GAMMA = "decltype({{0}})(special::incomplete_gamma({{args}}).{})"
_OPAQUE = (
    *("scan", "while", "cond", "optimization_barrier", "ragged_dot_general"),
    *("ffi_call", "pallas_call", "custom_partitioning", "pure_callback"),
    *("dot_product_attention_fwd_wrapper", "scaled_matmul_wrapper"),  # cuDNN's.
    *("psum", "psum_invariant", "all_gather", "all_to_all", "ppermute", "reduce_scatter"),
)
_RESHAPE = Rule(Kind.RESHAPE, axes.of_permutation, emit.permuted, 0, stores=Stores.ALIAS)
_SCATTERS = [f"scatter{each}" for each in ("", "-add", "-sub", "-mul", "-min", "-max")]

RULES: dict[str, Rule] = {
    # No kernel has these, but they matter to the regions beside them.
    "conv_general_dilated": Rule(Kind.PRODUCT, stores=Stores.ALL),
    **dict.fromkeys(_OPAQUE, Rule(stores=Stores.ALL)),
    **dict.fromkeys(_SCATTERS, Rule(stores=Stores.RESULTS)),
    **dict.fromkeys(["sort", "top_k"], Rule(stores=Stores.RESULTS | Stores.GRADIENTS)),
    "fft": Rule(stores=Stores.ALL & ~Stores.GRADIENTS),
    **dict.fromkeys(["sharding_constraint", "name", "device_put"], Rule(stores=Stores.ALIAS)),
    # Arithmetic.
    **dict.fromkeys(["add", "add_any"], _elementwise(scalar.ADD, _NUMBERS)),
    "sub": _elementwise(scalar.SUB, _NUMBERS),
    "neg": _elementwise(scalar.NEG, _NUMBERS),
    "mul": _elementwise(arithmetic.multiply, integers=scalar.MUL),
    "div": _by_type(
        scalar.divide, integers=of_lax("div", "truncated_quotient({args})", 20, **DECIDING)
    ),
    "rem": _elementwise(
        of_lax("rem", "fmod({args})", 40, **DECIDING),
        integers=of_lax("rem", "truncated_remainder({args})", 20, **DECIDING),
    ),
    "square": _elementwise(arithmetic.SQUARE, _NUMBERS),
    "integer_pow": _elementwise(arithmetic.integer_pow, _NUMBERS, params=["y"]),
    "pow": _elementwise(
        lambda x, y: power.value(x.dtype, arithmetic.lax_pow, x, scalar.widen(y, x.dtype))
    ),
    "one_minus_square": _elementwise(
        lambda x: scalar.MUL(scalar.SUB(x.constant(1), x), scalar.ADD(x.constant(1), x))
    ),
    # From JAX 0.12 on, in the derivative of `erf`.
    "polynomial": _elementwise(arithmetic.polynomial),
    # Step functions.
    "abs": _elementwise(scalar.ABS, _NUMBERS),
    "sign": _elementwise(of_lax("sign", "sign({0})", 3, **DECIDING), _NUMBERS),
    "max": _elementwise(scalar.MAXIMUM, _NUMBERS),
    "min": _elementwise(scalar.MINIMUM, _NUMBERS),
    "clamp": _elementwise(lambda a, x, b: scalar.MINIMUM(scalar.MAXIMUM(a, x), b), _NUMBERS),
    "floor": _elementwise(of_lax("floor", "floor({0})", **DECIDING)),
    "ceil": _elementwise(of_lax("ceil", "ceil({0})", **DECIDING)),
    "round": _elementwise(
        lambda x, rounding_method: arithmetic.ROUNDINGS[rounding_method](x),
        params=["rounding_method"],
    ),
    # Other functions. From JAX 0.12 on, the derivative of `erf` asks for CUDA's own `exp`.
    "exp": _by_type(scalar.exponential, accuracy=lax.AccuracyMode.HIGHEST),
    "log": _by_type(arithmetic.logarithm),
    "sqrt": _by_type(lambda dtype: of_lax("sqrt", f"square_root<{spell(dtype)}>({{0}})", 10)),
    "tanh": _by_type(partial(arithmetic.approximable, "tanh", "hyperbolic_tangent", 25)),
    "logistic": _by_type(
        partial(arithmetic.approximable, "logistic", "logistic", 17, positive=True)
    ),
    "rsqrt": _math("rsqrt", 10),
    "exp2": _math("exp2", 10, is_irrational=True),
    "expm1": _math("expm1", 25),
    "log1p": _math("log1p", 25),
    "log2": _math("log2", 20, is_irrational=True),
    "cbrt": _math("cbrt", 15, is_irrational=True),
    **{name: _math(name, 60) for name in ("sin", "cos", "tan")},
    **{name: _math(name, 25) for name in ("asin", "acos", "atan", "sinh", "cosh")},
    **{name: _math(name, 45) for name in ("atan2", "asinh", "acosh", "atanh")},
    # From JAX 0.12 on.
    **{name: _math(name, 1, "fma({args})") for name in ("fma", "fmuladd")},
    **{name: _math(name, 25, is_irrational=True) for name in ("sinpi", "cospi")},
    "tanpi": _math("tanpi", 45, "sinpi({0}) / cospi({0})", is_irrational=True),
    **{
        f"{name}pi": _math(f"{name}pi", 45, f"{name}({{args}}) / {_PI}", is_irrational=True)
        for name in ("asin", "acos", "atan", "atan2")
    },
    "log2p1": _math("log2p1", 35, f"log1p({{0}}) / {_LN2}", is_irrational=True),
    "exp2m1": _math(
        "exp2m1",
        35,
        f"fabs({{0}}) < 1 ? expm1({{0}} * {_LN2}) : exp2({{0}}) - 1",
        is_irrational=True,
    ),
    # Special functions.
    "erf": _math("erf", 25, is_irrational=True),
    "erfc": _math("erfc", 60, is_irrational=True),
    "erf_inv": _math("erf_inv", 35, "erfinv({0})", is_irrational=True),
    "lgamma": _math("lgamma", 70),
    "digamma": _special("digamma", 60, "digamma"),
    "polygamma": _special("polygamma", 100, "polygamma"),
    "zeta": _special("zeta", 100, "zeta"),
    "bessel_i0e": _special("bessel_i0e", 90, "scaled_bessel<0>"),
    "bessel_i1e": _special("bessel_i1e", 90, "scaled_bessel<1>"),
    "igamma": _iterated("igamma", _GAMMA.format("lower")),
    "igammac": _iterated("igammac", _GAMMA.format("upper")),
    "igamma_grad_a": _iterated("igamma_grad_a", _GAMMA.format("slope")),
    "regularized_incomplete_beta": _iterated("betainc", "special::incomplete_beta({args})"),
    # Logic.
    "eq": _test(scalar.EQUAL),
    "ne": _test(of_lax("ne", "{0} != {1}", **DECIDING)),
    "lt": _test(scalar.LESS),
    "le": _test(of_lax("le", "{0} <= {1}", **DECIDING)),
    "gt": _test(of_lax("gt", "{0} > {1}", **DECIDING)),
    "ge": _test(arithmetic.AT_LEAST),
    "le_to": _test(arithmetic.in_total_order(lax.le_to_p, "<=")),
    "lt_to": _test(arithmetic.in_total_order(lax.lt_to_p, "<")),
    "is_finite": _test(of_lax("is_finite", "is_finite({0})", **DECIDING)),
    "and": _elementwise(scalar.AND, _ANY),
    "or": _elementwise(scalar.OR, _ANY),
    "xor": _elementwise(Op("xor", "decltype({0})({0} ^ {1})", lax.bitwise_xor), _ANY),
    "not": _elementwise(Op("not", "invert({0})", lax.bitwise_not), _ANY),
    **{name: _elementwise(op, INTEGERS) for name, op in arithmetic.SHIFTS.items()},
    "population_count": _of_bits("population_count", "population_count"),
    "clz": _of_bits("clz", "leading_zeros"),
    "mulhi": _of_bits("mulhi", "high_product"),
    "nextafter": _by_type(arithmetic.next_after),
    "reduce_precision": _elementwise(
        lambda x, **bits: arithmetic.precision(x.dtype, *bits.values())(x),
        params=["exponent_bits", "mantissa_bits"],
    ),
    "select_n": _elementwise(arithmetic.select, _STORED),
    # Changes of type, or of nothing that a kernel sees.
    "convert_element_type": _elementwise(arithmetic.convert, _STORED, params=["new_dtype"]),
    "bitcast_convert_type": _elementwise(arithmetic.bit_cast, _ANY, params=["new_dtype"]),
    **dict.fromkeys(
        ["copy", "stop_gradient"], _elementwise(lambda x: x, _STORED, stores=Stores.ALIAS)
    ),
    **dict.fromkeys(["reshard", "pvary"], Rule(emit=lambda _, *xs: xs, stores=Stores.ALIAS)),
    # Reductions.
    "reduce_sum": _reduction(scalar.SUM),
    "reduce_prod": _reduction(scalar.PRODUCT),
    "reduce_max": _reduction(scalar.MAX),
    "reduce_min": _reduction(scalar.MIN),
    "reduce_or": _reduction(scalar.MAX, [BOOL]),
    "reduce_and": _reduction(scalar.MIN, [BOOL]),
    picking.LONE_SUM.name: Rule(Kind.REDUCTION, axes.of_reduction, emit.lone_sum, cost=1),
    # A kernel holds those of these that have one of the `expansions`.
    "dot_general": Rule(Kind.PRODUCT, axes.of_contraction, cost=2, stores=Stores.ALL),
    "gather": Rule(Kind.PICK, axes.of_pick, cost=3, stores=Stores.GRADIENTS),
    **dict.fromkeys(["argmax", "argmin"], Rule(Kind.REDUCTION, axes.of_reduction, cost=10)),
    # Shapes.
    "iota": Rule(Kind.IOTA, emit=emit.iota),
    **dict.fromkeys(["reshape", "squeeze"], _RESHAPE),
    "transpose": Rule(Kind.TRANSPOSE, axes.of_permutation, emit.permuted, 0),
    "rev": Rule(Kind.REVERSAL, axes.of_elementwise, emit.reversal, 0),
    "tile": Rule(Kind.REPETITION, axes.of_tile, emit.tiled, 0),
    "broadcast_in_dim": Rule(Kind.REPETITION, axes.of_broadcast, emit.broadcast_in_dim, 0),
    "slice": _slicing(Kind.SLICE, slices.of_slice),
    "pad": _slicing(Kind.JOIN, slices.of_pad),
    **dict.fromkeys(["split", "unstack"], _slicing(Kind.SLICE, partial(slices.side_by_side, 0))),
    **dict.fromkeys(
        ["concatenate", "stack"], _slicing(Kind.JOIN, partial(slices.side_by_side, -1))
    ),
}


def _of_operator(equation: Equation, arrays: Sequence[Placing]) -> Placing:
    """Its derivative may sum, and then no array spans all that it visits."""
    return axes.of_elementwise(equation, [*arrays, fresh(equation.params["fusion"].space.shape)])


def _operator(site: Site, *args: Unrolled) -> list[Unrolled]:
    fusion = site.equation.params["fusion"]
    if fusion.function.position is not None:
        raise UnsupportedError(f"{site.equation.name} is a kernel of its own")
    # A built-in operator gives the same either way. A user's may be on trial.
    if fusion.function.in_jax and fusion.implementation == "xla":
        raise UnsupportedError(f'{fusion.public_name} has implementation="xla"')
    terms = emit.each_index(lambda *xs: fusion.record(xs), *args)
    totals = (
        emit.reduced(scalar.SUM, site, x, y.summed)
        for x, y in zip(terms, fusion.wanted, strict=True)
    )
    dtypes = (var.aval.dtype for var in site.equation.outputs)
    return [emit.converted(x, t) if t in FLOATS else x for x, t in zip(totals, dtypes, strict=True)]


_OPERATOR, _UNKNOWN = Rule(Kind.ELEMENTWISE, _of_operator, _operator), Rule()
_PICKING_SLICE = RULES["gather"]._replace(stores=Stores.NOTHING)
# These take the place of the table's entries, for an equation that has an `Indexing`.
_INDEXING = {
    lax.gather_p: Rule(Kind.GATHER, indexing.relate, indexing.gather, 3, stores=Stores.GRADIENTS),
    lax.scatter_add_p: _scatter(scalar.SUM),
    lax.scatter_sub_p: _scatter(scalar.SUM),
    lax.scatter_max_p: _scatter(scalar.MAX),
    lax.scatter_min_p: _scatter(scalar.MIN),
}
_CUSTOM_RULE = Rule(axes=axes.of_custom_rule)
_JAXS_OWN = {p.name: p for p in vars(primitives).values() if isinstance(p, Primitive)}


def rule_of(eqn: JaxprEqn) -> Rule:
    name = eqn.primitive.name
    if isinstance(eqn.params.get("fusion"), OperatorFusion):
        return _OPERATOR
    if compat.rule_body(eqn) is not None:
        return _CUSTOM_RULE
    if eqn.primitive is lax.slice_p and picking.is_pick(eqn):
        return _PICKING_SLICE
    if eqn.primitive in _INDEXING and indexing.indexing_of(eqn):
        return _INDEXING[eqn.primitive]
    # Another library's primitive may have the name of one of JAX's.
    is_foreign = _JAXS_OWN.get(name, eqn.primitive) is not eqn.primitive
    return _UNKNOWN if is_foreign or eqn.effects else RULES.get(name, _UNKNOWN)


def is_a(equation: Equation | None, kind: Kind) -> bool:
    return equation is not None and rule_of(equation.eqn).kind in kind
