"""The results as one Markdown page: the machine, each suite's section, and what went wrong."""

from collections.abc import Iterable, Sequence

from benchmarks.job import VARIANTS, Record
from benchmarks.results import Run, merge
from benchmarks.sections import SECTIONS
from benchmarks.tables import LISTED, PEERS, Blocks, hides_work, title


def _listing(heading: str, notes: Iterable[tuple[Record, str]]) -> Blocks:
    lines = [f"- {title(r)}, {VARIANTS[r['variant']][1]}: {note}" for r, note in notes]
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
            if hides_work(r) and r["suite"] != "memory"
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
