"""What the kernels take for granted of a plan."""

import random
from math import prod

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops.cuda.layout import Layout
from jaxops.ir.domain import ceil_div, size_along
from jaxops.ir.types import BF16, F32, bits
from tests import hlo
from tests.engine import kinds
from tests.engine.cases import Case
from tests.work import lines_run

MOST_BLOCKS = 2**31 - 1  # CUDA's limit on a grid.


def planned(case):
    return case.planned[:2]


@pytest.fixture(scope="module")
def plans():
    rng = random.Random(2)
    return [planned(kinds.draw(rng, 2**size_bits)) for size_bits in [4, 10, 20, 30, 37] * 150]


@pytest.mark.parametrize("width", [32, 64])
def test_a_divisor_divides_everything_below_half_of_the_range(width):
    layout, limit = Layout((2 ** (width - 2),), (), ()), 2 ** (width - 1)
    assert layout.index_bits == width
    rng = random.Random(0)
    extents = [*range(1, 300), *(2**k + d for k in range(2, width - 1) for d in (-1, 0, 1))]
    for extent in [*extents, *(rng.randrange(1, limit) for _ in range(300))]:
        _, multiplier, shift = layout.divisors([extent])
        assert multiplier < 2**width and shift < width
        last = (limit - 1) // extent * extent
        for n in 0, extent - 1, extent, last - 1, last, limit - 1, rng.randrange(limit):
            assert ((n * multiplier >> width) + n) % 2**width >> shift == n // extent


def test_a_vector_stays_within_its_dimensions(plans):
    for layout, chosen in plans:
        width, dims = kinds.spec_of(chosen).width, kinds.spec_of(chosen).vector_dims
        assert width.bit_count() == 1
        assert dims in map(layout.inner, range(layout.rank))
        assert dims == layout.every or size_along(layout.extents, dims) % width == 0


def test_a_map_covers_its_space_in_whole_bytes(plans):
    for layout, chosen in (pair for pair in plans if not pair[0].sums):
        spec, ((blocks, threads),) = kinds.spec_of(chosen), chosen.grids
        block = threads * spec.vectors * spec.width
        assert layout.size <= blocks * block < layout.size + 2 * block
        assert all(spec.width * bits(output.dtype) % 8 == 0 for output in layout.outputs)


def test_tiles_fit_a_block_cover_the_space_and_begin_at_whole_vectors(plans):
    for layout, chosen in (pair for pair in plans if pair[0].sums):
        spec, (layer, tile, grid, _) = kinds.spec_of(chosen), kinds.boxes(layout, chosen)
        assert chosen.grids[0].threads == spec.threads in range(32, 1025, 32)
        assert prod(layer) <= spec.threads * spec.width
        assert prod(tile) == prod(layer) * spec.vectors
        assert grid == tuple(map(ceil_div, layout.extents, tile))
        for d in (d for d in range(layout.rank) if layer[d] < layout.extents[d]):
            assert layer[d] * prod(layout.extents[d + 1 :]) % spec.width == 0


def test_small_arrays_share_kernels_and_large_ones_have_their_own():
    def sources(rows):
        cases = (Case((rows + 8 * k, 96), F32, ((), (0,)), ((), (0,))) for k in range(3))
        return {case.launch.attributes["source"] for case in cases}

    assert len(sources(2**15 + 8)) == 1
    assert len(sources(2**18)) == 3


def test_launches_and_scratch_space_are_within_limits(plans):
    for layout, chosen in plans:
        assert 0 < chosen.grids[0].blocks <= MOST_BLOCKS
        assert all(size < 2 ** (layout.index_bits - 1) for size in chosen.scratch)
        assert any(chosen.scratch) == any(grid.blocks for grid in chosen.grids[1:])


@pytest.mark.parametrize(("size", "width"), [(2**30, 32), (2**31, 64), (2**32 + 1, 64)])
def test_the_index_widens_before_it_could_overflow(size, width):
    source = Case((size,), BF16, ((),), ((),)).launch.attributes["source"]
    assert f"using Index = u{width};" in source


@pytest.mark.slow
@pytest.mark.unsampled
@pytest.mark.parametrize("space", [(2,) * 24, (3,) * 16, (7, 6) * 5, (16,) * 10], ids=len)
def test_a_high_rank_is_planned_quickly(space):
    even, odd = (tuple(range(first, len(space), 2)) for first in (0, 1))
    case = Case(space, BF16, ((), even, odd), ((), even, odd))
    assert lines_run(lambda: planned(case)) < 6_000_000  # Under a second.
    layout, _ = planned(case)
    assert layout.rank == len(space)


def test_dimensions_that_no_array_tells_apart_are_merged():
    layout, _ = planned(Case((2, 3, 1, 4, 5), F32, ((), (0, 1)), ((),)))
    assert layout.extents == (6, 20)


def test_an_empty_space_launches_nothing():
    step = jax.value_and_grad(lambda x, y: jaxops.pow(x, y, implementation="cuda").sum(), (0, 1))
    assert hlo.kernels(step, jnp.ones((0, 3)), jnp.ones(3)) == []
    assert hlo.kernels(step, jnp.ones((1, 3)), jnp.ones(3)) != []
