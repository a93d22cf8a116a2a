"""The README's chart: each step's time over its floor, for jaxops and its peers."""

import sys
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import describe
from benchmarks.results import Run, merge
from benchmarks.sections import headline_rows
from benchmarks.tables import MAIN_FLOATS, Case, cases, label, over_floor

# The legend's name, the variants that go by it, and a colour that colour-blind readers tell apart.
SERIES = (
    ("jaxops", ("jaxops", "fuse", "fuse-jnp"), "#0b6fb8"),
    ("jit(jax.numpy)", ("xla",), "#e69f00"),
    ("torch.compile", ("torch",), "#b4b9c0"),
)
BAR = 0.27


def _row_name(case: Case) -> str:
    return label(case, "name") + " (fuse)" * (label(case, "suite") == "layers")


def _panel(axes: Axes, group: Sequence[Case], names: Sequence[str]) -> None:
    for offset, (series, variants, colour) in enumerate(SERIES, start=-1):
        bars = {
            names.index(_row_name(case)) + offset * BAR: ratio
            for case in group
            for variant in reversed(variants)  # The first that was measured stands.
            for ratio, _ in over_floor([case], variant)
        }
        if bars:
            drawn = axes.barh(list(bars), list(bars.values()), BAR, color=colour, label=series)
            axes.bar_label(drawn, fmt="%.2f", padding=2, fontsize=6.5, color="#333333")
    axes.axvline(1, color="#333333", linewidth=0.8, linestyle=":", zorder=0)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.margins(x=0.08)
    axes.set_xlabel("time over the memory floor (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def draw(runs: Sequence[Run], path: Path) -> None:
    records = merge(runs)
    layers = cases(records, suite="layers") + cases(records, suite="blocks")
    steps = headline_rows(records, "step") + layers
    panels = {
        dtype: group
        for dtype in MAIN_FLOATS
        if (group := [case for case in steps if label(case, "dtype") == dtype])
    }
    if not panels:
        print("No chart: it needs steps of the operators, layers or blocks.", file=sys.stderr)
        return
    names = list(dict.fromkeys(map(_row_name, steps)))
    figure = Figure(figsize=(10, 1.6 + 0.38 * len(names)), layout="constrained", facecolor="white")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (dtype, group) in zip(row, panels.items(), strict=True):
        _panel(axes, group, names)
        axes.set_title(f"{dtype}, forward and backward", loc="left", fontweight="bold")
    figure.legend(
        *row[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.supxlabel(describe(runs[-1]), fontsize=8, color="#555555")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)
