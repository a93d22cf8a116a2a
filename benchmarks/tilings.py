"""Times tilings of kernels with sums, and fits the weights of jaxops/cuda/reduce.py to the times.

python -m benchmarks.tilings time   # on an H200; writes benchmarks/tilings.jsonl
python -m benchmarks.tilings fit    # needs no GPU; rewrites the weights
"""

import argparse
import itertools
import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.cuda import call, plan, reduce
from jaxops.cuda.device import H200
from jaxops.cuda.layout import Array, Layout
from jaxops.cuda.program import Program
from jaxops.cuda.tiling import Tiling, tilings
from jaxops.ir.graph import Graph
from jaxops.jaxpr import flat
from jaxops.lowering.primitive import PRIMITIVES
from jaxops.passes import stages

DATA = Path(__file__).with_suffix(".jsonl")
KERNELS, LIKELY, OTHERS = 108, 8, 8  # Of each kernel's tilings, those that rank first, and others.

FUNCTIONS: list[Callable[..., Any]] = [
    jaxops.add,
    jaxops.maximum,
    jaxops.pow,
    lambda x, y: jaxops.clip(x, y, 1.5),
    jaxops.fuse(lambda x, y: jnp.tanh(jaxops.add(x, y)) * x),
]


class Kernel(NamedTuple):
    cost: int
    tilings: list[Tiling]
    times: list[float]


def _shapes(rng: random.Random) -> list[tuple[int, ...]]:
    """An array and a broadcast one. Sometimes both are broadcast."""
    rank, size = rng.choice([2, 2, 3, 3, 4]), 2 ** rng.choice([20, 22, 23, 25, 26, 26, 26, 26])
    cuts = [0, *sorted(rng.random() for _ in range(rank - 1)), 1]
    extents = [max(round(size ** (b - a)), 2) for a, b in itertools.pairwise(cuts)]
    extents = [n // (multiple := rng.choice([1, 8, 32])) * multiple or n for n in extents]
    dropped = rng.sample(range(rank), rng.randint(1, rank))
    others = [d for d in range(rank) if d not in dropped and rng.random() < 0.15]
    return [
        tuple(1 if d in gone else n for d, n in enumerate(extents)) for gone in (others, dropped)
    ]


def _graphs(rng: random.Random) -> Iterator[Graph]:
    """The backward kernels of random broadcasts."""
    while True:
        function, dtype = rng.choice(FUNCTIONS), rng.choice(["float32", "bfloat16"])
        operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in _shapes(rng)]
        result, pullback = jax.eval_shape(partial(jax.vjp, function), *operands)
        for each in flat.flatten(jax.make_jaxpr(lambda f, g: f(g))(pullback, result)).equations:
            if each.eqn.primitive in PRIMITIVES:
                graph = each.params["fusion"].graph([var.aval for var in each.inputs])
                _, split = stages.split(graph, graph.space, H200)
                yield from (x.graph for x in split if x.domain and x.domain.reduced)


def _candidates(rng: random.Random, layout: Layout, cost: int) -> list[Tiling]:
    ranked = partial(sorted, key=partial(reduce.time, cost=cost, device=H200))
    every = ranked(
        reduce.in_waves(each, 4, H200) for each in tilings(layout, *plan.limits(layout, cost, H200))
    )
    likely = [
        ranked(reduce.in_waves(each, n, H200) for n in reduce.WAVES)[0] for each in every[:LIKELY]
    ]
    others = [
        reduce.in_waves(rng.choice(every[:60]), rng.choice(reduce.WAVES), H200)
        for _ in range(OTHERS)
    ]
    return list({_row(each): each for each in likely + others}.values())


def _row(tiling: Tiling) -> tuple[Any, ...]:
    return tiling.layer, tiling.width, tiling.vectors, tiling.stack, tiling.jobs


def measure(path: Path) -> None:
    from benchmarks.stopwatch import StopwatchWithArrays  # It needs a GPU.

    rng, kernels, calls = random.Random(0), [], []
    for graph in itertools.islice(_graphs(rng), KERNELS):
        program = Program(graph, layout := Layout.of(graph))
        kernels.append((layout, graph.cost, chosen := _candidates(rng, layout, graph.cost)))
        plans = (reduce.plan_of(each, graph.cost) for each in chosen)
        calls += [call.describe_plan("jaxops_timed", program, each) for each in plans]

    times = StopwatchWithArrays().times(calls)
    with path.open("w") as file:
        for layout, cost, chosen in kernels:
            arrays = [
                [(x.dtype.name, x.along) for x in xs] for xs in (layout.inputs, layout.outputs)
            ]
            rows = [
                (*_row(each), round(us, 1)) for each, us in zip(chosen, times, strict=False) if us
            ]
            record = [layout.extents, *arrays, cost, rows]
            print(json.dumps(record, separators=(",", ":")), file=file, flush=True)


def load(path: Path = DATA) -> list[Kernel]:
    kernels = []
    for extents, *arrays, cost, rows in map(json.loads, path.read_text().splitlines()):
        inputs, outputs = (tuple(Array(jnp.dtype(t), along) for t, along in xs) for xs in arrays)
        layout = Layout(tuple(extents), inputs, outputs)
        each = [Tiling(layout, tuple(layer), *rest).in_jobs(jobs) for layer, *rest, jobs, _ in rows]
        kernels.append(Kernel(cost, each, [row[-1] for row in rows]))
    return kernels


def errors(kernels: Sequence[Kernel]) -> np.ndarray:
    """In the logarithm. Only the ranking matters, so half of a kernel's mean error is excused."""
    each = [
        np.log([reduce.time(x, cost, H200) for x in xs]) - np.log(us) for cost, xs, us in kernels
    ]
    return np.concatenate([error - 0.5 * error.mean() for error in each])


def regret(kernels: Sequence[Kernel]) -> float:
    """The time of the tiling that the estimate ranks first, over the best, as a geometric mean."""
    return geometric_mean(
        us[np.argmin([reduce.time(x, cost, H200) for x in xs])] / min(us)
        for cost, xs, us in kernels
    )


def fit(path: Path) -> None:
    from scipy.optimize import least_squares

    kernels, source = load(path), Path(reduce.__file__)
    names = [
        name for name, value in vars(reduce).items() if name.isupper() and type(value) is float
    ]
    start = np.array([getattr(reduce, name) for name in names])

    def with_weights(steps: np.ndarray) -> Any:
        return mock.patch.multiple(reduce, **dict(zip(names, start * np.exp(steps), strict=True)))

    def residuals(steps: np.ndarray) -> np.ndarray:
        with with_weights(
            steps
        ):  # The second part keeps a weight that the data cannot tell in place.
            return np.concatenate([errors(kernels), 0.5 * steps])

    print(f"before: the choice takes {regret(kernels):.3f} times the best")
    steps = least_squares(residuals, np.zeros(len(names)), max_nfev=6).x
    with with_weights(steps):
        print(f"after: {regret(kernels):.3f}")
    text = source.read_text()
    for name, value in zip(names, start * np.exp(steps), strict=True):
        text = re.sub(rf"(?m)^{name} = \S+", f"{name} = {float(f'{value:.2g}')}", text)
    source.write_text(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tilings", description=__doc__)
    parser.add_argument("action", choices=["time", "fit"])
    parser.add_argument("--data", type=Path, default=DATA)
    options = parser.parse_args()
    (measure if options.action == "time" else fit)(options.data)
