"""The kernels' own source on hard indices under AddressSanitizer and UBSan, and through NVRTC."""

import jax
import numpy as np
import pytest

from jaxops.cuda import runtime, scatter
from jaxops.cuda.layout import Layout
from tests.engine import standalone
from tests.indexing import kinds

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("emulated_cpu")]


@pytest.mark.parametrize("name", kinds.CASES)
def test_every_kind_stays_in_bounds(name, tmp_path):
    launches = kinds.launches(name)
    assert len(launches) >= 3
    for launch in launches:
        standalone.replay(launch, tmp_path, aligned=len(name) % 3 > 0)


def test_offsets_and_keys_of_64_bits(tmp_path, monkeypatch):
    usual = kinds.launches("messages")
    for name in "key_type", "place_type":
        monkeypatch.setattr(scatter, name, lambda _: np.dtype("int64"))
    monkeypatch.setattr(Layout, "index_bits", 64)
    with jax.enable_x64(True):
        wide = [x for x in kinds.launches("messages") if x.aliases]
    for launch, expected in zip(wide, (x for x in usual if x.aliases), strict=True):
        assert "Index = u64" in launch.attributes["source"]
        np.testing.assert_array_equal(launch.results[0], expected.results[0])
        standalone.replay(launch, tmp_path)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [(": Length - 1;", ": Length;"), ("if (key == kNowhere) return;", "")],
    ids=["a row too many", "nothing dropped"],
)
def test_a_planted_fault_is_caught(right, wrong, tmp_path):
    launch = [x for x in kinds.launches("an odd width") if right in x.attributes["source"]][-1]
    edited = launch.attributes | {"source": launch.attributes["source"].replace(right, wrong)}
    with pytest.raises(standalone.SanitizerError):
        standalone.replay(launch._replace(attributes=edited), tmp_path)


@pytest.mark.parametrize("capability", [75, 90, 120])
def test_the_kernels_compile_for_each_card(capability, nvrtc):
    """Under CUDA 12 if it is installed, since newer compilers accept more."""
    if older := runtime.nvrtc_from_wheel(12):
        nvrtc.use_nvrtc(str(older))
    for name in "messages", "a normalised gather", "a clamped addition":
        for launch in kinds.launches(name):
            cubin = nvrtc.compile(launch.attributes["source"], capability, True)
            assert f".text.{launch.attributes['name']}\0".encode() in cubin
