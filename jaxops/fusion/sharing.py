"""Equal regions share one fusion, so a deep model's layers are differentiated and lowered once."""

import contextlib
from collections.abc import Hashable
from dataclasses import fields
from typing import Any

from jax.extend import source_info_util

from jaxops.jaxpr import compat
from jaxops.jaxpr.fingerprint import IncomparableError, fingerprint
from jaxops.translate.region import RegionFusion


class SharedFusions:
    """Those of one function. Regions from different source lines differ, as their errors do."""

    def __init__(self) -> None:
        self._fusions: dict[Hashable, RegionFusion] = {}

    def running(self, jaxpr: Any, like: RegionFusion) -> RegionFusion:
        """It has no named scopes of its own, and so takes those of the place where it is bound."""
        key: Hashable = like
        with contextlib.suppress(IncomparableError):
            rest = (getattr(like, field.name) for field in fields(like))
            key = fingerprint(jaxpr, source=lambda eqn: eqn.source_info.traceback), *rest
        if key not in self._fusions:
            self._fusions[key] = like.running(_without_scopes(jaxpr))
        return self._fusions[key]


def _without_scopes(closed: Any) -> Any:
    empty = source_info_util.new_name_stack()
    eqns = [x.replace(source_info=x.source_info.replace(name_stack=empty)) for x in closed.eqns]
    return compat.as_closed(closed.jaxpr.replace(eqns=eqns), closed.consts)
