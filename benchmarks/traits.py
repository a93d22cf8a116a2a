"""An attention as a list of traits, by which a library with a fixed menu can do the same."""

from dataclasses import dataclass

from benchmarks.workload import Workload

CAP, WINDOW = 50, 1024


@dataclass
class Attention(Workload):
    traits: frozenset[str] = frozenset()  # With "own", no peer is told.

    @property
    def kernels_of_peers(self) -> list[str]:
        """The variants that can run it."""
        is_plain = self.traits <= {"causal"} and self.dtype != "float32"
        has_one_width = self.operands[0].shape[-1] == self.results[0].shape[-1]
        able = {
            "cudnn": is_plain,
            "flex": "own" not in self.traits,
            "flash": is_plain and has_one_width,
        }
        return [name for name, can in able.items() if can]
