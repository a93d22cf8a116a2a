"""The GPU that kernels are planned for."""

from collections.abc import Iterable
from math import log2
from typing import Any, NamedTuple

OLDEST, FIRST_WITH_MMA, FIRST_WITH_CLUSTERS = 75, 80, 90  # Compute capabilities.

# A multiprocessor's threads, and the KiB of shared memory that it can give one block, from the
# table of compute capabilities in NVIDIA's programming guide.
_SIZES = {
    75: (1024, 64),
    80: (2048, 163),
    87: (1536, 163),
    **dict.fromkeys([90, 100, 103], (2048, 227)),
}
_CONSUMER_SIZES = 1536, 99  # Those of sm_86, sm_89 and sm_120, and a modest guess for any other.


class Device(NamedTuple):
    """Only `capability` decides where a plan can run. The rest decide how fast it is there."""

    capability: int  # As in sm_90, or 0 if it may be any.
    multiprocessors: int
    threads: int  # Of a multiprocessor.
    shared_bytes: int  # Likewise.

    @classmethod
    def of(cls, capability: int, multiprocessors: int) -> "Device":
        threads, kibibytes = _SIZES.get(capability, _CONSUMER_SIZES)
        return cls(capability, multiprocessors, threads, 1024 * kibibytes)

    @property
    def has_clusters(self) -> bool:
        """Whether blocks can share memory in clusters."""
        return self.capability >= FIRST_WITH_CLUSTERS

    @property
    def clustered_multiprocessors(self) -> int:
        """Those that clusters of over two blocks can fill, since each lies in one group of them.
        On an H200 they are 120 of 132."""
        return self.multiprocessors * 10 // 11

    @property
    def resident_threads(self) -> int:
        """How many it runs at once, to the nearest power of two."""
        return 2 ** round(log2(self.multiprocessors * self.threads))

    def blocks_with(self, shared_bytes: int) -> int:
        """How many a multiprocessor has the shared memory for. CUDA adds 1 KiB to each."""
        return self.shared_bytes // (shared_bytes + 1024)


H200 = Device.of(90, 132)  # The planners' rules and weights come from timings on this card.
ANY_GPU = H200._replace(capability=0)


def common_to(devices: Iterable[Any]) -> Device:
    """One description for JAX's devices, of which a program may run on any.

    Where they differ, a plan uses only what the oldest has, and fills the largest: a block too many
    waits for its turn, but a block too few leaves a multiprocessor idle.
    """
    kinds = {(getattr(x, "compute_capability", ""), getattr(x, "core_count", 0)) for x in devices}
    cards = [
        Device.of(round(10 * float(version)), multiprocessors)
        for version, multiprocessors in sorted(kinds)
        if version.replace(".", "").isdigit()  # AMD's are names, and a CPU has none.
    ]
    if not (cards := [card for card in cards if card.capability >= OLDEST]):
        return ANY_GPU
    largest = max(cards, key=lambda card: card.multiprocessors)
    return largest._replace(capability=min(card.capability for card in cards))
