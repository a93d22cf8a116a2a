"""The performance page's chart: each model layer's time over its floor, beside the peers'."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import over_floor
from benchmarks.runner.job import Record
from benchmarks.tables import Case, cases, labels, select

# The variant, its name in the legend, and a colour that colour-blind readers tell apart.
SERIES = (
    ("fuse-jnp", "jaxops", "#0b6fb8"),
    ("xla", "jit(jax.numpy)", "#e69f00"),
    ("torch", "torch.compile", "#b4b9c0"),
)
BAR = 0.27


def _panel(axes: Axes, group: Sequence[Case], names: Sequence[str]) -> None:
    for offset, (variant, series, colour) in enumerate(SERIES, start=-1):
        if measured := [case for case in group if "floor_us" in case.get(variant, {})]:
            places = [names.index(labels(case)["name"]) + offset * BAR for case in measured]
            lengths = list(map(over_floor(variant), measured))
            bars = axes.barh(places, lengths, BAR, color=colour, label=series)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=6.5, color="#333333")
    axes.axvline(1, color="#333333", linewidth=0.8, linestyle=":", zorder=0)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.margins(x=0.08)
    axes.set_xlabel("time over the memory floor (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def draw(records: Sequence[Record], caption: str, path: Path) -> None:
    layers = select(cases(records), {"suite": "blocks"})
    if not layers:
        raise SystemExit("There is no chart without results of the blocks suite.")
    names, dtypes = (list(dict.fromkeys(labels(x)[k] for x in layers)) for k in ("name", "dtype"))
    figure = Figure(figsize=(10, 1.6 + 0.38 * len(names)), layout="constrained", facecolor="white")
    row = figure.subplots(1, len(dtypes), sharey=True, squeeze=False)[0]
    for axes, dtype in zip(row, dtypes, strict=True):
        _panel(axes, select(layers, {"dtype": dtype}), names)
        axes.set_title(f"{dtype}, forward and backward", loc="left", fontweight="bold")
    figure.legend(
        *row[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.supxlabel(caption, fontsize=8, color="#555555")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)
