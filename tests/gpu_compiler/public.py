"""Every public function of `jax.nn`, `jax.scipy.special` and `jax.scipy.stats`, on large arrays.

The first argument is large. The others, and a `loc` and a `scale`, are one row, as parameters are.
"""

import inspect
from functools import partial
from types import ModuleType

import jax
from jax.scipy import special, stats

ROWS, WIDTH = 4096, 1024


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, "int32")


X, ROW, LONG = floats(ROWS, WIDTH), floats(WIDTH), floats(ROWS * WIDTH // 4)


def of_arrays(function, *arguments, **static):
    return partial(function, **static), list(arguments)


# Those whose arguments are of another kind.
OTHERS = {
    "nn.one_hot": of_arrays(jax.nn.one_hot, integers(ROWS), num_classes=WIDTH),
    "nn.dot_product_attention": of_arrays(
        jax.nn.dot_product_attention, *[floats(4, 512, 8, 64)] * 3
    ),
    "nn.scaled_dot_general": of_arrays(
        jax.nn.scaled_dot_general, X, X, dimension_numbers=(((1,), (1,)), ((), ()))
    ),
    "special.bessel_jn": of_arrays(special.bessel_jn, LONG, v=2, n_iter=10),
    "special.multigammaln": of_arrays(special.multigammaln, X, d=3),
    "special.polygamma": of_arrays(partial(special.polygamma, 1), X),
    "special.sph_harm_y": of_arrays(
        special.sph_harm_y, *[integers(LONG.size)] * 2, LONG, LONG, n_max=2
    ),
    "special.zeta": of_arrays(special.zeta, X, ROW),
    **{
        f"stats.{family}.{name}": of_arrays(getattr(getattr(stats, family), name), *arguments)
        for family, names, arguments in [
            ("dirichlet", ("pdf", "logpdf"), (X, floats(ROWS))),
            ("multinomial", ("pmf", "logpmf"), (integers(ROWS, WIDTH), integers(), ROW)),
            (
                "multivariate_normal",
                ("pdf", "logpdf"),
                (floats(2**16, 64), floats(64), floats(64, 64)),
            ),
        ]
        for name in names
    },
    # These take no array, or need a Blackwell card.
    **dict.fromkeys(["nn.get_scaled_dot_general_config", "special.bernoulli", "nn.scaled_matmul"]),
}


def functions(module, prefix):
    for name, value in vars(module).items():
        if isinstance(value, ModuleType) and module is stats:
            yield from functions(value, f"{prefix}.{name}")
        elif callable(value) and not name.startswith("_") and not inspect.isclass(value):
            yield f"{prefix}.{name}", value


def case(function):
    parameters = inspect.signature(function).parameters.values()
    names = [x.name for x in parameters if x.default is x.empty or x.name in ("loc", "scale")]
    return function, [X, *[ROW] * (len(names) - 1)]


EVERY = {
    **dict(functions(jax.nn, "nn")),
    **dict(functions(special, "special")),
    **dict(functions(stats, "stats")),
}
CASES = {name: found for name, f in EVERY.items() if (found := OTHERS.get(name, case(f)))}
