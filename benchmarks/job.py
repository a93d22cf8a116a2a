"""One measurement, as the parent process describes it to a worker."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from benchmarks.workload import Workload

# A result as it is saved: the job's labels, then its figures or its "failure".
Record = dict[str, Any]

# What a task returns once it has compiled and checked its job. It is called when the job has the
# machine to itself, and holds no large array until then.
Measure = Callable[[], Record]

# Each variant, with the library that `--libraries` knows it by and its heading in the tables.
VARIANTS = {
    "jaxops": ("jaxops", "jaxops"),
    "jaxops-xla": ("jaxops", 'implementation="xla"'),
    "fuse": ("jaxops", "jaxops under fuse"),
    "fuse-jnp": ("jaxops", "jax.numpy under fuse"),
    "xla": ("xla", "XLA"),
    "torch": ("torch", "torch.compile"),
}


class Kind(Enum):
    """The sorts of worker process, in the order that they run."""

    JAX = "JAX"
    TORCH = "PyTorch"
    COLD = "JAX, cold caches"
    LARGE = "JAX, whole GPU"
    LARGE_COLD = "JAX, whole GPU, cold caches"
    LARGE_TORCH = "PyTorch, whole GPU"

    @property
    def is_cold(self) -> bool:
        """Whether each job gets a new process."""
        return self in (Kind.COLD, Kind.LARGE_COLD)


@dataclass(frozen=True)
class Job:
    suite: str
    name: str
    dtype: str
    mode: str
    variant: str
    task: str
    """A `module.function` of this package, which takes the job and returns its `Measure`."""
    kind: Kind = Kind.JAX
    workload: Workload | None = None
    size: int = 0
    """How large a task without a workload makes its own."""
    patience: float = 1.0
    """Multiplies the time limit."""
    is_shrunk: bool = False

    def labels(self) -> Record:
        keys = ("suite", "name", "dtype", "mode", "variant")
        return {key: getattr(self, key) for key in keys}
