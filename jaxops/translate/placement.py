"""Where each value of a pass's body lies in its space.

It is inferred from the inputs and the outputs, whose axes are the space's. So reductions may drop
axes, and broadcasts and transposes may move them, as JAX's transformations please.
"""

from collections.abc import Sequence

from jaxops.ir.domain import Shape
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.views import Window
from jaxops.jaxpr.flat import Equation, Flat, Var
from jaxops.translate import slices, subaxes
from jaxops.translate.placed import Placed
from jaxops.translate.subaxes import Factor, Placing


class Placement:
    """
    Attributes:
        inside: For each input and output, the value that lies in the space, and its windows. That
            is another one if the array is longer than the space, and so is sliced or padded.
        equations: The body's, without those slices and pads.
        arrays: The placings of each equation's operands, and then of its results.
        domains: That of the points which it visits.
        varying: The values that are more than one number, repeated.
    """

    def __init__(self, body: Flat, space: Shape) -> None:
        self._space = space
        self.inside = {var: self._within(var, body) for var in (*body.inputs, *body.outputs)}
        peeled = {
            (var if var.producer else inner).producer
            for var, (inner, windows) in self.inside.items()
            if windows
        }
        self.equations = [each for each in body.equations if each not in peeled]

        axes = [Factor(n, dimension=d) for d, n in enumerate(space)]
        self._of: dict[Var, Placing] = {
            var: [
                axis if n == axis.extent else Factor(n, is_cut=True)
                for n, axis in zip(var.aval.shape, axes, strict=False)
            ]
            for var, _ in self.inside.values()
        }
        self.varying = {self.inside[var][0] for var in body.inputs if var.long_axes}
        self.arrays: dict[Equation, Sequence[Placing]] = {}
        self.domains: dict[Equation, Placing] = {}
        for equation in self.equations:
            self._relate(equation)

    def _within(self, var: Var, body: Flat) -> tuple[Var, tuple[Window, ...]]:
        extents = zip(var.aval.shape, self._space, strict=False)
        longer = [d for d, (n, m) in enumerate(extents) if 1 not in (n, m) and n != m]
        if not longer:
            return var, ()
        users = [each for each in body.equations if var in (*each.inputs, *each.outputs)]
        if len(users) == 1 and users[0].name == ("pad" if var.producer else "slice"):
            (cut,), arrays = slices.cuts_of(users[0].eqn), (*users[0].inputs, *users[0].outputs)
            spans = {d: span for d, span in enumerate(cut.spans) if not span.is_whole}
            fits = all((span.taken, span.step) == (self._space[d], 1) for d, span in spans.items())
            if fits and list(spans) == longer and (not var.producer or arrays[1].value == 0):
                windows = (Window(d, span.length, span.start) for d, span in spans.items())
                return arrays[cut.part], tuple(windows)
        raise UnsupportedError("it uses more of an array than the part that it slices")

    def _relate(self, equation: Equation) -> None:
        """A repeated number may lie along any dimensions, and differently for each reader."""
        makes_differences = equation.name in slices.JOINING or equation.name == "iota"
        if varies := makes_differences or not self.varying.isdisjoint(equation.inputs):
            self.varying.update(var for var in equation.outputs if var.long_axes)
        arrays = self.arrays[equation] = [
            self.of(var) if var in self.varying else subaxes.fresh(var.aval.shape)
            for var in (*equation.inputs, *equation.outputs)
        ]
        if varies or equation.name not in subaxes.MOVEMENTS:
            self.domains[equation] = subaxes.relate(equation, arrays)

    def of(self, var: Var) -> Placing:
        if var not in self._of:
            self._of[var] = subaxes.fresh(var.aval.shape)
        return self._of[var]

    def placed(self, var: Var) -> Placed | None:
        """None if it has pieces, or an axis that no input or output has."""
        own = subaxes.finest(self.of(var))
        axes = [(each.dimension, each.extent) for each in own if each.dimension is not None]
        return Placed.along(len(self._space), axes) if len(axes) == len(own) else None
