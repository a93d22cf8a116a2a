"""One measurement, as the parent process describes it to a worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.workload import Workload

# A result as it is saved: the job's labels, then its figures or its "failure".
Record = dict[str, Any]
LABELS = ("suite", "name", "dtype", "mode", "variant")

# What a task returns once it has compiled its job. It is called when the job has the machine to
# itself, and holds as little memory as it can until then.
Measure = Callable[[], Record]

# Each variant, with the library that `--libraries` knows it by and its heading in the tables.
VARIANTS = {
    "jaxops": ("jaxops", "jaxops"),
    "jaxops-xla": ("jaxops", '`implementation="xla"`'),
    "fuse": ("jaxops", "jaxops under `fuse`"),
    "fuse-jnp": ("jaxops", "`fuse`"),
    "xla": ("xla", "XLA"),
    "torch": ("torch", "`torch.compile`"),
    "cudnn": ("torch", "cuDNN"),
    "flex": ("torch", "FlexAttention"),
    "flash": ("torch", "FlashAttention-2"),
    "fuse-cudnn": ("jaxops", "`fuse` with cuDNN's attention"),
    "mma": ("jaxops", "`fuse` with `mma.sync`"),
}


@dataclass(frozen=True)
class Process:
    """How a worker is set up."""

    runner: str = "jax_runner"
    """The module that starts it. CUPTI takes one subscriber, so JAX and PyTorch never share one."""
    gpu_bytes: float = 9 * 2**30  # The memory that it needs, which decides how many share the GPU.
    is_profiled: bool = True  # Whether CUPTI is attached from the start, which slows every launch.
    is_cold: bool = False  # Whether each job gets a new process, with no cache of compiled code.


@dataclass(frozen=True)
class Method:
    task: str  # A `module:function` of this package, from the job to its `Measure`.
    process: Process = Process()
    patience: float = 1.0  # Multiplies the time limit.


_FOR_MODELS = Process(gpu_bytes=6 * 2**30, is_profiled=False, is_cold=True)

KERNEL_TIME = Method("jax_runner:kernel_time")
TORCH_KERNEL_TIME = Method("torch_runner:kernel_time", Process("torch_runner"))
WALL_TIME = Method("jax_runner:wall_time", Process(gpu_bytes=24 * 2**30, is_profiled=False))
ATTENTION_TIME = Method("jax_runner:attention_time", Process(gpu_bytes=6 * 2**30, is_cold=True), 2)
TORCH_ATTENTION_TIME = Method("torch_attention:kernel_time", Process("torch_runner", 7 * 2**30), 2)
RESIDUALS = Method("jax_runner:residuals")
TRAINING_TIME = Method("training:timed", _FOR_MODELS, patience=3)
FIRST_STEP_TIME = Method("training:first_step", _FOR_MODELS, patience=3)
TRAINING_ACCURACY = Method("training:accuracy", _FOR_MODELS, patience=3)


@dataclass(frozen=True)
class Job:
    workload: Any  # A `Workload`, or for the training methods a model's `Setup`.
    mode: str
    variant: str
    method: Method
    suite: str = ""
    order: int = 0  # Its place in its suite, by which the tables sort.

    def record(self) -> Record:
        """What is known of its result before it runs."""
        values = self.suite, self.workload.name, self.workload.dtype, self.mode, self.variant
        record: Record = dict(zip(LABELS, values, strict=True), order=self.order)
        if isinstance(self.workload, Workload):
            record["floor_bytes"] = self.workload.floor_bytes(self.mode)
        return record
