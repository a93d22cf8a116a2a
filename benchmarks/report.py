"""Markdown tables of the results, each with the figures that sum it up."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import geometric_mean, median

from benchmarks.blocks import WITH_VIEWS_OR_FLOAT8
from benchmarks.job import VARIANTS, Record
from benchmarks.results import WALL_ALLOWANCE_US, Run, merge

# The records of one case, by variant.
Case = dict[str, Record]
Blocks = Iterator[str]

PEERS = ("xla", "torch")
MAIN_FLOATS = ("float32", "bfloat16")
LISTED = 8


def cases(records: Iterable[Record], **labels: str) -> list[Case]:
    """The measured records that have these labels, with each case's variants together."""
    found: dict[tuple[str, ...], Case] = {}
    for record in records:
        if "failure" not in record and all(record[key] == labels[key] for key in labels):
            key = (record["suite"], record["name"], record["dtype"], record["mode"])
            found.setdefault(key, {})[record["variant"]] = record
    return list(found.values())


def label(case: Case, key: str) -> str:
    return next(iter(case.values()))[key]


def _title(record: Record) -> str:
    return f"{record['name']}, {record['dtype']} {record['mode']}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else ""


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 20 else f"{value:.2f}"


def _variants(group: Iterable[Case]) -> list[str]:
    present = {variant for case in group for variant in case}
    return [variant for variant in VARIANTS if variant in present]


def _hides_work(record: Record) -> bool:
    return record.get("hidden_us", 0) > WALL_ALLOWANCE_US


def _time(record: Record | None) -> str:
    if record is None:
        return "-"
    marks = "†" * _hides_work(record) + "‡" * (not record.get("correct", True))
    return _number(record["kernel_us"]) + marks


def _grid(group: Sequence[Case]) -> Blocks:
    """One row a workload, and one column for each type and mode."""
    variants = _variants(group)
    if not variants:
        return

    def cell(case: Case) -> str:
        times = [_time(case.get(variant)) for variant in variants]
        floor = case.get(variants[0], next(iter(case.values()))).get("floor_us")
        if floor and variants[0] in case:
            times[0] = f"**{times[0]}** ({case[variants[0]]['kernel_us'] / floor:.2f})"
        return " / ".join([_number(floor) if floor else "-", *times])

    cells = {(label(c, "name"), f"{label(c, 'dtype')} {label(c, 'mode')}"): cell(c) for c in group}
    names, columns = (dict.fromkeys(part) for part in zip(*cells, strict=True))
    first, *others = (VARIANTS[variant][1] for variant in variants)
    yield f"Cells are {' / '.join(['floor', f'**{first}** (over floor)', *others])}, in µs."
    rows = ([name, *(cells.get((name, column), "") for column in columns)] for name in names)
    yield _table(["Workload", *columns], rows)


def over_floor(group: Iterable[Case], variant: str) -> list[tuple[float, str]]:
    records = [case[variant] for case in group if "floor_us" in case.get(variant, {})]
    return [(record["kernel_us"] / record["floor_us"], _title(record)) for record in records]


def _over_peers(
    group: Iterable[Case], variant: str, peers: Sequence[str]
) -> list[tuple[float, str]]:
    """The variant's time over the fastest of the peers', in each case that has both."""
    ratios = []
    for case in group:
        times = [case[peer]["kernel_us"] for peer in peers if peer in case]
        if times and variant in case:
            ratios.append((case[variant]["kernel_us"] / min(times), _title(case[variant])))
    return ratios


def _within(ratios: Sequence[tuple[float, str]], limit: float, what: str, of: str) -> Blocks:
    if ratios:
        worst, title = max(ratios)
        count = sum(ratio <= limit for ratio, _ in ratios)
        yield (
            f"- {count} of {len(ratios)} {what} are within {limit} times {of}; "
            f"the worst is {worst:.2f} ({title})."
        )


def _means(group: Sequence[Case], what: str) -> Blocks:
    """Each variant's geometric means: of its time over the floor, and of its lead on the peers."""
    for variant in _variants(group):
        figures = []
        if ratios := [ratio for ratio, _ in over_floor(group, variant)]:
            figures.append(f"{geometric_mean(ratios):.2f} times the floor")
        for peer in () if variant in PEERS else PEERS:
            if leads := [1 / ratio for ratio, _ in _over_peers(group, variant, [peer])]:
                figures.append(f"{geometric_mean(leads):.2f} times as fast as {VARIANTS[peer][1]}")
        count = sum(variant in case for case in group)
        if figures:
            name = VARIANTS[variant][1]
            yield f"- Geometric mean of {count} {what}, {name}: {', '.join(figures)}."


def _leads(group: Iterable[Case], variant: str) -> Blocks:
    leads: dict[str, list[str]] = {}
    for case in group:
        for ratio, _ in _over_peers([case], variant, ["xla"]):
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
    yield from _grid(forwards)
    yield from _grid(steps)
    yield from _grid([case for case in every if case not in forwards + steps])
    main_steps = [case for case in steps if label(case, "dtype") in MAIN_FLOATS]
    yield from _means(main_steps, "float32 and bfloat16 steps")
    yield from _within(over_floor(forwards, "jaxops"), 1.15, "forward passes", "the floor")
    # float16 needs more of pow's arithmetic than bfloat16, for the same bytes.
    heavy = [c for c in steps if label(c, "dtype") == "float16" and "pow" in label(c, "name")]
    rest = [case for case in steps if case not in heavy]
    what = "steps, float16 pow aside," if heavy else "steps"
    yield from _within(over_floor(rest, "jaxops"), 1.2, what, "the floor")
    yield from _within(over_floor(heavy, "jaxops"), 1.4, "float16 pow steps", "the floor")
    yield from _within(_over_peers(every, "jaxops", PEERS), 1.05, "cases", "the faster peer")
    yield from _leads(cases(records, name="linspace"), "jaxops")


def _data(records: Sequence[Record]) -> Blocks:
    yield from _grid(cases(records, mode="forward"))
    yield from _grid(cases(records, mode="step"))
    ratios = [
        (record["kernel_us"] / usual["jaxops"]["kernel_us"], _title(record))
        for record in records
        if "kernel_us" in record and record["name"] != "pow ordinary"
        for usual in cases(records, name="pow ordinary", dtype=record["dtype"], mode=record["mode"])
    ]
    yield from _within(ratios, 1.2, "cases", "the time on ordinary data")


def _patterns(records: Sequence[Record]) -> Blocks:
    group = cases(records)
    to_floor, to_xla = over_floor(group, "jaxops"), _over_peers(group, "jaxops", ["xla"])
    yield from _means(group, "steps")
    yield from _within(to_floor, 1.5, "steps", "the floor")
    yield from _within(to_xla, 1.25, "steps", "XLA's time")
    if not to_floor:
        return
    yield f"- The median step takes {median(ratio for ratio, _ in to_floor):.2f} times the floor."
    worst = {title for _, title in sorted(to_floor)[-LISTED:]}
    worst |= {title for ratio, title in sorted(to_xla)[-LISTED:] if ratio > 1}
    rows = [
        [
            ours["name"],
            ours["dtype"],
            _number(ours["floor_us"]),
            _time(ours),
            _time(case.get("xla")),
        ]
        for case in group
        if (ours := case.get("jaxops")) and _title(ours) in worst
    ]
    yield "The steps furthest from the floor, or behind XLA, in µs:"
    yield _table(["Pattern", "Types", "Floor", "jaxops", "XLA"], rows)


def _sizes(records: Sequence[Record]) -> Blocks:
    def by_size(group: Sequence[Case], cell: Callable[[Case], str]) -> str:
        cells = {tuple(label(case, "name").split()): cell(case) for case in group}
        names, sizes = (dict.fromkeys(part) for part in zip(*cells, strict=True))
        rows = ([name, *(cells.get((name, size), "") for size in sizes)] for name in names)
        return _table(["Elements", *(f"`{size}`" for size in sizes)], rows)

    def with_ratio(case: Case) -> str:
        ratios = (f"({ratio:.2f})" for ratio, _ in over_floor([case], "jaxops"))
        return " ".join([_time(case["jaxops"]), *ratios])

    if small := cases(records, mode="forward"):
        yield "A float32 forward pass, jaxops / XLA, in µs:"
        yield by_size(small, lambda case: f"{_time(case.get('jaxops'))} / {_time(case.get('xla'))}")
        pairs = [(c["jaxops"]["kernel_us"], c["xla"]["kernel_us"]) for c in small if len(c) == 2]
        if pairs:
            close = sum(ours <= max(1.2 * xla, xla + 1) for ours, xla in pairs)
            yield f"- {close} of {len(pairs)} are within 1.2 times XLA's time, or 1 µs of it."
    if large := cases(records, mode="step"):
        yield "A float32 step of jaxops, in µs (over floor):"
        yield by_size(large, with_ratio)


def _figures(group: Sequence[Case], heading: str, key: str, unit: float) -> Blocks:
    """One row a case, and one column for each variant's figure."""
    variants = _variants(group)
    compared = len(variants) == 2
    rows = []
    for case in group:
        values = [case[variant][key] if variant in case else None for variant in variants]
        row = [label(case, "name"), *("-" if v is None else _number(v / unit) for v in values)]
        if compared:
            row.append(
                f"{values[0] / values[1]:.2f}" if values[0] is not None and values[1] else "-"
            )
        rows.append(row)
    names = ["jax.numpy" if variant == "xla" else VARIANTS[variant][1] for variant in variants]
    yield _table([heading, *names, *["Ratio"] * compared], rows)


def _compile(records: Sequence[Record]) -> Blocks:
    for mode, heading, unit in (
        ("first_call", "First call, cold caches (s)", 1.0),
        ("many_shapes", "First gradient, cold caches (s)", 1.0),
        ("first_step", "First step of a layer, cold caches (s)", 1.0),
        ("first_block", "First step of a block, cold caches (s)", 1.0),
        ("tracing", "Tracing a gradient (ms)", 1e-3),
        ("eager_call", "Host time of an eager call (µs)", 1e-6),
    ):
        yield from _figures(cases(records, mode=mode), heading, "seconds", unit)


def _model(records: Sequence[Record]) -> Blocks:
    steps = cases(records, mode="step")
    yield from _figures(steps, "Kernel time of a step (ms)", "kernel_us", 1e3)
    yield from _figures(steps, "Wall time of a step (ms)", "wall_us", 1e3)
    yield from _figures(steps, "Peak memory (MiB)", "peak_bytes", 2**20)


def _memory(records: Sequence[Record]) -> Blocks:
    residuals = cases(records, mode="residuals")
    yield from _figures(residuals, "Residuals in float32 (MiB)", "residual_bytes", 2**20)
    yield from _model(records)


def _barrier(records: Sequence[Record]) -> Blocks:
    yield from _grid(cases(records))
    yield from _means(cases(records), "steps")


def _layers(records: Sequence[Record]) -> Blocks:
    yield from _barrier(records)
    group = cases(records)
    yield from _within(_over_peers(group, "fuse", ["xla"]), 1.05, "fused steps", "XLA's time")
    yield from _leads(group, "fuse")


def _ratio(ratios: Iterable[tuple[float, str]]) -> str:
    """The geometric mean, which for one case is its own ratio."""
    values = [ratio for ratio, _ in ratios]
    return f"{geometric_mean(values):.2f}" if values else "-"


def _beside_peers(group: Sequence[Case], heading: str) -> str:
    """One row a case: the times in µs, and how plain jax.numpy under fuse compares."""
    variants = _variants(group)
    rows = (
        [
            label(case, "name"),
            _number(floor) if (floor := next(iter(case.values())).get("floor_us")) else "-",
            *(_time(case.get(variant)) for variant in variants),
            _ratio(over_floor([case], "fuse-jnp")),
            _ratio(_over_peers([case], "fuse-jnp", PEERS)),
        ]
        for case in group
    )
    names = (VARIANTS[variant][1] for variant in variants)
    return _table([heading, "Floor", *names, "fuse over floor", "fuse over faster peer"], rows)


def _summary(groups: dict[str, list[Case]]) -> Blocks:
    """One row a group: each variant's mean over the floor, and fuse's worst case."""
    variants = _variants(case for group in groups.values() for case in group)
    rows = []
    for name, group in groups.items():
        if group:
            means = (_ratio(over_floor(group, variant)) for variant in variants)
            worst = sorted(_over_peers(group, "fuse-jnp", PEERS))[-1:]
            where = worst[0][1].rsplit(", ", 1)[0] if worst else "-"
            rows.append([name, str(len(group)), *means, _ratio(worst), where])
    if rows:
        yield "Geometric means of the time over the floor, and fuse's worst over the faster peer:"
        names = (VARIANTS[variant][1] for variant in variants)
        yield _table(["Group", "Cases", *names, "Worst over peer", "Worst case"], rows)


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
        yield from _within(over_floor(group, "fuse-jnp"), 1.5, f"{layer} steps", "the floor")
        to_xla = _over_peers(group, "fuse-jnp", ["xla"])
        yield from _within(to_xla, 1.0, f"{layer} steps", "XLA's time")
    if pairs := [
        (c["fuse-jnp"]["kernel_us"], c["xla"]["kernel_us"]) for c in others if len(c) == 2
    ]:
        close = sum(ours <= max(1.05 * xla, xla + 2) for ours, xla in pairs)
        yield (
            f"- {close} of {len(pairs)} steps on long rows or small arrays are within 1.05 times "
            "XLA's time, or 2 µs of it."
        )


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
    "resnet": ("ResNet-18 with PACT and GeM", _model),
}


def _listing(heading: str, notes: Iterable[tuple[Record, str]]) -> Blocks:
    lines = [f"- {_title(r)}, {VARIANTS[r['variant']][1]}: {note}" for r, note in notes]
    if lines:
        yield heading
        yield from lines[:LISTED]
        if lines[LISTED:]:
            yield f"- and {len(lines) - LISTED} more"


def _caveats(records: Sequence[Record]) -> Blocks:
    ours_first = sorted(records, key=lambda record: record["variant"] in PEERS)
    yield from _listing(
        "† Time outside the kernels, which may be a copy:",
        # A scanned model makes hundreds of launches, and its wall time has its own table.
        (
            (r, f"{r['hidden_us']:.0f} µs")
            for r in ours_first
            if _hides_work(r) and r["suite"] != "memory"
        ),
    )
    yield from _listing(
        "‡ Further from the reference than rounding explains:",
        ((r, f"error {r['error']:.1e}") for r in ours_first if not r.get("correct", True)),
    )
    yield from _listing(
        "Failed:", ((r, " ".join(r["failure"].split())[:300]) for r in ours_first if "failure" in r)
    )


def describe(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run.machine["versions"].items())
    text = f"{run.machine['card']}; {versions}."
    if run.bytes_per_us:
        text += f" A plain copy moves {run.bytes_per_us / 1e6:.2f} TB/s."
    if any(record["suite"] == "widths" for record in run.records):
        text += f" The widths are drawn from seed {run.seed}."
    return text + " Shrunken sizes: the figures mean nothing." * run.shrunken


def render(runs: Sequence[Run], suites: Sequence[str] = ()) -> str:
    """The report on the given suites, or on all that the runs measured."""
    records = merge(runs)
    blocks = list(dict.fromkeys(map(describe, runs)))
    blocks += _caveats([record for record in records if record["suite"] == "copy"])
    for suite, (heading, section) in SECTIONS.items():
        chosen = [record for record in records if record["suite"] == suite]
        if chosen and (suite in suites or not suites):
            blocks += [f"## {heading}", *section(chosen), *_caveats(chosen)]
    text = previous = ""
    for block in filter(None, blocks):
        in_list = block.startswith("- ") and previous.startswith("- ")
        text += ("\n" if in_list else "\n\n") + block
        previous = block
    return text.lstrip()
