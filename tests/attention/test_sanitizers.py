"""The kernels' own source on the CPU, under AddressSanitizer and UBSan, and through NVRTC."""

import pytest

from jaxops.cuda import runtime
from tests.attention import kinds
from tests.engine import standalone

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("emulated_cpu")]


@pytest.mark.parametrize("case", kinds.CASES, ids=lambda case: case[0])
def test_every_kind_stays_in_bounds(case, way, tmp_path):
    launches = kinds.launches(case, way)
    assert len(launches) >= 3
    for launch in launches:
        standalone.replay(launch, tmp_path)


@pytest.mark.parametrize(
    ("right", "wrong", "symptom"),
    [
        ("at >= To::kLength", "at > To::kLength", "heap-buffer-overflow"),
        ("products.template await_but<0>(x);", "", "assert"),
        ("pipeline.copier.await(pipeline.turn);", "", "assert|exited"),
    ],
    ids=["a row too many", "no wait for a product", "no wait for a copy"],
)
def test_a_planted_fault_is_caught(right, wrong, symptom, tmp_path):
    launch, *_ = kinds.launches(("plain", {"queries": 70}), "wgmma")
    source = launch.attributes["source"]
    assert right in source, (
        "lib/attention has changed: plant the fault in what took this one's place"
    )
    edited = launch.attributes | {"source": source.replace(right, wrong)}
    with pytest.raises(AssertionError, match=symptom):
        standalone.replay(launch._replace(attributes=edited), tmp_path)


@pytest.mark.unsampled
@pytest.mark.parametrize(
    ("way", "capability"),
    [("wgmma", 90), ("wgmma", 100), ("any card", 75)]
    + [("mma.sync", n) for n in (80, 89, 100, 120)],
)
def test_the_kernels_compile_for_each_card(way, capability, nvrtc):
    """Under CUDA 12 if it is installed, since newer compilers accept more."""
    if older := runtime.nvrtc_from_wheel(12):
        nvrtc.use_nvrtc(str(older))
    for case in kinds.CASES[:3:2]:
        for launch in kinds.launches(case, way):
            cubin = nvrtc.compile(launch.attributes["source"], capability, True)
            assert f".text.{launch.attributes['name']}\0".encode() in cubin
