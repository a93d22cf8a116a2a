"""Every kind of kernel: a few small cases that between them take each path that a plan can select.

The set is drawn from the planner as it is, so it follows any tuning. To list it, run
`python -m tests.engine.kinds`.
"""

import collections
import dataclasses
import functools
import itertools
import random
import types
from math import log2, prod

import numpy as np

from jaxops.cuda import plan
from jaxops.cuda.layout import THREADS
from jaxops.ir.domain import dims_of, size_along
from jaxops.ir.types import BF16, F16, F32, F64, U2, U4, U8, bits
from tests.engine.cases import Case

DTYPES = F32, F32, BF16, F16, F64, np.dtype("int8")
MASKS = U2, U4, U8
COSTS = 1, 1, 8, 60, 300, 900, 2000
SMALL = 2**17  # Elements. Any sum of that many is exact.

LESS_THAN_A_VECTOR = [
    Case((1,), BF16, inputs=((),), outputs=((),), reads_mask=U4, writes_mask=U2),
    Case((2, 3), BF16, inputs=((), (0,)), outputs=((),), writes_mask=U2),
    Case((3,), BF16, inputs=((),), outputs=((), (0,)), reads_mask=U2),
]

# With this many sums, their conclusions are called and not inlined.
MANY_SUMS = [
    Case((300, 70), F32, ((), *[(0,)] * 7), ((), *[(0,), (1,)] * 5), large=large)
    for large in (False, True)
]

# Tests take the set in this many shares, so that collecting them need not sweep the planner.
SHARES = range(6)


def draw(rng, most):
    """A random case of up to `most` elements, which the real planner serves."""
    rank = rng.choice([1, 2, 2, 2, 3, 3, 4, 5])
    room, space = most ** rng.uniform(0.6, 1), []
    for remaining in range(rank, 0, -1):
        extent = max(int(room ** (rng.random() if remaining > 1 else 1)), 2)
        multiple = rng.choice([1, 1, 2, 4, 16])
        space.append(extent // multiple * multiple or extent)
        room = max(room / space[-1], 1)
    rng.shuffle(space)

    def axes(at_least):
        return tuple(sorted(rng.sample(range(rank), rng.randint(at_least, rank))))

    inputs = [()] * rng.choice([0, 1, 1, 1]) + [axes(0) for _ in range(rng.randint(1, 3))]
    inputs *= 1 + (rng.random() < 0.1) * (20 // len(inputs))
    sums = [axes(1) for _ in range(rng.choice([0, 0, 1, 1, 2, 3]))]
    return Case(
        tuple(space),
        rng.choice(DTYPES),
        tuple(inputs),
        ((),) * (rng.choice([0, 1, 1]) if sums else 1) + tuple(sums),
        reads_mask=rng.choice([None, *MASKS]),
        writes_mask=None if sums else rng.choice([None, *MASKS]),
        position_axis=rng.choice([None, rng.randrange(rank)]),
        reducer=["sum", "sum", "max", "min"][sum(space) // 2 % 4],
        cost=rng.choice(COSTS),
        has_fast_path=rng.random() < 0.25,
    )


def spec_of(chosen):
    """What a template does not have is 0."""
    missing = dict.fromkeys(["near_dims", "shared_dims", "stack_dims", "run_dims"], 0)
    return types.SimpleNamespace(**missing | chosen.spec)


def spec_features(chosen, layout):
    """Each member, with its value reduced to what the templates can tell apart."""
    for name, value in chosen.spec.items():
        if name.endswith("_dims"):
            last = layout.inner(layout.rank - 1)
            value = {layout.every: "all", last: "last", 0: "none"}.get(value, "some")
        elif name == "threads":
            value = "usual" if value == THREADS else "other"
        elif name != "width" and isinstance(value, int) and value > 1:
            value = "several"
        yield name, value


@functools.cache
def features(case):
    """The paths through lib/kernels that a case takes."""
    layout, chosen, index_bits = case.planned
    spec = spec_of(chosen)
    ending = "cut short" if layout.size % spec.width else "whole"

    def access(along):
        within = along & spec.vector_dims
        kind = "contiguous" if within == spec.vector_dims else "gathered" if within else "uniform"
        return kind, "full" if along == layout.every else "broadcast" if along else "scalar"

    found = {*itertools.combinations(spec_features(chosen, layout), 2)}
    found.add(("index", index_bits, ending, "fixed", spec.fixed))
    found.add(
        (
            "has_fast_path",
            case.has_fast_path,
            "in several vectors",
            spec.vectors > 1,
            spec.width >= 4,
        )
    )
    for dtype, along in layout.inputs:
        found.add(("reads", access(along), ending))
        found.add(("reads", access(along), "index", index_bits))
        if spec.vectors > 1:
            differing = spec.stack_dims or ~spec.shared_dims
            found.add(("reads", access(along), "once for all vectors", not along & differing))
        found.add(("reads", dtype.name, "in vectors", spec.width > 1))
        if spec.run_dims:
            found.add(("reads", access(along), "along the run", bool(along & spec.run_dims)))
        if spec.near_dims and access(along)[0] == "gathered":
            near, far = spec.near_dims, layout.every & ~spec.near_dims
            found.add(("gathers", bool(along & near), bool(along & far), bool(far)))
    for verb, mask in ("reads", case.reads_mask), ("writes", case.writes_mask):
        if mask is not None:
            found.add((verb, "mask", bits(mask), ending))
            found.add((verb, "mask", bits(mask), "vector bits", min(bits(mask) * spec.width, 64)))
    if case.position_axis is not None:
        found.add(("position", access(layout.merged(1 << case.position_axis))[0], ending))
    if len(layout.sums) < len(layout.outputs):
        found.add(("writes", ending, "in several vectors", spec.vectors > 1))
    if layout.sums:
        found.update(_sum_features(layout, chosen, index_bits))
        found.add((case.reducer, "two launches", any(chosen.scratch), ending))
    else:
        found.add(("blocks", layout.size > THREADS * spec.width * spec.vectors, ending))
    return frozenset((chosen.template, *feature) for feature in found)


def boxes(layout, chosen):
    """The layer, the tile, the grid and the shares of a plan, from `Tiling` in tiling.cuh."""
    rank, extents = layout.rank, chosen.geometry[::3]  # A Divisor begins with its extent.
    return *(extents[k * rank : (k + 1) * rank] for k in (1, 2, 3)), chosen.geometry[
        3 * (4 * rank + 1)
    ]


def _sum_features(layout, chosen, index_bits):
    spec, rank = spec_of(chosen), layout.rank
    layer, tile, grid, shares = boxes(layout, chosen)
    stack = spec.stack_dims
    cut_dims = dims_of(d for d, n in enumerate(tile) if layout.extents[d] % n)
    yield "shares", shares > 1, "steps", size_along(grid, spec.run_dims) > shares
    yield "threads without a seat", prod(layer) < spec.threads * spec.width
    yield (
        "overhangs",
        min((cut_dims & ~stack).bit_count(), 2),
        "along the stack",
        bool(cut_dims & stack),
    )
    if cut_dims & stack:
        yield "cut stack", "fixed", spec.fixed, "is the run", bool(stack & spec.run_dims)
        yield "cut stack", "staged", spec.staged, "ragged", spec.ragged
    yield "different sums", min(len({total.along for total in layout.sums}), 2)
    yield "sums in two launches", tuple(sorted({size > 0 for size in chosen.scratch}))
    for (dtype, along), scratch in zip(layout.sums, chosen.scratch, strict=True):
        size = size_along(layout.extents, along)
        folds = spec.vector_dims == layout.inner(rank - 1) and not along & spec.vector_dims
        yield "sum", "folds", folds and spec.width > 1, "two launches", scratch > 0
        yield "sum", dtype.name, "two launches", scratch > 0
        yield "sum", "index", index_bits, "two launches", scratch > 0
        yield "sum", "batches", size_along(tile, along) > spec.threads
        if along & stack:
            inside_layer = bool(spec.layer_dims & stack - 1)
            yield "sum keeps the stack", "inside the layer", inside_layer, "folds", folds
            yield "sum keeps the stack", "cut", bool(cut_dims & stack), "ragged", spec.ragged
        if scratch:
            elements = "one" if size == 1 else "few" if size <= plan.FINISH_THREADS else "many"
            yield "finish", elements, "many parts", scratch > plan.FINISH_BATCH * size


@functools.cache
def sweep():
    """Each feature that the real planner chooses, at any size, with the cases that have it."""
    rng, witnesses = random.Random(0), collections.defaultdict(list)
    for size_bits in [12, 14, 16, 19, 23, 26, 30, 37] * 200:
        case = draw(rng, 2**size_bits)
        for feature in sorted(features(case), key=repr):
            witnesses[feature].append(case)
    return dict(witnesses)


def miniature(rng, case):
    """A small case like this one. Extents keep their remainders, which decide how vectors fit."""
    space, most = list(case.space), SMALL / 2 ** rng.uniform(0, 5)
    while prod(space) > most:
        (d,) = rng.choices(range(len(space)), [log2(n - 1) for n in space])
        space[d] = space[d] // 32 * 16 + space[d] % 16 if space[d] >= 32 else max(space[d] // 2, 2)
    return _small_like(case, dataclasses.replace(case, space=tuple(space)))


def relative(rng, case):
    """A small case of another shape, for a feature that shrinking this one loses."""
    return _small_like(
        case, dataclasses.replace(draw(rng, SMALL), dtype=case.dtype, cost=case.cost)
    )


def _small_like(case, small):
    layout, _, _ = case.planned
    wide = layout.index_bits == 64
    return dataclasses.replace(small, tiny_gpu=True, wide_index=wide, large=layout.is_specialised)


@functools.cache
def kinds():
    rng, candidates = random.Random(0), {}
    for feature, witnesses in sweep().items():
        small = [case for case in witnesses if prod(case.space) <= SMALL]
        shrunk = (miniature(rng, rng.choice(witnesses)) for _ in range(300))
        fresh = (relative(rng, rng.choice(witnesses)) for _ in range(300))
        tried = itertools.chain(shrunk, fresh)
        found = small or itertools.islice((c for c in tried if feature in features(c)), 1)
        candidates.update(dict.fromkeys(found))

    # Greedily, the fewest that have every feature, and the smaller of any two that are as good.
    offers = sorted(candidates, key=lambda case: prod(case.space))
    offers = {case: features(case) for case in offers}
    missing, chosen = sweep().keys() & frozenset().union(*offers.values()), []
    while missing:
        chosen.append(max(offers, key=lambda case: len(offers[case] & missing)))
        missing -= offers[chosen[-1]]
    return chosen + LESS_THAN_A_VECTOR + MANY_SUMS


def share(number):
    return kinds()[number :: len(SHARES)]


if __name__ == "__main__":
    print(*kinds(), sep="\n")
