"""Axis inference: which axes of a computation's arrays are the same. Regions and loops share it."""

from collections.abc import Callable, Iterable, Sequence

from jaxops.ir.domain import Shape
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.views import Window
from jaxops.jaxpr.flat import Equation, Flat, Var
from jaxops.translate import limits
from jaxops.translate.axes import Placing, SubAxis, finest, fresh, unify
from jaxops.translate.placed import Placed
from jaxops.translate.primitives import Kind, is_a, rule_of


class Inference:
    """
    Attributes:
        arrays: The placings of each equation's operands, and then of its results.
        domains: That of the points which it visits.
    """

    def __init__(self) -> None:
        self.placings: dict[Var, Placing] = {}
        self.arrays: dict[Equation, Sequence[Placing]] = {}
        self.domains: dict[Equation, Placing] = {}

    def of(self, var: Var) -> Placing:
        if var not in self.placings:
            self.placings[var] = fresh(var.aval.shape)
        return self.placings[var]

    def unify(self, firsts: Iterable[Var], seconds: Iterable[Var]) -> None:
        for first, second in zip(firsts, seconds, strict=True):
            unify(self.of(first), self.of(second))

    def relate(self, equation: Equation, of: Callable[[Var], Placing] | None = None) -> None:
        """`of` may give a use of a value axes of its own, if the value can lie anywhere."""
        arrays = self.arrays[equation] = [*map(of or self.of, equation.inputs + equation.outputs)]
        self.domains[equation] = rule_of(equation.eqn).axes(equation, arrays)


def distinct(placing: Iterable[SubAxis]) -> list[SubAxis]:
    own = finest(placing)
    if len(set(own)) < len(own):
        raise UnsupportedError("it uses one array along two different axes")
    return own


def _longer_than(dimension: SubAxis, extent: int) -> SubAxis:
    """An array's axis where the space has none. A long one is a table's, even if the body only
    passes that on."""
    is_long = dimension.extent == 1 and extent > limits.UNROLLED
    return SubAxis(extent, True, is_indexed=is_long, place=dimension.dimension)


class Placement(Inference):
    """Where each value of a fusion's body lies in its space.

    That follows from the inputs and the outputs, whose axes are the space's. So reductions may drop
    axes, and broadcasts and transposes may move them, as JAX's transformations please.

    Attributes:
        inside: For each input and output, the value that lies in the space, and its windows. That
            is another one if the array is longer than the space, and so is sliced or padded.
        equations: The body's, without those slices and pads.
        varying: The values that are more than one number, repeated.
    """

    def __init__(self, body: Flat, space: Shape) -> None:
        super().__init__()
        self._space = space
        self.inside = {var: self._within(var, body) for var in (*body.inputs, *body.outputs)}
        peeled = {
            (var if var.producer else inner).producer
            for var, (inner, windows) in self.inside.items()
            if windows
        }
        self.equations = [each for each in body.equations if each not in peeled]
        dimensions = [SubAxis(n, dimension=d) for d, n in enumerate(space)]
        for var, _ in self.inside.values():
            pairs = zip(var.aval.shape, dimensions, strict=False)
            self.placings[var] = [d if n == d.extent else _longer_than(d, n) for n, d in pairs]

        self.varying = {self.inside[var][0] for var in body.inputs if var.long_axes}
        for each in self.equations:
            is_source = is_a(each, Kind.JOIN | Kind.IOTA | Kind.SCATTER)
            if varies := is_source or not self.varying.isdisjoint(each.inputs):
                self.varying.update(var for var in each.outputs if var.long_axes)
            if varies or not is_a(each, Kind.MOVEMENT):
                self.relate(each, self._of_use)

    def _of_use(self, var: Var) -> Placing:
        """A repeated number may lie along any dimensions, and differently for each reader."""
        return self.of(var) if var in self.varying else fresh(var.aval.shape)

    def _within(self, var: Var, body: Flat) -> tuple[Var, tuple[Window, ...]]:
        extents = zip(var.aval.shape, self._space, strict=False)
        longer = [d for d, (n, m) in enumerate(extents) if 1 not in (n, m) and n != m]
        if not longer:
            return var, ()
        users = [each for each in body.equations if var in (*each.inputs, *each.outputs)]
        rule = rule_of(users[0].eqn)
        if len(users) == 1 and rule.slices and len(found := rule.slices(users[0])) == 1:
            part, arrays = found[0], (*users[0].inputs, *users[0].outputs)
            spans = {d: span for d, span in enumerate(part.spans) if not span.is_whole}
            fits = all(
                (span.taken, span.stride) == (self._space[d], 1) for d, span in spans.items()
            )
            if (
                fits
                and list(spans) == longer
                and arrays[part.whole] is var
                and (not var.producer or arrays[1].value == 0)
            ):
                windows = (Window(d, span.length, span.start) for d, span in spans.items())
                return arrays[part.part], tuple(windows)
        raise UnsupportedError("it uses more of an array than the part that it slices")

    def placed(self, var: Var) -> Placed | None:
        """None if it is unrolled, or has an axis that no input or output has."""
        own = finest(self.of(var))
        axes = [(each.dimension, each.extent) for each in own if each.dimension is not None]
        return Placed.along(len(self._space), axes) if len(axes) == len(own) else None
