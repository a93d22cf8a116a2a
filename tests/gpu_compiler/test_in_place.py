"""XLA would have a kernel write straight into the array that it reads a slice of."""

import pytest

from tests.engine.test_slices import THROUGH_BITCASTS, in_place
from tests.gpu_compiler.compiler import array, compile_for_gpu, kernels

pytestmark = [pytest.mark.slow, pytest.mark.unsampled]

ROWS, WIDTH = 4096, 1024


@pytest.mark.parametrize("name", THROUGH_BITCASTS)
def test_a_result_never_takes_the_place_of_its_operand_through_a_bitcast(name):
    compiled = compile_for_gpu(in_place(name), array(3, ROWS, WIDTH), donate_argnums=0)
    assert kernels(compiled) == ["jaxops_fused"]
    assert compiled.memory_analysis().temp_size_in_bytes >= 2 * ROWS * WIDTH
