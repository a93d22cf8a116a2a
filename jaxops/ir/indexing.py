"""Gathers and scatters in a graph.

A *table* is an array with one axis that an index chooses along. That axis lies in a dimension of
extent 1, so it is no part of the space, and no kernel visits it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxops.ir.domain import Dims
from jaxops.ir.views import View

if TYPE_CHECKING:
    from jaxops.ir.graph import Reducer


@dataclass(frozen=True)
class Gather:
    """Of the loads of a table and of an index. An index outside the table is clamped."""


@dataclass(frozen=True)
class Scatter:
    """Of a base, the load of an index, and terms: a table that is only stored.

    Each element is the base's, combined with every term that is sent there, and rounded once. The
    base is the load of a table, or does not vary.

    Attributes:
        over: The dimensions of the index and the terms that the table lacks.
        clamps: Whether a term whose index is outside the table goes to the nearest end, or nowhere.
        is_sorted: Whether the index varies along one axis, and is said never to fall.
    """

    reducer: Reducer
    over: Dims
    view: View
    clamps: bool
    is_sorted: bool
