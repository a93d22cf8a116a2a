"""Every rewrite of a graph, in order."""

import enum
from collections.abc import Callable

from jaxops.ir.graph import Graph
from jaxops.passes import algebra, layout, precision, rows, widening
from jaxops.passes.facts import Facts

Pass = Callable[[Graph, Facts], Graph]


class Phase(enum.Enum):
    ARITHMETIC = enum.auto()  # After translation. What it gives also runs through XLA.
    KERNELS = enum.auto()  # When the GPU is known, just before the split into stages.


# Each with when it applies.
PASSES: list[tuple[Phase, Pass, Callable[[Graph, Facts], object]]] = [
    (Phase.ARITHMETIC, algebra.with_reciprocals, lambda _, x: x.has_statistics),
    (Phase.ARITHMETIC, algebra.without_repeated_terms, lambda _, x: x.has_statistics),
    (Phase.ARITHMETIC, algebra.in_fewer_stages, lambda _, x: x.has_statistics),
    (Phase.ARITHMETIC, precision.settle, lambda _, x: True),
    (Phase.ARITHMETIC, widening.in_float64, lambda _, x: x.sensitivities),
    (Phase.ARITHMETIC, algebra.with_multiply_adds, lambda _, x: not x.is_formula),
    (Phase.KERNELS, layout.copying_views, lambda graph, _: graph.views),
    (Phase.KERNELS, layout.paired, lambda graph, _: graph.views),
    (Phase.KERNELS, rows.by_rows_and_columns, lambda _, x: x.row),
    (Phase.KERNELS, rows.with_online_softmax, lambda _, x: x.row),
    (Phase.KERNELS, layout.reducing_last, lambda _, x: x.merged),
]

# Each is shown the graph that a phase starts from, by the phase's name, and then each pass's.
OBSERVERS: list[Callable[[str, Graph], None]] = []


def run(phase: Phase, graph: Graph, facts: Facts) -> Graph:
    def shown(name: str, graph: Graph) -> Graph:
        for observe in OBSERVERS:
            observe(name, graph)
        return graph

    shown(phase.name.lower(), graph)
    for each, rewrite, applies in PASSES:
        if each is phase and applies(graph, facts):
            graph = shown(rewrite.__name__, rewrite(graph, facts))
    return graph
