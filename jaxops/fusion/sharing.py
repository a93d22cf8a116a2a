"""Equal regions share one pass, so a deep model's layers are differentiated and lowered once."""

from collections.abc import Hashable
from dataclasses import fields, replace
from typing import Any

from jax.extend import source_info_util

from jaxops.jaxpr import compat
from jaxops.jaxpr.fingerprint import IncomparableError, fingerprint
from jaxops.translate.region import RegionPass


class SharedPasses:
    """Those of one function. Regions from different source lines differ, as their errors do."""

    def __init__(self) -> None:
        self._passes: dict[Hashable, RegionPass] = {}

    def like(self, call: RegionPass) -> RegionPass:
        """It has no named scopes of its own, and so takes those of the place where it is bound."""
        rest = (getattr(call, field.name) for field in fields(call) if field.name != "jaxpr")
        try:
            key = fingerprint(call.jaxpr, source=lambda eqn: eqn.source_info.traceback), *rest
        except IncomparableError:
            key = (call,)
        if key not in self._passes:
            self._passes[key] = replace(call, jaxpr=_without_scopes(call.jaxpr))
        return self._passes[key]


def _without_scopes(closed: Any) -> Any:
    empty = source_info_util.new_name_stack()
    eqns = [x.replace(source_info=x.source_info.replace(name_stack=empty)) for x in closed.eqns]
    return compat.as_closed(closed.jaxpr.replace(eqns=eqns), closed.consts)
