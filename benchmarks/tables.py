"""Prints records as a Markdown table. A cell sums up one figure over the cases that it selects."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.runner.job import Record

# The records of one workload in one mode, by variant.
Case = dict[str, Record]
# Raises KeyError where a record that it needs was not measured.
Figure = Callable[[Case], float]
# A regular expression for some of the labels, which must match whole.
Where = Mapping[str, str]


def _mean(values: Sequence[float]) -> float:
    return geometric_mean(values) if len(values) > 1 else values[0]


class Column(NamedTuple):
    heading: str
    figure: Figure
    style: str = "{:.2f}"
    summary: Callable[[Sequence[float]], float] = _mean
    where: Where | None = None


class Table(NamedTuple):
    suites: str  # Their names, joined by "|".
    heading: str
    rows: Mapping[str, Where]
    """From a template of the labels to its cases. Those that fill it alike share a row."""
    columns: Sequence[Column]

    def render(self, every: Iterable[Case]) -> str:
        """The table, or nothing if it has no figure."""
        chosen = select(every, {"suite": self.suites})
        groups: dict[str, list[Case]] = {}
        for template, where in self.rows.items():
            for case in select(chosen, where):
                groups.setdefault(template.format_map(labels(case)), []).append(case)
        lines = [
            _line(name, *(cell or "-" for cell in cells))
            for name, group in groups.items()
            if any(cells := [_cell(column, group) for column in self.columns])
        ]
        header = _line(self.heading, *(column.heading for column in self.columns))
        rule = "|---" * (1 + len(self.columns)) + "|"
        return "\n".join([header, rule, *lines]) if lines else ""


def cases(records: Iterable[Record]) -> list[Case]:
    found: dict[tuple[str, ...], Case] = {}
    for record in records:
        if "failure" not in record:
            key = record["suite"], record["name"], record["dtype"], record["mode"]
            found.setdefault(key, {})[record["variant"]] = record
    return list(found.values())


def labels(case: Case) -> Record:
    return next(iter(case.values()))


def select(every: Iterable[Case], where: Where) -> list[Case]:
    return [case for case in every if all(re.fullmatch(where[k], labels(case)[k]) for k in where)]


def _cell(column: Column, group: Iterable[Case]) -> str:
    values = []
    for case in select(group, column.where or {}):
        with suppress(KeyError):
            values.append(column.figure(case))
    return column.style.format(column.summary(values)) if values else ""


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
