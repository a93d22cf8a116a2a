"""The calls that were written out in search of regions, and that XLA gets back as they were.

How it groups operations, and so what it stores, depends even on where calls begin.
"""

from collections.abc import Iterator, Sequence

from jaxops.fusion import bodies
from jaxops.fusion.fusible import FusibleOps
from jaxops.fusion.region import Region, Unit
from jaxops.fusion.storage import Storage
from jaxops.jaxpr.flat import Equation, Var


def restored(units: Sequence[Unit], ops: FusibleOps, storage: Storage) -> list[Unit]:
    """With each such call in the place of its first equation, if it has its operands by then."""
    opened = {call for each in _near_kernels(units, ops, storage) for call in each.calls}
    found: list[Unit] = []
    closed, made = set[Equation](), set[Var]()
    for unit, wanted in units:
        calls = unit.calls if isinstance(unit, Equation) else ()
        if closed.isdisjoint(calls):
            whole = (x for x in calls if x not in opened and _may_run(x, made))
            if call := next(whole, None):
                closed.add(call)
            opened.update(calls)
            found.append((call or unit, wanted))
        made.update(unit.outputs if isinstance(unit, Equation) else wanted)
    return found


def changes(equation: Equation, ops: FusibleOps) -> bool:
    """Whether `fuse` may run anything else in its place, though no region holds it."""
    return "fusion" in equation.params or (equation not in ops and bodies.is_open(equation.eqn))


def _near_kernels(units: Sequence[Unit], ops: FusibleOps, storage: Storage) -> Iterator[Equation]:
    """A kernel's neighbours count, since its lowering must see what makes its operands."""
    for unit, wanted in units:
        if isinstance(unit, Region):
            sources = [x.source for x in unit.inputs]
            arrays = list(map(storage.array, (*sources, *wanted)))
            yield from (op.equation for op in unit.ops)
            yield from (x.origin.producer for x in (*sources, *arrays) if x.origin.producer)
            yield from (reader for x in arrays for reader in storage.readers[x] if reader)
        elif changes(unit, ops):
            yield unit


def _may_run(call: Equation, made: set[Var]) -> bool:
    """One that is given its operands for good must wait for their other readers, and one with
    effects for its turn."""
    is_plain = not ("fusion" in call.params or any(call.params.get("donated_invars", ())))
    is_ready = all(x.origin in made or not x.origin.producer for x in call.inputs)
    return is_plain and is_ready and not call.is_ordered
