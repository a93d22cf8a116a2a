"""Equal regions share one pass, so a deep model's layers are differentiated and lowered once."""

from collections.abc import Hashable
from dataclasses import fields, replace
from typing import Any

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxops.fusion import flat
from jaxops.fusion.region_pass import RegionPass


class SharedPasses:
    """Those of one function. Regions from different source lines differ, as their errors do."""

    def __init__(self) -> None:
        self._passes: dict[Hashable, RegionPass] = {}

    def like(self, call: RegionPass) -> RegionPass:
        """It has no named scopes of its own, and so takes those of the place where it is bound."""
        rest = (getattr(call, field.name) for field in fields(call) if field.name != "jaxpr")
        key = _structure(call.jaxpr), *rest
        if key not in self._passes:
            self._passes[key] = replace(call, jaxpr=_without_scopes(call.jaxpr))
        return self._passes[key]


def _without_scopes(closed: Any) -> Any:
    empty = source_info_util.new_name_stack()
    eqns = [x.replace(source_info=x.source_info.replace(name_stack=empty)) for x in closed.eqns]
    return flat.as_closed(closed.jaxpr.replace(eqns=eqns), closed.consts)


def _structure(closed: Any) -> Hashable:
    """A custom rule equals no other, since it may close over anything."""
    jaxpr, numbers = closed.jaxpr, dict[Any, int]()

    def identity(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return np.asarray(atom.val).tobytes()  # As numbers, 0 and -0 are equal.
        return numbers.setdefault(atom, len(numbers))

    def atoms(*each: Any) -> Hashable:
        return tuple((atom.aval, identity(atom)) for atom in each)

    inputs = atoms(*jaxpr.constvars, *jaxpr.invars), *map(id, closed.consts)
    equations = (
        (
            eqn.primitive,
            tuple(eqn.params.items()) if flat.rule_body(eqn) is None else object(),
            eqn.ctx,
            eqn.source_info.traceback,
            atoms(*eqn.invars, *eqn.outvars),
        )
        for eqn in jaxpr.eqns
    )
    return inputs, *equations, atoms(*jaxpr.outvars)
