"""The tables of docs/performance.md, in its order, and a list of what went wrong."""

import re
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.results import hides_work
from benchmarks.runner.job import VARIANTS, Record
from benchmarks.suites import PEERS
from benchmarks.tables import Case, Column, Figure, Table, cases, labels
from benchmarks.workloads.indexing import SKEWS, WIDTHS

BOLD, WHOLE, TENTHS = "**{:.2f}**", "{:.0f}", "{:.1f}"
# The most notes of one kind that are printed. The saved results have them all.
LISTED = 8
LIBRARIES = "Products and convolutions"
# The names of cuBLAS's and cuDNN's kernels, and of the products that XLA writes in Triton.
LIBRARY_KERNEL = re.compile("gemm|nvjet|cublas|cutlass|cudnn|xmma|splitK|conv(?!ert)|[dw]grad")


def value(variant: str, key: str = "time_us", unit: float = 1) -> Figure:
    return lambda case: case[variant][key] / unit


def ratio(above: str, below: str, key: str = "time_us") -> Figure:
    return lambda case: case[above][key] / case[below][key]


def over_floor(variant: str) -> Figure:
    return lambda case: case[variant]["time_us"] / case[variant]["floor_us"]


def lead(variant: str) -> Figure:
    """How many times as fast it is as the faster of the peers that were measured."""
    return lambda case: min(ratio(peer, variant)(case) for peer in case.keys() & PEERS or PEERS)


def _owner(kernel: str) -> str:
    if kernel.startswith("jaxops_"):
        return "jaxops, attention" if kernel.startswith("jaxops_attention") else "jaxops, the rest"
    return LIBRARIES if LIBRARY_KERNEL.search(kernel) else "XLA's own"


def _share(owner: str) -> Column:
    def milliseconds(case: Case) -> float:
        return sum(us for x, us in case["fuse-jnp"]["kernels"].items() if _owner(x) == owner) / 1e3

    return Column(owner, milliseconds, TENTHS)


def _error(key: str) -> Figure:
    return lambda case: ratio("fuse-jnp", "xla", key)(case["fuse-jnp"]["errors"])


def _floors(ours: str, *others: str) -> list[Column]:
    first = Column(VARIANTS[ours][1], over_floor(ours), BOLD)
    return [first, *(Column(VARIANTS[other][1], over_floor(other)) for other in others)]


def _values(variants: Iterable[str], key: str, unit: float = 1, suffix: str = "") -> list[Column]:
    return [Column(VARIANTS[x][1] + suffix, value(x, key, unit), WHOLE) for x in variants]


def _where(*columns: Column, **where: str) -> list[Column]:
    return [column._replace(where=where) for column in columns]


_TIME, _GAIN = value("fuse-jnp"), ratio("xla", "fuse-jnp")
_FUSED, _OURS = over_floor("fuse-jnp"), over_floor("jaxops")
_FLOOR = Column("Floor", lambda case: labels(case)["floor_us"], WHOLE)
_FLOATS, _STEP = ("float32", "bfloat16", "float16"), "Step over the floor"

# The rows.
_NAMES, _TYPES, _CASES = {"{name}": {}}, {"{dtype}": {}}, {"{name}, {dtype}": {}}
_TUNED_ON, _HELD_OUT = {"suite": "models|first-steps|model-accuracy"}, {"suite": "held-out"}
_MODELS = {"{name}": _TUNED_ON, "{name}, held out": _HELD_OUT}
_WITH_MEAN = {"{name}": _TUNED_ON, "Geometric mean": _TUNED_ON} | _MODELS
_NORMS = {name: {"name": f"{name}, .*"} for name in ("RMSNorm", "LayerNorm", "Softmax")}
_SIZES, _SIMULATED_SIZES = (
    {f"`2**{n}` elements": {"name": f".*, {2**n} elements, .*"} for n in (0, 10, most)}
    for most in (22, 20)
)
_INDEXED_WIDTHS = {f"Width {n}": {"name": f"width {n},.*"} for n in WIDTHS}
_MAIN = {"14 workloads": {"name": "(?!linspace|.* split).*", "dtype": "float32|bfloat16"}}
_STEPS = {"{name}": {"mode": "step", "dtype": "|".join(_FLOATS)}}
_OTHERS = {"{name} {mode}": {"name": "pow (float64|int32)"}, "{name} {dtype}": {"name": "linspace"}}

# The columns.
_MODEL_GAINS = [
    Column("Lead, kernel time", _GAIN),
    Column("Lead, wall time", ratio("xla", "fuse-jnp", "wall_us")),
    Column("Temporary memory", ratio("fuse-jnp", "xla", "temporary_bytes"), "{:.0%}"),
    Column("Time over cuDNN's", ratio("fuse-jnp", "fuse-cudnn")),
    Column("Memory over cuDNN's", ratio("fuse-jnp", "fuse-cudnn", "temporary_bytes")),
    Column("First step's time", ratio("fuse-jnp", "xla", "seconds")),
    Column("Gradients' error", _error("gradients")),
    Column("Loss's error", _error("loss")),
]
_SHARES = [
    _share(owner) for owner in (LIBRARIES, "jaxops, attention", "jaxops, the rest", "XLA's own")
]
_BLOCKS = [*_floors("fuse-jnp", *PEERS), Column("Least lead", lead("fuse-jnp"), summary=min)]
_WIDTHS = _where(
    Column("Within 1.5", lambda case: _FUSED(case) <= 1.5, WHOLE, sum),
    Column("Worst", _FUSED, summary=max),
    *_floors("fuse-jnp", "xla"),
    Column("Least lead", _GAIN, summary=min),
    name=".*, width .*",
) + _where(Column("Lead on 8 rows of `2**22`", _GAIN), name=".*, 8 rows .*")
_LOOP_GAIN = Column("Lead", _GAIN, "**{:.3g}**")
_PROGRAMS = [Column("Step (µs)", _TIME, WHOLE), Column("Lead", _GAIN, BOLD)]
_PROGRAMS += _values(("fuse-jnp", "xla"), "temporary_bytes", 2**20, ", temporary memory (MiB)")
_SIMULATIONS = [Column("Time (µs)", _TIME, WHOLE), _LOOP_GAIN]
_SIMULATIONS += [column._replace(summary=max) for column in _PROGRAMS[2:]]
_LOOPS = _where(Column("Forward (µs)", _TIME, WHOLE), _LOOP_GAIN, mode="forward")
_LOOPS += _where(Column("Step (µs)", _TIME, WHOLE), _LOOP_GAIN, Column(_STEP, _FUSED), mode="step")
_LENGTHS = [
    Column(f"{n} steps", _GAIN, "{:.3g}", min, {"name": f".* {n} steps"}) for n in (2, 100, 10**5)
]
_SKEWS = [Column(x.title(), _FUSED, TENTHS, max, {"name": f".*, {x}"}) for x in SKEWS]
_MEANS = _where(*_floors("jaxops", *PEERS), mode="step")
_MEANS += _where(Column("Worst forward pass", _OURS, summary=max), mode="forward")
_OPERATORS = [Column(dtype, _OURS, where={"dtype": dtype}) for dtype in _FLOATS]
_OPERATORS += [Column(f"Lead, {x}", lead("jaxops"), where={"dtype": x}) for x in _FLOATS]
_OPERATORS += _values(("jaxops", "xla"), "residual_bytes", 2**20, ", residuals (MiB)")
_USERS = [
    Column("As a user's operator", value("fuse"), WHOLE),
    Column("In built-in operations", value("fuse-jnp"), WHOLE),
]
_WORST = [Column("Worst", _OURS, TENTHS, max), Column("Least lead", lead("jaxops"), summary=min)]
_ATTENTION = [Column("`fuse` (µs)", _TIME, "**{:.0f}**"), Column("Lead over XLA", _GAIN, TENTHS)]
_ATTENTION += [
    Column(f"Over {VARIANTS[x][1]}", ratio("fuse-jnp", x)) for x in ("cudnn", "flex", "flash")
]
_ATTENTION += [
    Column("`mma.sync` over FlashAttention-2", ratio("mma", "flash")),
    Column("Temporary memory", ratio("fuse-jnp", "xla", "temporary_bytes"), "{:.0%}", max),
]
_HALVES, _SINGLES = {"dtype": "bfloat16"}, {"dtype": "float32"}
_ATTENTIONS = {"{name}": _HALVES, "Mean, or the most": _HALVES, "{name}, float32": _SINGLES}

TABLES = [
    Table("models|held-out|first-steps|model-accuracy", "Model", _WITH_MEAN, _MODEL_GAINS),
    Table("models|held-out", "Kernel time under `fuse` (ms)", _MODELS, _SHARES),
    Table("attention", "Step", _ATTENTIONS, _ATTENTION),
    Table("held-out-attention", "Held out", _NAMES, [*_ATTENTION[:2], _ATTENTION[-1]]),
    Table("blocks", _STEP, _TYPES, _BLOCKS),
    Table("widths", _STEP, _NORMS, _WIDTHS),
    Table("programs", "Program", _NAMES, _PROGRAMS),
    Table("launches", "Each layer has", _NAMES, _PROGRAMS[:2]),
    Table("indexing", "Gathers and scatters", _NAMES, _PROGRAMS),
    Table("index-sizes", "Worst step over the floor", _INDEXED_WIDTHS, _SKEWS),
    Table("loops", "Loop", _NAMES, _LOOPS),
    Table("loop-sizes", "Least lead", _SIZES, _LENGTHS),
    Table("simulations", "Simulation", _NAMES | {"Mean, or the most": {}}, _SIMULATIONS),
    Table("held-out-simulations", "Held-out simulation", _NAMES, _SIMULATIONS[:2]),
    Table("simulation-sizes", "Least lead, with vectors", _SIMULATED_SIZES, _LENGTHS),
    Table("operators", _STEP, _MAIN, _MEANS),
    Table("operators|residuals", _STEP, _STEPS, _OPERATORS),
    Table("operators", "Time (µs)", _OTHERS, [_FLOOR, *_values(("jaxops", *PEERS), "time_us")]),
    Table("layers", _STEP, _CASES | {"Geometric mean": {}}, _floors("fuse", "fuse-jnp", *PEERS)),
    Table("elementwise", "Step (µs)", _CASES, _USERS),
    Table("barrier", _STEP, _CASES, _floors("jaxops", "jaxops-xla", "fuse", "xla")),
    Table("broadcast", _STEP, {"Both broadcast": {}}, _floors("jaxops", "xla") + _WORST),
]


def _details(suite: str, records: Sequence[Record]) -> Table:
    """Each case's time and temporary memory, in the variants that the suite has."""
    variants = dict.fromkeys(record["variant"] for record in records if record["suite"] == suite)
    memory = _values([x for x in variants if x != "torch"], "temporary_bytes", 2**20, " (MiB)")
    columns = [_FLOOR, *_values(variants, "time_us", suffix=" (µs)"), *memory]
    return Table(suite, f"`{suite}`", {"{name}, {dtype} {mode}": {}}, columns)


def _notes(records: Sequence[Record]) -> Iterator[str]:
    ours_first = sorted(records, key=lambda record: record["variant"] in PEERS)
    for heading, applies, note in (
        ("Failed", lambda record: "failure" in record, "{failure:.300}"),
        ("Wrong results", lambda record: not record.get("correct", True), "error {error:.1e}"),
        ("Time outside the kernels, which may be a copy", hides_work, "{hidden_us:.0f} µs"),
    ):
        template = "- {suite}: {name}, {dtype} {mode}, {variant}: " + note
        lines = [" ".join(template.format_map(x).split()) for x in filter(applies, ours_first)]
        if lines:
            yield "\n".join([f"{heading} ({len(lines)}):", *lines[:LISTED]])


def render(records: Sequence[Record], *, details: bool = False) -> str:
    """A suite that has no table of its own is always printed in detail."""
    summarised = {suite for table in TABLES for suite in table.suites.split("|")}
    suites = dict.fromkeys(record["suite"] for record in records if record["suite"] != "copy")
    tables = TABLES + [_details(x, records) for x in suites if details or x not in summarised]
    every = cases(records)
    return "\n\n".join(filter(None, [*(table.render(every) for table in tables), *_notes(records)]))
