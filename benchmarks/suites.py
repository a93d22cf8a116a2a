"""Which workloads each suite measures, and in which libraries."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from benchmarks import blocks, layers, operators
from benchmarks.job import Job, Kind
from benchmarks.pool import WORKER_BYTES
from benchmarks.workload import Workload

FLOATS = ("float32", "bfloat16", "float16")
MAIN_FLOATS = FLOATS[:2]
FORWARD, STEP = ("forward",), ("step",)
JAX_LIBRARIES = ("jaxops", "xla")
ALL_LIBRARIES = (*JAX_LIBRARIES, "torch")
MODELS = ("GPT-2", "Qwen3", "DiT", "U-Net", "ResNet-50")  # Those of `models`, which imports JAX.
HELD_OUT = ("Gemma 2 in NNX", "BERT in Equinox")


def _timed(
    suite: str, workloads: Iterable[Workload], modes: Iterable[str], variants: Iterable[str]
) -> Iterator[Job]:
    for workload, mode, variant in product(workloads, modes, variants):
        dtypes = dict.fromkeys(x.dtype for x in (*workload.operands, workload.result))
        if variant == "torch":
            task, kind = "torch_runner.timed", Kind.TORCH
        else:
            # The check needs room for a reference beside the arguments and the results.
            fits = 3 * workload.floor_bytes(mode) < WORKER_BYTES
            task, kind = "jax_runner.timed", Kind.JAX if fits else Kind.LARGE
        yield Job(suite, workload.name, "+".join(dtypes), mode, variant, task, kind, workload)


def _probe(suite: str, task: str, workload: Workload, variant: str, kind: Kind = Kind.JAX) -> Job:
    dtype = workload.result.dtype
    return Job(suite, workload.name, dtype, task, variant, f"probes.{task}", kind, workload)


def _block(suite: str, workload: Workload, variants: Iterable[str]) -> Iterator[Job]:
    for job in _timed(suite, [workload], [workload.mode], variants):
        # The largest blocks are checked on a part of their rows, so all fit a worker's share.
        kind = Kind.JAX if job.kind is Kind.LARGE else job.kind
        yield replace(job, dtype=workload.operands[0].dtype, kind=kind)


def copy() -> Job:
    """The job that measures the bandwidth behind every floor."""
    return next(_timed("copy", [operators.copy()], FORWARD, ["xla"]))


def _operators() -> Iterator[Job]:
    for dtype in FLOATS:
        yield from _timed("operators", operators.table(dtype), FORWARD + STEP, ALL_LIBRARIES)
    yield from _timed("operators", [operators.float64_pow()], STEP, ALL_LIBRARIES)
    points = map(operators.points, ("float32", "bfloat16", "float64", "int32"))
    yield from _timed("operators", [operators.integer_pow(), *points], FORWARD, ALL_LIBRARIES)


def _data() -> Iterator[Job]:
    for dtype in FLOATS:
        yield from _timed("data", operators.awkward_data(dtype), FORWARD + STEP, ["jaxops"])


def _patterns() -> Iterator[Job]:
    return _timed("patterns", operators.patterns(), STEP, JAX_LIBRARIES)


def _sizes() -> Iterator[Job]:
    for exponent in range(10, 21, 2):
        yield from _timed("sizes", operators.sized(exponent, "float32"), FORWARD, JAX_LIBRARIES)
    for exponent in range(22, 31, 2):
        yield from _timed("sizes", operators.sized(exponent, "float32"), STEP, ["jaxops"])


def _compile() -> Iterator[Job]:
    for workload in *operators.one_of_each(2**20), blocks.with_a_users_operator("float32")[0]:
        yield _probe("compile", "first_call", workload, "jaxops", Kind.COLD)
    for name, task in ("50 shapes", "many_shapes"), ("50 large shapes", "many_large_shapes"):
        for variant in JAX_LIBRARIES:
            labels = ("compile", name, "float32", "many_shapes", variant)
            yield Job(*labels, f"probes.{task}", Kind.COLD, size=50)
    for workload in layers.layers("float32"):
        yield _probe("compile", "first_step", workload, "fuse", Kind.COLD)
    for workload in {x.name: x for dtype in MAIN_FLOATS for x in blocks.blocks(dtype)}.values():
        job = _probe("compile", "first_block", workload, "fuse-jnp", Kind.COLD)
        yield replace(job, dtype=workload.operands[0].dtype)
    for size in (100, 1000):
        labels = ("compile", f"{size} operations", "float32", "tracing", "fuse")
        yield Job(*labels, "probes.tracing", size=size)
    for workload, variant in product(operators.one_of_each(1024), JAX_LIBRARIES):
        yield _probe("compile", "eager_call", workload, variant)


def _memory() -> Iterator[Job]:
    names = ("clip scalar", "clip per-channel", "max 2", "max 4", "add rows 1024", "pow full")
    for workload, variant in product(operators.table("float32"), JAX_LIBRARIES):
        if workload.name in names:
            yield _probe("memory", "residuals", workload, variant)
    for job in _timed("memory", [layers.scanned_model()], STEP, JAX_LIBRARIES):
        yield replace(job, kind=Kind.LARGE)


def _barrier() -> Iterator[Job]:
    variants = ("jaxops", "jaxops-xla", "fuse", "xla")
    for dtype in MAIN_FLOATS:
        yield from _timed("barrier", layers.lone_operators(dtype), STEP, variants)


def _layers() -> Iterator[Job]:
    for dtype in MAIN_FLOATS:
        yield from _timed(
            "layers", layers.layers(dtype), STEP, ("fuse", "fuse-jnp", "xla", "torch")
        )


def _blocks() -> Iterator[Job]:
    for dtype in reversed(MAIN_FLOATS):
        for workload in blocks.blocks(dtype):
            yield from _block("blocks", workload, ("fuse-jnp", "xla", "torch"))


def _widths(seed: int = 0) -> Iterator[Job]:
    shapes = [(f"width {width}", 2**26 // width, width) for width in blocks.random_widths(seed)]
    shapes.append(("8 rows of 2**22", 8, 2**22))
    shapes += [(f"2**{power} elements", 2**power // 256, 256) for power in range(10, 21, 2)]
    for shape in shapes:
        for workload in blocks.at_shape(*shape):
            yield from _block("widths", workload, ("fuse-jnp", "xla"))


def _elementwise() -> Iterator[Job]:
    for dtype in MAIN_FLOATS:
        for workload in blocks.with_a_users_operator(dtype):
            yield from _block("elementwise", workload, ("fuse", "fuse-jnp"))


def _resnet() -> Iterator[Job]:
    # One process compiles both, so XLA's autotuner picks their convolutions once, undisturbed.
    for variant in ("xla", "fuse"):
        labels = ("resnet", "ResNet-18", "bfloat16", "step", variant)
        yield Job(*labels, "resnet.timed", Kind.LARGE, size=256, patience=3)


def _models() -> Iterator[Job]:
    for name, variant in product(MODELS + HELD_OUT, ("fuse-jnp", "xla")):
        labels = ("models", name, "bfloat16", "step", variant)
        task = "training.timed" if name in MODELS else "held_out.timed"
        yield Job(*labels, task, Kind.LARGE_COLD, patience=3)


def _model_accuracy() -> Iterator[Job]:
    for name in MODELS:
        labels = ("model-accuracy", name, "bfloat16", "gradients", "fuse-jnp")
        yield Job(*labels, "training.accuracy", Kind.LARGE, patience=3)


SUITES: dict[str, Callable[[], Iterator[Job]]] = {
    "operators": _operators,
    "data": _data,
    "patterns": _patterns,
    "sizes": _sizes,
    "compile": _compile,
    "memory": _memory,
    "barrier": _barrier,
    "layers": _layers,
    "blocks": _blocks,
    "widths": _widths,
    "elementwise": _elementwise,
    "resnet": _resnet,
    "models": _models,
    "model-accuracy": _model_accuracy,
}


def catalogue(seed: int = 0) -> list[Job]:
    """Every suite's jobs, with the widths drawn from `seed`."""
    return [
        job for suite in (SUITES | {"widths": partial(_widths, seed)}).values() for job in suite()
    ]


def shrunk(job: Job) -> Job:
    """A job that runs the same code in next to no time, and whose figures mean nothing."""
    workload = job.workload and job.workload.shrunk()
    return replace(job, workload=workload, size=min(job.size, 4), is_shrunk=True)
