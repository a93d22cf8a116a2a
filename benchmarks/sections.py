"""What the report says of each suite."""

from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean, median

from benchmarks.blocks import WITH_VIEWS_OR_FLOAT8
from benchmarks.job import VARIANTS, Record
from benchmarks.suites import MODELS
from benchmarks.tables import (
    LISTED,
    MAIN_FLOATS,
    PEERS,
    Blocks,
    Case,
    cases,
    grid,
    kernel_time,
    label,
    means,
    number,
    over_floor,
    over_peers,
    side_by_side,
    table,
    title,
    variants_of,
    within,
)


def _leads(group: Iterable[Case], variant: str) -> Blocks:
    leads: dict[str, list[str]] = {}
    for case in group:
        for ratio, _ in over_peers([case], variant, ["xla"]):
            figure = f"{1 / ratio:.2f} in {label(case, 'dtype')}"
            leads.setdefault(label(case, "name"), []).append(figure)
    for name, figures in leads.items():
        yield f"- {name}, times as fast as XLA: {', '.join(figures)}."


def headline_rows(records: Sequence[Record], mode: str) -> list[Case]:
    """The cases of the main operator table: those with floating operands of 16 or 32 bits."""
    return [
        case
        for case in cases(records, suite="operators", mode=mode)
        if label(case, "name") != "linspace" and label(case, "dtype") not in ("float64", "int32")
    ]


def _operators(records: Sequence[Record]) -> Blocks:
    every = cases(records)
    forwards, steps = headline_rows(records, "forward"), headline_rows(records, "step")
    yield from grid(forwards)
    yield from grid(steps)
    yield from grid([case for case in every if case not in forwards + steps])
    main_steps = [case for case in steps if label(case, "dtype") in MAIN_FLOATS]
    yield from means(main_steps, "float32 and bfloat16 steps")
    yield from within(over_floor(forwards, "jaxops"), 1.15, "forward passes", "the floor")
    # float16 needs more of pow's arithmetic than bfloat16, for the same bytes.
    heavy = [c for c in steps if label(c, "dtype") == "float16" and "pow" in label(c, "name")]
    rest = [case for case in steps if case not in heavy]
    what = "steps, float16 pow aside," if heavy else "steps"
    yield from within(over_floor(rest, "jaxops"), 1.2, what, "the floor")
    yield from within(over_floor(heavy, "jaxops"), 1.4, "float16 pow steps", "the floor")
    yield from within(over_peers(every, "jaxops", PEERS), 1.05, "cases", "the faster peer")
    yield from _leads(cases(records, name="linspace"), "jaxops")


def _data(records: Sequence[Record]) -> Blocks:
    yield from grid(cases(records, mode="forward"))
    yield from grid(cases(records, mode="step"))
    ratios = [
        (record["kernel_us"] / usual["jaxops"]["kernel_us"], title(record))
        for record in records
        if "kernel_us" in record and record["name"] != "pow ordinary"
        for usual in cases(records, name="pow ordinary", dtype=record["dtype"], mode=record["mode"])
    ]
    yield from within(ratios, 1.2, "cases", "the time on ordinary data")


def _patterns(records: Sequence[Record]) -> Blocks:
    group = cases(records)
    to_floor, to_xla = over_floor(group, "jaxops"), over_peers(group, "jaxops", ["xla"])
    yield from means(group, "steps")
    yield from within(to_floor, 1.5, "steps", "the floor")
    yield from within(to_xla, 1.25, "steps", "XLA's time")
    if not to_floor:
        return
    yield f"- The median step takes {median(ratio for ratio, _ in to_floor):.2f} times the floor."
    worst = {each for _, each in sorted(to_floor)[-LISTED:]}
    worst |= {each for ratio, each in sorted(to_xla)[-LISTED:] if ratio > 1}
    rows = [
        [
            ours["name"],
            ours["dtype"],
            number(ours["floor_us"]),
            kernel_time(ours),
            kernel_time(case.get("xla")),
        ]
        for case in group
        if (ours := case.get("jaxops")) and title(ours) in worst
    ]
    yield "The steps furthest from the floor, or behind XLA, in µs:"
    yield table(["Pattern", "Types", "Floor", "jaxops", "XLA"], rows)


def _sizes(records: Sequence[Record]) -> Blocks:
    def by_size(group: Sequence[Case], cell: Callable[[Case], str]) -> str:
        cells = {tuple(label(case, "name").split()): cell(case) for case in group}
        names, sizes = (dict.fromkeys(part) for part in zip(*cells, strict=True))
        rows = ([name, *(cells.get((name, size), "") for size in sizes)] for name in names)
        return table(["Elements", *(f"`{size}`" for size in sizes)], rows)

    def with_ratio(case: Case) -> str:
        ratios = (f"({ratio:.2f})" for ratio, _ in over_floor([case], "jaxops"))
        return " ".join([kernel_time(case["jaxops"]), *ratios])

    if small := cases(records, mode="forward"):
        yield "A float32 forward pass, jaxops / XLA, in µs:"
        yield by_size(
            small,
            lambda case: f"{kernel_time(case.get('jaxops'))} / {kernel_time(case.get('xla'))}",
        )
        pairs = [(c["jaxops"]["kernel_us"], c["xla"]["kernel_us"]) for c in small if len(c) == 2]
        if pairs:
            close = sum(ours <= max(1.2 * xla, xla + 1) for ours, xla in pairs)
            yield f"- {close} of {len(pairs)} are within 1.2 times XLA's time, or 1 µs of it."
    if large := cases(records, mode="step"):
        yield "A float32 step of jaxops, in µs (over floor):"
        yield by_size(large, with_ratio)


def _compile(records: Sequence[Record]) -> Blocks:
    for mode, heading, unit in (
        ("first_call", "First call, cold caches (s)", 1.0),
        ("many_shapes", "First gradient, cold caches (s)", 1.0),
        ("first_step", "First step of a layer, cold caches (s)", 1.0),
        ("first_block", "First step of a block, cold caches (s)", 1.0),
        ("tracing", "Tracing a gradient (ms)", 1e-3),
        ("eager_call", "Host time of an eager call (µs)", 1e-6),
    ):
        yield from side_by_side(cases(records, mode=mode), heading, "seconds", unit)


def _model(records: Sequence[Record]) -> Blocks:
    steps = cases(records, mode="step")
    yield from side_by_side(steps, "Kernel time of a step (ms)", "kernel_us", 1e3)
    yield from side_by_side(steps, "Wall time of a step (ms)", "wall_us", 1e3)
    yield from side_by_side(steps, "Peak memory (MiB)", "peak_bytes", 2**20)


def _memory(records: Sequence[Record]) -> Blocks:
    residuals = cases(records, mode="residuals")
    yield from side_by_side(residuals, "Residuals in float32 (MiB)", "residual_bytes", 2**20)
    yield from _model(records)


def _barrier(records: Sequence[Record]) -> Blocks:
    yield from grid(cases(records))
    yield from means(cases(records), "steps")


def _layers(records: Sequence[Record]) -> Blocks:
    yield from _barrier(records)
    group = cases(records)
    yield from within(over_peers(group, "fuse", ["xla"]), 1.05, "fused steps", "XLA's time")
    yield from _leads(group, "fuse")


def _ratio(ratios: Iterable[tuple[float, str]]) -> str:
    """The geometric mean, which for one case is its own ratio."""
    values = [ratio for ratio, _ in ratios]
    return f"{geometric_mean(values):.2f}" if values else "-"


def _beside_peers(group: Sequence[Case], heading: str) -> str:
    """One row a case: the times in µs, and how plain jax.numpy under fuse compares."""
    variants = variants_of(group)
    rows = (
        [
            label(case, "name"),
            number(floor) if (floor := next(iter(case.values())).get("floor_us")) else "-",
            *(kernel_time(case.get(variant)) for variant in variants),
            _ratio(over_floor([case], "fuse-jnp")),
            _ratio(over_peers([case], "fuse-jnp", PEERS)),
        ]
        for case in group
    )
    names = (VARIANTS[variant][1] for variant in variants)
    return table([heading, "Floor", *names, "fuse over floor", "fuse over faster peer"], rows)


def _summary(groups: dict[str, list[Case]]) -> Blocks:
    """One row a group: each variant's mean over the floor, and fuse's worst case."""
    variants = variants_of(case for group in groups.values() for case in group)
    rows = []
    for name, group in groups.items():
        if group:
            ratios = (_ratio(over_floor(group, variant)) for variant in variants)
            worst = sorted(over_peers(group, "fuse-jnp", PEERS))[-1:]
            where = worst[0][1].rsplit(", ", 1)[0] if worst else "-"
            rows.append([name, str(len(group)), *ratios, _ratio(worst), where])
    if rows:
        yield "Geometric means of the time over the floor, and fuse's worst over the faster peer:"
        names = (VARIANTS[variant][1] for variant in variants)
        yield table(["Group", "Cases", *names, "Worst over peer", "Worst case"], rows)


def _blocks(records: Sequence[Record]) -> Blocks:
    groups = {}
    for dtype in reversed(MAIN_FLOATS):
        groups[f"{dtype}, all"] = group = cases(records, dtype=dtype)
        plain = [case for case in group if label(case, "name") not in WITH_VIEWS_OR_FLOAT8]
        groups[f"{dtype}, no views or float8"] = plain
        yield _beside_peers(group, f"{dtype} (µs)")
    yield from _summary(groups)


def _widths(records: Sequence[Record]) -> Blocks:
    drawn: dict[str, list[Case]] = {}
    others = []
    for case in cases(records):
        layer, shape = label(case, "name").split(", ")
        (drawn.setdefault(layer, []) if shape.startswith("width") else others).append(case)
    for group in (*drawn.values(), others):
        yield _beside_peers(group, "bfloat16 step (µs)")
    yield from _summary(drawn)
    for layer, group in drawn.items():
        yield from within(over_floor(group, "fuse-jnp"), 1.5, f"{layer} steps", "the floor")
        to_xla = over_peers(group, "fuse-jnp", ["xla"])
        yield from within(to_xla, 1.0, f"{layer} steps", "XLA's time")
    if pairs := [
        (c["fuse-jnp"]["kernel_us"], c["xla"]["kernel_us"]) for c in others if len(c) == 2
    ]:
        close = sum(ours <= max(1.05 * xla, xla + 2) for ours, xla in pairs)
        yield (
            f"- {close} of {len(pairs)} steps on long rows or small arrays are within 1.05 times "
            "XLA's time, or 2 µs of it."
        )


def _elementwise(records: Sequence[Record]) -> Blocks:
    yield from grid(group := cases(records))
    yield from within(over_peers(group, "fuse", ["fuse-jnp"]), 1.05, "steps", "built-in operations")


def _models(records: Sequence[Record]) -> Blocks:
    group = cases(records)
    tuned_on = [case for case in group if label(case, "name") in MODELS and len(case) == 2]
    for heading, key, unit in (
        ("Kernel time of a step (ms)", "kernel_us", 1e3),
        ("Wall time of a step (ms)", "wall_us", 1e3),
        ("Temporary memory (MiB)", "temporary_bytes", 2**20),
        ("First step, cold caches (s)", "seconds", 1.0),
    ):
        yield from side_by_side(group, heading, key, unit)
        if ratios := [c["fuse-jnp"][key] / c["xla"][key] for c in tuned_on]:
            yield f"- The Linen models' geometric mean is {geometric_mean(ratios):.3f}."


def _model_accuracy(records: Sequence[Record]) -> Blocks:
    for key in "loss", "gradients":
        rows = [
            [record["name"], f"{ours:.1e}", f"{plain:.1e}"]
            for record in records
            if "errors" in record
            for ours, plain in [(record["errors"][each][key] for each in ("fuse-jnp", "xla"))]
        ]
        yield table([f"Error of the {key}, against float32", "Under fuse", "jax.numpy"], rows)


SECTIONS: dict[str, tuple[str, Callable[[Sequence[Record]], Blocks]]] = {
    "operators": ("Operators", _operators),
    "data": ("Awkward data", _data),
    "patterns": ("Broadcast patterns", _patterns),
    "sizes": ("Sizes", _sizes),
    "compile": ("Compilation and dispatch", _compile),
    "memory": ("Memory", _memory),
    "barrier": ("A lone operator between jax.numpy operations", _barrier),
    "layers": ("Layers", _layers),
    "blocks": ("Blocks in plain jax.numpy", _blocks),
    "widths": ("Widths", _widths),
    "elementwise": ("A user's operator", _elementwise),
    "resnet": ("ResNet-18 with PACT and GeM", _model),
    "models": ("Whole models", _models),
    "model-accuracy": ("Whole models' accuracy", _model_accuracy),
}
