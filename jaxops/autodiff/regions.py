"""A region's primitives, and their derivatives: JAX's own, of the region's jaxpr."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxops.autodiff import residuals
from jaxops.autodiff.operators import moving_among, replacing, zero_tangent
from jaxops.ir.domain import long_dims
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.types import DIFFERENTIABLE, MASKS
from jaxops.jaxpr import flat
from jaxops.jaxpr.flat import Var
from jaxops.lowering import primitive
from jaxops.lowering.fusion import Direction
from jaxops.translate import subaxes
from jaxops.translate.placed import Placed
from jaxops.translate.placement import Placement
from jaxops.translate.region import RegionPass

FUSED = primitive.family("fused")

# From a pass's operands and the tangents that are not zero, to the same two of its outputs.
Push = Callable[[Sequence[Array], Sequence[Array]], tuple[list[Array], list[Array]]]


def linearised(
    function: Callable[..., Sequence[Array]], avals: Sequence[Any], moving: Sequence[int]
) -> tuple[flat.Flat, list[int]]:
    """The jaxpr from the inputs and then some of their tangents, to the outputs and then those of
    their tangents that are not zero by construction; and which outputs those are."""
    moved: list[int] = []

    def note_zeros(ys: Any, tangents: Any) -> Any:
        moved.extend(j for j, t in tangents[0].items() if not isinstance(t, SymbolicZero))
        return ys[0], tangents[0]

    watch = jax.custom_jvp(lambda ys: ys)
    watch.defjvp(note_zeros, symbolic_zeros=True)

    def both(*args: Array) -> list[Array]:
        def of_moving(*xs: Array) -> Any:
            outputs = function(*replacing(args[: len(avals)], moving, xs))
            return watch(
                {j: y for j, y in enumerate(outputs) if jax.typeof(y).dtype in DIFFERENTIABLE}
            ), outputs

        _, tangents, ys = jax.jvp(
            of_moving, [args[i] for i in moving], list(args[len(avals) :]), True
        )
        return [*ys, *(tangents[j] for j in moved)]

    tangents = [avals[i].to_tangent_aval() for i in moving]
    return flat.flatten(jax.make_jaxpr(both)(*avals, *tangents)), moved


def _jvp(primals: Any, tangents: Any, *, call: RegionPass) -> tuple[Any, Any]:
    moving = moving_among(primals, tangents)
    moved, push = call.once(_pushforward, *moving)
    outputs, values = push(primals, [tangents[i] for i in moving])
    return outputs, replacing(list(map(zero_tangent, outputs)), moved, values)


def _pushforward(call: RegionPass, *moving: int) -> tuple[list[int], Push]:
    """Which outputs have tangents, and the function that gives the outputs and those."""
    avals = [var.aval for var in call.body.inputs]
    both, moved = linearised(call.compute, avals, moving) if moving else (call.body, [])
    if not moved:
        return moved, lambda primals, _: (call.primitive.bind(*primals, call=call), [])

    def by_xla(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
        given = dict(zip(both.inputs, [*primals, *tangents], strict=True))
        values = flat.compute(both.outputs, given)
        return values[: -len(moved)], values[-len(moved) :]

    awake = call.woken(
        sums=any(long_dims(call.space.shape) & ~long_dims(avals[i].shape) for i in moving)
    )
    return moved, by_xla if awake.implementation == "xla" else _in_two_passes(awake, both)


def _in_two_passes(call: RegionPass, both: flat.Flat) -> Push:
    """This one, which also writes what is saved, and one for the tangents."""
    avals, count = [var.aval for var in call.body.inputs], len(call.kept)
    inputs, linear = both.inputs[: len(avals)], both.inputs[len(avals) :]
    results, pushed = both.outputs[:count], both.outputs[count:]
    saved = _Saved(call, both, inputs, results, pushed)

    def forward(*xs: Array) -> list[Array]:
        values = flat.compute([*results, *saved.new], dict(zip(inputs, xs, strict=True)))
        new = zip(saved.new, values[count:], strict=True)
        return [*values[:count], *(saved.placed(var).spread(x) for var, x in new)]

    changes = call.derived(call.direction, 0, call.masks_read, saved.masks_written)
    first = call.tracing(forward, avals, space=saved.space, **changes)

    def tangent(*xs: Array) -> list[Array]:
        values = dict(zip([*inputs, *saved.places, *linear], xs, strict=True))
        values.update((v, saved.placed(v).gather(values[v], v.aval.shape)) for v in saved.places)
        return flat.compute(pushed, values)

    places = list(saved.places.values())
    masks = [(len(avals) + places.index(j), t) for j, t in saved.masks_written if j in places]
    direction = call.direction or Direction.TANGENT
    changes = call.derived(direction, len(linear), (*call.masks_read, *masks))
    kept = [first.jaxpr.out_avals[j] for j in places]
    second = call.tracing(
        tangent, [*avals, *kept, *(x.aval for x in linear)], space=saved.space, **changes
    )

    def push(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
        outputs = first(*primals)
        return outputs[:count], second(*primals, *(outputs[j] for j in places), *tangents)

    return push


class _Saved:
    """The values that go from a forward pass to its derivative, as outputs of the space's rank.

    Attributes:
        places: The output that holds each.
        new: Those that are not among the results already.
    """

    def __init__(
        self,
        call: RegionPass,
        both: flat.Flat,
        inputs: Sequence[Var],
        results: Sequence[Var],
        pushed: Sequence[Var],
    ) -> None:
        linear = set(both.inputs) - set(inputs)
        known = []
        for equation in both.equations:
            if linear.isdisjoint(equation.inputs):
                known.append(equation)
            else:
                linear.update(equation.outputs)
        self.space = call.space
        try:
            self._placement = Placement(flat.Flat([*inputs], [*results], known), call.space.shape)
            masks = {} if call.has_statistics else residuals.masks(known)
            whole = {y: y.aval.dtype for y in map(_unspread, results)}
            offers = {var: dtype for var, dtype in (whole | masks).items() if self._is_whole(var)}
            chosen = residuals.statistics(pushed, known, self._is_small)
            chosen += residuals.fewer_bytes(pushed, chosen, offers)
            chosen = [var for var in chosen if self._placement.placed(var)]
        except UnsupportedError:  # This pass is XLA's, which chooses for itself.
            chosen = []

        among = {x: j for j, y in enumerate(results) if y.elements == (x := _unspread(y)).elements}
        self.new = [var for var in chosen if var not in among]
        among.update((var, j) for j, var in enumerate(self.new, len(results)))
        self.places = {var: among[var] for var in chosen}

        self.masks_written = call.masks_written
        packed = tuple((among[var], masks[var]) for var in self.new if masks.get(var) in MASKS)
        space = call.space.for_masks([var.aval for var in inputs])
        # A kernel walks along packed bits only in their own order.
        reorders = call.is_transposed or any(each.name == "rev" for each in both.equations)
        if packed and space and not (reorders or call.masks_read or call.masks_written):
            self.space, self.masks_written = space, packed

    def _is_small(self, var: Var) -> bool:
        own = subaxes.uncut(self._placement.of(var))
        return len(own) < long_dims(self.space.shape).bit_count()

    def _is_whole(self, var: Var) -> bool:
        return (
            var.producer is not None
            and not self._is_small(var)
            and bool(self._placement.placed(var))
        )

    def placed(self, var: Var) -> Placed:
        placed = self._placement.placed(var)
        assert placed is not None
        return placed


def _unspread(result: Var) -> Var:
    """What it was before it took the shape of the space."""
    var = flat.before_reshapes(result)
    is_transposed = var.producer is not None and var.producer.name == "transpose"
    return flat.before_reshapes(var.producer.inputs[0]) if var.producer and is_transposed else var


def _transpose(cotangents: Any, *operands: Any, call: RegionPass) -> list[Any]:
    moved = tuple(j for j, g in enumerate(cotangents) if not isinstance(g, ad.Zero))
    known = tuple(i for i, x in enumerate(operands) if not ad.is_undefined_primal(x))
    given = [cotangents[j] for j in moved]
    unknown, run = call.once(_transposed, known, moved, *map(jax.typeof, given))
    if run is None:
        return [None] * len(operands)
    args = [*(operands[i] for i in known), *given]
    run.show_to_checkify(*args)
    return replacing([None] * len(operands), unknown, run(*args))


def _transposed(
    call: RegionPass, known: Sequence[int], moved: Sequence[int], *cotangents: Any
) -> tuple[list[int], RegionPass | None]:
    """Which operands get a cotangent from those of the outputs `moved`, and the pass for that."""
    inputs, outputs = call.body.inputs, [call.body.outputs[j] for j in moved]
    reached = {*outputs, *(var for each in flat.needed(outputs) for var in each.inputs)}
    unknown = [i for i, var in enumerate(inputs) if i not in known and var in reached]
    if not unknown:
        return unknown, None

    def backward(*args: Array) -> Any:
        def linear(*xs: Array) -> list[Array]:
            given = zip([*known, *unknown], [*args[: len(known)], *xs], strict=True)
            return flat.compute(outputs, {inputs[i]: x for i, x in given})

        zeros = (ad.zeros_like_aval(inputs[i].aval) for i in unknown)
        return jax.linear_transpose(linear, *zeros)(list(args[len(known) :]))

    masks = tuple((known.index(i), dtype) for i, dtype in call.masks_read)
    changes = call.derived(call.direction.transposed, len(moved), masks)
    avals = [*(inputs[i].aval for i in known), *cotangents]
    return unknown, call.tracing(backward, avals, **changes)


for _primitive in FUSED:
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
