"""Records grouped into cases, and the Markdown tables and sentences that any suite may want."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean

from benchmarks.job import VARIANTS, Record
from benchmarks.results import WALL_ALLOWANCE_US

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


def title(record: Record) -> str:
    return f"{record['name']}, {record['dtype']} {record['mode']}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else ""


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 20 else f"{value:.2f}"


def variants_of(group: Iterable[Case]) -> list[str]:
    present = {variant for case in group for variant in case}
    return [variant for variant in VARIANTS if variant in present]


def hides_work(record: Record) -> bool:
    return record.get("hidden_us", 0) > WALL_ALLOWANCE_US


def kernel_time(record: Record | None) -> str:
    if record is None:
        return "-"
    marks = "†" * hides_work(record) + "‡" * (not record.get("correct", True))
    return number(record["kernel_us"]) + marks


def grid(group: Sequence[Case]) -> Blocks:
    """One row a workload, and one column for each type and mode."""
    variants = variants_of(group)
    if not variants:
        return

    def cell(case: Case) -> str:
        times = [kernel_time(case.get(variant)) for variant in variants]
        floor = case.get(variants[0], next(iter(case.values()))).get("floor_us")
        if floor and variants[0] in case:
            times[0] = f"**{times[0]}** ({case[variants[0]]['kernel_us'] / floor:.2f})"
        return " / ".join([number(floor) if floor else "-", *times])

    cells = {(label(c, "name"), f"{label(c, 'dtype')} {label(c, 'mode')}"): cell(c) for c in group}
    names, columns = (dict.fromkeys(part) for part in zip(*cells, strict=True))
    first, *others = (VARIANTS[variant][1] for variant in variants)
    yield f"Cells are {' / '.join(['floor', f'**{first}** (over floor)', *others])}, in µs."
    rows = ([name, *(cells.get((name, column), "") for column in columns)] for name in names)
    yield table(["Workload", *columns], rows)


def over_floor(group: Iterable[Case], variant: str) -> list[tuple[float, str]]:
    records = [case[variant] for case in group if "floor_us" in case.get(variant, {})]
    return [(record["kernel_us"] / record["floor_us"], title(record)) for record in records]


def over_peers(
    group: Iterable[Case], variant: str, peers: Sequence[str]
) -> list[tuple[float, str]]:
    """The variant's time over the fastest of the peers', in each case that has both."""
    ratios = []
    for case in group:
        times = [case[peer]["kernel_us"] for peer in peers if peer in case]
        if times and variant in case:
            ratios.append((case[variant]["kernel_us"] / min(times), title(case[variant])))
    return ratios


def within(ratios: Sequence[tuple[float, str]], limit: float, what: str, of: str) -> Blocks:
    if ratios:
        worst, where = max(ratios)
        count = sum(ratio <= limit for ratio, _ in ratios)
        yield (
            f"- {count} of {len(ratios)} {what} are within {limit} times {of}; "
            f"the worst is {worst:.2f} ({where})."
        )


def means(group: Sequence[Case], what: str) -> Blocks:
    """Each variant's geometric means: of its time over the floor, and of its lead on the peers."""
    for variant in variants_of(group):
        figures = []
        if ratios := [ratio for ratio, _ in over_floor(group, variant)]:
            figures.append(f"{geometric_mean(ratios):.2f} times the floor")
        for peer in () if variant in PEERS else PEERS:
            if leads := [1 / ratio for ratio, _ in over_peers(group, variant, [peer])]:
                figures.append(f"{geometric_mean(leads):.2f} times as fast as {VARIANTS[peer][1]}")
        count = sum(variant in case for case in group)
        if figures:
            name = VARIANTS[variant][1]
            yield f"- Geometric mean of {count} {what}, {name}: {', '.join(figures)}."


def side_by_side(group: Sequence[Case], heading: str, key: str, unit: float) -> Blocks:
    """One row a case, and one column for each variant's figure."""
    variants = variants_of(group)
    compared = len(variants) == 2
    rows = []
    for case in group:
        values = [case[variant][key] if variant in case else None for variant in variants]
        row = [label(case, "name"), *("-" if v is None else number(v / unit) for v in values)]
        if compared:
            row.append(
                f"{values[0] / values[1]:.2f}" if values[0] is not None and values[1] else "-"
            )
        rows.append(row)
    names = ["jax.numpy" if variant == "xla" else VARIANTS[variant][1] for variant in variants]
    yield table([heading, *names, *["Ratio"] * compared], rows)
