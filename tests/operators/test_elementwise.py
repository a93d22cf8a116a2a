"""A user's operator. tests/transformations runs one beside the five under every transformation."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

import jaxops
from jaxops import _native
from jaxops.cuda import runtime
from tests import hlo
from tests.fusion.checks import abstract, assert_close, assert_same, uniform, with_gradients

SOFTSIGN = "template <class T> __device__ T softsign(T x) { return x / (1 + fabs(x)); }"
FLOATS = "float16", "bfloat16", "float32", "float64"

softsign = jaxops.elementwise(SOFTSIGN, "softsign", reference=lambda x: x / (1 + abs(x)))


def returning(expression, parameters="T x", before="", **formulas):
    source = f"{before}\ntemplate <class T> __device__ T f({parameters}) {{ return {expression}; }}"
    return jaxops.elementwise(source, "f", **formulas)


# These have no reference, and differentiate into each other.
j0 = returning("j0(x)", partials=lambda x: (-j1(x),))
j1 = returning("j1(x)", partials=lambda x: (j0(x) - j1(x) / x,))
# No kernel has its derivative.
length = returning("hypot(x, T(1))", reference=lambda x: abs(x + 1j))


@pytest.fixture
def nvrtc():
    runtime.locate_nvrtc()
    _native.nvrtc_version()


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS)
def test_values_and_gradients_are_rounded_once(dtype, implementation):
    with jax.enable_x64(dtype == "float64"):
        x = uniform(37, 11, low=-4, high=4, dtype=dtype)
        y, pullback = jax.vjp(lambda x: softsign(x, implementation=implementation), x)
        (dx,) = pullback(jnp.ones_like(y))
    exact, ulp = np.float64(x), float(jnp.finfo(dtype).eps)
    tolerance = 0.52 * ulp if x.itemsize == 2 else 16 * ulp
    assert y.dtype == dx.dtype == dtype
    np.testing.assert_allclose(np.float64(y), exact / (1 + abs(exact)), tolerance)
    np.testing.assert_allclose(np.float64(dx), (1 + abs(exact)) ** -2, tolerance)


@pytest.mark.parametrize("x64", [False, True])
def test_operands_promote_as_in_hypot(x64):
    op = returning("hypot(x, y)", "T x, T y", reference=jnp.hypot)
    kinds = "bool", "int8", "uint32", "bfloat16", "float16", "float32", *["int64", "float64"] * x64
    operands = [*(np.ones(2, jnp.dtype(kind)) for kind in kinds), 1, 300, 1.5]
    with jax.enable_x64(x64):
        operands += [np.int8(1), jnp.full(2, 1.5)]  # A strong scalar, and a weak array.
        for x in operands:
            for y in operands:
                ours, theirs = (jax.eval_shape(f, x, y) for f in (op, jnp.hypot))
                assert (ours.dtype, ours.weak_type) == (theirs.dtype, theirs.weak_type), (x, y)
        assert op(np.int8([0]), 2**70) == 2.0**70


@pytest.mark.emulated
def test_operators_with_no_reference_have_higher_derivatives_on_the_gpu():
    def derivative(f):
        return jax.grad(lambda x: f(x).sum())

    x, function = uniform(9, low=1, high=8), j0
    for order in range(3):
        expected = special.jvp(0, np.float64(x), order)
        np.testing.assert_allclose(jax.jit(function)(x), expected, atol=2e-6)
        function = derivative(function)
    assert hlo.kernels(derivative(j0), x) == ["jaxops_f_backward"]


@pytest.mark.emulated
def test_a_derivative_that_no_kernel_holds_is_xlas(implementation):
    x = uniform(9)
    gradient = jax.grad(lambda x: length(x, implementation=implementation).sum())
    np.testing.assert_allclose(gradient(x), x / np.hypot(x, 1), atol=1e-5)
    report = jaxops.explain(length, x)
    assert (len(report.forward), len(report.backward)) == (1, 0)
    assert "complex64" in report.left_to_xla[0].reason


def test_partials_take_the_place_of_the_references_derivative():
    op = returning("x * y", "T x, T y", reference=jnp.multiply, partials=lambda x, y: (7, x))
    x, y = uniform(3, 2), uniform(2)
    dx, dy = jax.grad(lambda x, y: op(x, y).sum(), (0, 1))(x, y)
    assert_close((dx, dy), (jnp.full_like(x, 7), x.sum(0)))


@pytest.mark.emulated
def test_what_the_references_derivative_masks_is_zero(implementation):
    op = returning("x > 0 ? x : 0", reference=lambda x: jnp.where(x > 0, x, 0))
    gradient = jax.grad(lambda x: jnp.sqrt(op(x, implementation=implementation)).sum())
    np.testing.assert_array_equal(gradient(jnp.array([-1.0, 4.0])), [0, 0.25])


def test_only_the_derivatives_that_are_wanted_must_exist_or_fit():
    op = returning("x", "T a, T b, T x", reference=lax.betainc)
    x = uniform(5, low=0.1, high=0.9)
    assert_close(jax.grad(lambda x: op(2, 3, x).sum())(x), 12 * x * (1 - x) ** 2, 1e-4)
    with pytest.raises(NotImplementedError, match=r"by operand 1\. Pass partials="):
        jax.make_jaxpr(jax.grad(lambda a: op(a, 3, x).sum()))(2.0)

    scaled = returning(
        "lgamma(a) * x * x", "T a, T x", reference=lambda a, x: x * x + lax.lgamma(a)
    )
    assert len(jaxops.explain(lambda x: scaled(2.5, x), x).backward) == 1


def test_a_reference_may_be_a_constant():
    x = uniform(3)
    op = returning("2", reference=lambda x: jnp.sqrt(4.0))
    assert_close((op(x), jax.grad(lambda x: op(x).sum())(x)), (2 + 0 * x, 0 * x))


def test_a_reference_may_have_only_one_mode():
    def root(x):
        return lax.while_loop(lambda r: (abs(r * r - x) > 1e-6).any(), lambda r: (r + x / r) / 2, x)

    doubled = jax.custom_vjp(jnp.sqrt)
    doubled.defvjp(lambda x: (jnp.sqrt(x), x), lambda x, g: (g * lax.rsqrt(x),))
    x = uniform(5)
    for reference, factor in (root, 0.5), (doubled, 1):
        op = returning("sqrt(x)", reference=reference)
        assert_close(jax.grad(lambda x, op=op: op(x).sum())(x), factor * lax.rsqrt(x), 1e-4)
        assert_close(jax.jvp(op, [x], [x])[1], factor * jnp.sqrt(x), 1e-4)


def test_a_second_derivative_keeps_a_custom_rule_in_the_partials():
    def partials(x):
        return (x + lax.stop_gradient(x),)

    op = returning("x * x", reference=jnp.square, partials=partials)
    assert jax.grad(jax.grad(op))(3.0) == 1


HELPED = """// A comment with {0}, {args}, 100%% and a stray }: f(a, b). Grüße.
#define SCALE %d
template <class T> __device__ T helper(T x) { /* } */ return x * SCALE + 7 %% 4; }
"""


@pytest.mark.emulated
def test_snippets_with_the_same_names_stay_apart_in_one_kernel(nvrtc):
    double, triple = (returning("helper(x)", before=HELPED % scale) for scale in (2, 3))
    x = jnp.arange(8.0)
    np.testing.assert_array_equal([double(x), triple(x)], [2 * x + 3, 3 * x + 3])
    both = jaxops.fuse(lambda x: triple(double(x)) + 1)
    assert hlo.kernels(both, x) == ["jaxops_fused"]
    np.testing.assert_array_equal(both(x), 6 * x + 13)


def lower_together(first, second):
    """NVRTC must accept the one kernel that holds both, in this order."""
    both = jaxops.fuse(lambda x: returning("x", before=second)(returning("x", before=first)(x)))
    with mock.patch.object(runtime, "prefetch") as prefetch:
        assert hlo.kernels(both, abstract(8)) == ["jaxops_fused"]
    source = prefetch.call_args.args[0]["source"]
    assert source.index(first) < source.index(second)
    assert _native.errors(source, 90) == ""


@pytest.mark.parametrize(
    "definition",
    [
        "#define \\\nSCALE 2",
        "#define \\\r\nSCALE 2",
        "#def\\\nine SC\\\nALE 2",
        "/\\\n* A comment. */ # /* One\nmore. */ define /**/ SCALE 2",
        "%:define SCALE 2",
        "\f#\vdefine\fSCALE 2",
        'constexpr auto text = R"(")";\n#define SCALE 2\n// "',
        "constexpr int n = 1'0 + '\"';\n#define SCALE 2\n// \"",
        '#if 0\nAn odd ".\n#endif\n#define SCALE 2\n// "',
    ],
)
def test_a_macro_stays_in_its_source_however_it_is_spelled(definition, nvrtc):
    lower_together(definition + "\nstatic_assert(SCALE == 2);", "constexpr int SCALE = 3;")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("#pragma pack(1)", "struct S { char a; int b; }; static_assert(sizeof(S) == 8);"),
        ('_Pragma("pack(1)")', "struct S { char a; int b; }; static_assert(sizeof(S) == 8);"),
        ("#pragma nv_diag_error 177", "__device__ void g() { int unused; }"),
        ("#ifndef __device__\n#define __device__\n#endif", "__device__ void g() {}"),
        ("#define __mine 1", "constexpr int __mine = 3;"),
        ("#undef M_PI", "static_assert(M_PI > 3);"),
    ],
)
def test_a_directive_does_not_reach_the_next_source(first, second, nvrtc):
    lower_together(first, second)


@pytest.mark.parametrize(
    "directive", ["#undef JAXOPS_FN", "#define JAXOPS_FN", "#undef __shared__"]
)
def test_a_source_may_not_change_a_macro_that_the_kernel_needs(directive, nvrtc):
    with pytest.raises(ValueError, match=f"(?s)does not compile.*{directive.split()[1]}"):
        hlo.lower(returning("x", before=directive), abstract(8))


def with_body(body):
    return jaxops.elementwise(f"template <class T> __device__ T f(T x) {{ {body} }}", "f")


@pytest.mark.parametrize("body", ["x + 1;", "if (x > 0) return x;", "return;"])
def test_a_source_that_may_return_no_value_is_refused(body, nvrtc):
    with pytest.raises(ValueError, match=r"f\(1\): error: .*non-void function"):
        hlo.lower(with_body(body), abstract(8))


@pytest.mark.parametrize(
    "body",
    [
        "if (x > 0) return x; else return -x;",
        "if constexpr (sizeof x == 4) return x; else return -x;",
        "while (true) { if (!(x > 1)) return x; x /= 2; }",
        "switch (int(x)) { case 0: return x; default: return -x; }",
        "if (x == x) return x; __builtin_unreachable();",
    ],
)
def test_a_source_need_not_end_with_its_return(body, nvrtc):
    assert hlo.kernels(with_body(body), abstract(8)) == ["jaxops_f"]


@pytest.mark.emulated
def test_the_constants_of_math_h_are_there(nvrtc):
    op = returning("x < 0 ? T(NAN) : x > 0 ? T(INFINITY) : T(M_PI)")
    np.testing.assert_array_equal(op(jnp.arange(-1.0, 2)), np.float32([np.nan, np.pi, np.inf]))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("name", "source", "expected"),
    [
        ("j0", "{template} j0(T x) {{ return 2 * j0(x); }}", lambda x: 2 * special.j0(x)),
        (
            "f",
            "{template} exp(T x) {{ return exp(-x); }}\n{template} f(T x) {{ return exp(x); }}",
            lambda x: np.exp(-x),
        ),
        ("f", "{template} f(T x) {{ return x < 1 ? x : f(x - 1); }}", lambda x: x % 1),
        ("j0", "\\\n" * 9 + "{template} j\\\n0(T x) {{ return j0(x); }}", special.j0),
    ],
    ids=["itself", "a helper", "recursion", "continued lines"],
)
def test_a_function_may_call_cudas_of_the_same_name(name, source, expected, nvrtc):
    op = jaxops.elementwise(source.format(template="template <class T> __device__ T"), name)
    x = jnp.array([0.5, 1.25, 3.75])
    np.testing.assert_allclose(op(x), expected(np.float64(x)), 1e-5)


def norm(activation, of_statistic=jnp.positive):
    return lambda x, w: activation(x * w) * lax.rsqrt(of_statistic((x * x).mean(-1, keepdims=True)))


def test_it_joins_a_norm_both_ways():
    report = jaxops.explain(jaxops.fuse(norm(softsign)), abstract(2048, 1024), abstract(1024))
    assert (len(report.forward), len(report.backward)) == (1, 1)
    assert "softsign" in report.forward[0].operations


LAYERS = {
    "a norm": norm(softsign),
    "no reference": norm(j0, j0),
    "a derivative that is XLA's": norm(length),
    "on a column's statistic": lambda x, w: x * j0(x.mean(0) * w),
}


@pytest.mark.emulated
@pytest.mark.parametrize("name", LAYERS)
def test_under_fuse_it_gives_the_same(name):
    assert_same(LAYERS[name], uniform(8, 24, high=1), uniform(24))


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize("name", LAYERS)
def test_under_fuse_it_has_the_same_second_derivatives(name):
    def twice(f):
        return with_gradients(lambda *args: with_gradients(f)(*args)[1])

    assert_same(LAYERS[name], uniform(8, 24, high=1), uniform(24), under=twice, tolerance=2e-4)


def test_fuse_never_puts_the_reference_in_its_place():
    assert hlo.kernels(jaxops.fuse(softsign), abstract(8)) == ["jaxops_fused"]
    assert hlo.kernels(jaxops.fuse(lambda x: j0(x[:, ::3].T)), abstract(8, 9))


def test_fuse_runs_the_reference_where_that_is_asked_for():
    def by_reference(x):
        return softsign(x, implementation="xla")

    with_rule = jax.custom_jvp(by_reference)
    with_rule.defjvps(lambda t, y, x: t)
    for f in by_reference, with_rule:
        assert hlo.kernels(jaxops.fuse(lambda x, f=f: f(x) + 1), abstract(8)) == []


def test_a_compile_error_is_at_the_users_line_and_harms_nothing_else(nvrtc):
    with pytest.raises(ValueError, match=r'(?s)f\(3\): error: identifier "abz".*return abz\(x\)'):
        hlo.lower(returning("abz(x)", before="// One.\n// Two."), abstract(8))
    assert hlo.kernels(returning("fabs(x)"), abstract(8)) == ["jaxops_f"]


@pytest.mark.parametrize(
    ("parameters", "counts"),
    [("T x", [1]), ("const T& x,\n T /* , */ y", [2]), ("T x, T y = T(1)", [1, 2])],
)
def test_the_number_of_operands_is_the_sources(parameters, counts, nvrtc):
    op = returning("x", parameters, before="// f(a, b, c)")
    for count in range(4):
        if count in counts:
            assert hlo.kernels(op, *[abstract(8)] * count) == ["jaxops_f"]
        else:
            with pytest.raises((TypeError, ValueError), match=r"the source takes|no instance of"):
                hlo.lower(op, *[abstract(8)] * count)


def differentiating(**formulas):
    return jax.make_jaxpr(jax.grad(returning("x", **formulas)))(1.0)


def by_xla(**formulas):
    return returning("x", **formulas)(np.ones((2, 3)), implementation="xla")


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda: jaxops.elementwise("softsign", SOFTSIGN), "The source comes first"),
        (lambda: jaxops.elementwise(SOFTSIGN, "soft_sign"), "does not define soft_sign"),
        (lambda: jaxops.elementwise(SOFTSIGN, "fabs"), "does not define fabs"),
        (lambda: jaxops.elementwise(SOFTSIGN.encode(), "softsign"), "in a str"),
        (lambda: returning("x", partials=(jnp.cos,)), "one function of all the operands"),
        (lambda: softsign([1.0]), "operand 1 must be an array"),
        (lambda: softsign(1j), "complex"),
        (by_xla, "Pass reference="),
        (lambda: by_xla(reference=np.tanh), "use jax.numpy"),
        (lambda: by_xla(reference=lambda x, y: x), "must take each operand"),
        (lambda: by_xla(reference=lambda x: x.sum(0)), "for each element"),
        (lambda: by_xla(reference=jnp.linalg.norm), "jnp.vectorize"),
        (differentiating, "Pass partials="),
        (lambda: differentiating(partials=jnp.cos), r"Write one as \(dx,\)"),
        (lambda: differentiating(partials=lambda x: (x, x)), "a tuple of 1"),
    ],
)
def test_a_mistake_gets_its_remedy(mistake, remedy):
    with pytest.raises(Exception, match=f"(?s)jaxops.elementwise.*{remedy}"):
        mistake()


def test_explain_and_lowering_need_neither_a_reference_nor_a_derivative():
    report = jaxops.explain(returning("x"), abstract(8))
    assert report.forward[0].operations == ("f",)
    assert "it has no derivative" in report.no_gradient
