"""The kernels' own source on the CPU, under AddressSanitizer and UBSan."""

import pytest

from jaxops.ir.types import F32
from tests.engine import kinds, loop_kinds, row_kinds, standalone, view_kinds
from tests.engine.cases import Case, edited

pytestmark = pytest.mark.slow

TAIL = Case((1027,), F32, inputs=((),), outputs=((),))
TWO_LAUNCHES = Case((20_000, 12), F32, inputs=((),), outputs=((0,),), tiny_gpu=True)
OVERFLOW, WRONG = "heap-buffer-overflow", "Arrays are not equal"


@pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("share", kinds.SHARES)
def test_every_kind_stays_in_bounds_and_is_right(share, aligned, tmp_path):
    for case in kinds.share(share):
        standalone.check(case, tmp_path, aligned=aligned)


@pytest.mark.parametrize("number", range(len(row_kinds.EVERY)))
def test_every_kind_of_row_stays_in_bounds_and_is_right(number, tmp_path):
    standalone.check(row_kinds.EVERY[number], tmp_path, aligned=number % 3 != 2)


def check_program(of_kind, seed, folder):
    cases = of_kind.of_program(seed)
    assert cases
    for case in cases:
        standalone.check(case, folder, aligned=seed % 3 != 2)


@pytest.mark.parametrize("seed", view_kinds.SEEDS)
def test_the_views_of_a_random_program_stay_in_bounds(seed, tmp_path):
    check_program(view_kinds, seed, tmp_path)


@pytest.mark.parametrize("seed", loop_kinds.SEEDS)
def test_the_loops_of_a_random_program_stay_in_bounds(seed, tmp_path):
    check_program(loop_kinds, seed, tmp_path)


@pytest.mark.parametrize("number", range(6))
def test_loops_of_small_arrays_stay_in_bounds(number, tmp_path):
    standalone.check(loop_kinds.of_small_arrays()[number], tmp_path, aligned=number % 3 > 0)


@pytest.mark.parametrize(
    ("case", "right", "wrong", "symptom"),
    [
        pytest.param(TAIL, "at < end &&", "at <= end &&", OVERFLOW, id="tail too long"),
        pytest.param(TAIL, "at < end &&", "at + 1 < end &&", WRONG, id="tail too short"),
        pytest.param(TWO_LAUNCHES, "p * step < top", "p * step <= top", OVERFLOW, id="tile"),
        pytest.param(
            TWO_LAUNCHES, "step >= length", "step + shares >= length", WRONG, id="run too short"
        ),
        pytest.param(TWO_LAUNCHES, " < parts", " <= parts", OVERFLOW, id="a part too many"),
    ],
)
def test_a_planted_off_by_one_is_caught(case, right, wrong, symptom, tmp_path):
    source = case.launch.attributes["source"]
    assert right in source, "lib/kernels has changed: plant the fault in what took this one's place"
    launch = edited(case.launch, source=source.replace(right, wrong))
    with pytest.raises(AssertionError, match=symptom):
        standalone.check(case, tmp_path, launch=launch)


@pytest.mark.parametrize("case", [TAIL, TWO_LAUNCHES], ids=["tail", "two launches"])
def test_the_same_cases_pass_with_nothing_planted(case, tmp_path):
    standalone.check(case, tmp_path)


def test_a_vector_load_from_a_misaligned_buffer_is_caught(tmp_path):
    source = "#undef JAXOPS_UNALIGNED\n" + TAIL.launch.attributes["source"]
    with pytest.raises(standalone.SanitizerError, match="misaligned address"):
        standalone.check(TAIL, tmp_path, aligned=False, launch=edited(TAIL.launch, source=source))
