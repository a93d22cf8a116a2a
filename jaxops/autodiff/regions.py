"""A region's primitives, and their derivatives: JAX's own, of the region's jaxpr."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array
from jax.interpreters import ad

from jaxops.autodiff import prod, residuals, steps
from jaxops.autodiff.jvp import linearised, moving_among, replacing, zero_tangent
from jaxops.ir.domain import long_dims
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.types import MASKS
from jaxops.jaxpr import flat
from jaxops.jaxpr.flat import Var
from jaxops.lowering import primitive
from jaxops.lowering.cost import Border
from jaxops.lowering.fusion import Direction
from jaxops.translate.axes import looped
from jaxops.translate.inference import Placement
from jaxops.translate.placed import Placed, reshaped
from jaxops.translate.primitives import Kind, is_a
from jaxops.translate.region import RegionFusion

FUSED = primitive.family("fused")

# From a fusion's operands and the tangents that are not zero, to the same two of its outputs.
Push = Callable[[Sequence[Array], Sequence[Array]], tuple[list[Array], list[Array]]]


def _jvp(primals: Any, tangents: Any, *, fusion: RegionFusion) -> tuple[Any, Any]:
    moving = moving_among(primals, tangents)
    moved, push = fusion.once(_pushforward, *moving)
    outputs, values = push(primals, [tangents[i] for i in moving])
    return outputs, replacing(list(map(zero_tangent, outputs)), moved, values)


def _pushforward(fusion: RegionFusion, *moving: int) -> tuple[list[int], Push]:
    """Which outputs have tangents, and the function that gives the outputs and those."""
    avals = [var.aval for var in fusion.body.inputs]
    sums = any(long_dims(fusion.space.shape) & ~long_dims(avals[i].shape) for i in moving)
    may_win = not fusion.is_on_trial or (fusion.is_large and (fusion.saves_work or sums))
    if moving and may_win:
        both, moved = linearised(lambda *xs: fusion.body.run(xs, prod.bind), avals, moving)
        if moved and (push := _as_kernels(fusion, both, moving, moved)):
            return moved, push

    written = fusion.as_written
    plain, moved = (
        linearised(lambda *xs: written.run(xs), avals, moving) if moving else (written, [])
    )
    if not moved:
        return moved, lambda primals, _: (fusion.primitive.bind(*primals, fusion=fusion), [])

    # A scatter may still be a kernel, though XLA does the rest of the step.
    made, alone = map(_unspread, plain.outputs[: -len(moved)]), replace(fusion, is_repeated=True)
    scattered = {j: x for j, x in enumerate(made) if is_a(x.producer, Kind.SCATTER) and alone.pays}

    def by_xla(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
        given = dict(zip(plain.inputs, [*primals, *tangents], strict=True))
        if scattered:
            outputs = alone.primitive.bind(*primals, fusion=alone)
            given.update((x, reshaped(outputs[j], x.aval.shape)) for j, x in scattered.items())
        values = flat.compute(plain.outputs, given)
        return values[: -len(moved)], values[-len(moved) :]

    return moved, by_xla


def _as_kernels(
    fusion: RegionFusion, both: flat.Flat, moving: Sequence[int], moved: Sequence[int]
) -> Push | None:
    """None if they lose. Forward mode follows the verdict on a forward and a backward pass."""
    first, second, places = _in_two_fusions(fusion, both, moving, moved)
    if fusion.is_on_trial:
        known = tuple(k for k in range(len(second.taken)) if k not in second.linear_operands)
        _, backward = second.once(_transposed, known, tuple(range(len(moved))), *second.outputs(()))
        count = len(fusion.taken)
        saved = [k for k in second.taken if k < count]
        saved += [count + j for j in places if j < len(fusion.kept)]
        costs = steps.costs(fusion, first, backward, [*moving, *(count + j for j in moved)], saved)
        if (way := next((way for way, step in costs.items() if step.wins), None)) is None:
            fusion.lost_steps.extend(costs.values())
            return None
        if way is steps.Forward.BY_XLA:
            first = replace(first, implementation="xla")
            second = replace(second, step_cost=costs[way])
        else:
            first = replace(first, step_cost=costs[way])

    def push(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
        outputs = first(*primals)
        return outputs[: len(fusion.kept)], second(
            *primals, *(outputs[j] for j in places), *tangents
        )

    return push


def _in_two_fusions(
    fusion: RegionFusion, both: flat.Flat, moving: Sequence[int], moved: Sequence[int]
) -> tuple[RegionFusion, RegionFusion, list[int]]:
    """This one, which also writes what is saved; one for the tangents; and the outputs of the
    first that the second reads."""
    avals, count = [var.aval for var in fusion.body.inputs], len(fusion.kept)
    inputs, linear = both.inputs[: len(avals)], both.inputs[len(avals) :]
    results, pushed = both.outputs[:count], both.outputs[count:]
    saved = _Saved(fusion, both, inputs, results, pushed)

    def forward(*xs: Array) -> list[Array]:
        values = flat.compute([*results, *saved.new], dict(zip(inputs, xs, strict=True)))
        new = zip(saved.new, values[count:], strict=True)
        return [*values[:count], *(saved.placed(var).to_space(x) for var, x in new)]

    changes = fusion.derived(fusion.direction, 0, fusion.masks_read, saved.masks_written)
    first = fusion.tracing(forward, avals, space=saved.space, borders=(), **changes)

    def tangent(*xs: Array) -> list[Array]:
        values = dict(zip([*inputs, *saved.places, *linear], xs, strict=True))
        values.update(
            (v, saved.placed(v).from_space(values[v], v.aval.shape)) for v in saved.places
        )
        return flat.compute(pushed, values)

    places = list(saved.places.values())
    masks = [(len(avals) + places.index(j), t) for j, t in saved.masks_written if j in places]
    direction = fusion.direction or Direction.TANGENT
    changes = fusion.derived(direction, len(linear), (*fusion.masks_read, *masks))
    kept = [first.jaxpr.out_avals[j] for j in places]
    # A tangent has the border of its value, so that the backward pass can read off a gradient's.
    borders = (Border(),) * (len(avals) + count) if fusion.primal else fusion.borders
    changes["borders"] = (
        *borders[: len(avals)],
        *[Border()] * len(kept),
        *(borders[i] for i in moving),
        *(borders[len(avals) + j] for j in moved),
    )
    second = fusion.tracing(
        tangent, [*avals, *kept, *(x.aval for x in linear)], space=saved.space, **changes
    )
    unsaved = (Border() if i in second.taken else borders[i] for i in first.taken)
    return replace(first, borders=(*unsaved, *[Border()] * len(first.kept))), second, places


class _Saved:
    """The values that go from a forward pass to its derivative, as outputs of the space's rank.

    Attributes:
        places: The output that holds each.
        new: Those that are not among the results already.
    """

    def __init__(
        self,
        fusion: RegionFusion,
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
        self.space = fusion.space
        try:
            self._placement = Placement(flat.Flat([*inputs], [*results], known), fusion.space.shape)
            masks = {} if fusion.has_statistics else residuals.masks(known)
            whole = {y: y.aval.dtype for y in map(_unspread, results)}
            whole |= residuals.narrowed(known, {inputs[i] for i in fusion.private})
            offers = {var: dtype for var, dtype in (whole | masks).items() if self._is_whole(var)}
            chosen = residuals.statistics(pushed, known, self._is_small)
            chosen += residuals.fewer_bytes(pushed, chosen, offers)
            chosen = [var for var in chosen if self._placement.placed(var)]
        except UnsupportedError:  # This fusion is XLA's, which chooses for itself.
            chosen = []

        among = {x: j for j, y in enumerate(results) if y.elements == (x := _unspread(y)).elements}
        self.new = [var for var in chosen if var not in among]
        among.update((var, j) for j, var in enumerate(self.new, len(results)))
        self.places = {var: among[var] for var in chosen}

        self.masks_written = fusion.masks_written
        packed = tuple((among[var], masks[var]) for var in self.new if masks.get(var) in MASKS)
        space = fusion.space.for_masks([var.aval for var in inputs])
        # A kernel reads packed bits only in their own order.
        reorders = fusion.is_transposed or any(is_a(each, Kind.REVERSAL) for each in both.equations)
        if packed and space and not (reorders or fusion.masks_read or fusion.masks_written):
            self.space, self.masks_written = space, packed

    def _is_small(self, var: Var) -> bool:
        own = looped(self._placement.of(var))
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
    is_transposed = is_a(var.producer, Kind.TRANSPOSE)
    return flat.before_reshapes(var.producer.inputs[0]) if var.producer and is_transposed else var


def _transpose(cotangents: Any, *operands: Any, fusion: RegionFusion) -> list[Any]:
    moved = tuple(j for j, g in enumerate(cotangents) if not isinstance(g, ad.Zero))
    known = tuple(i for i, x in enumerate(operands) if not ad.is_undefined_primal(x))
    given = [cotangents[j] for j in moved]
    unknown, run = fusion.once(_transposed, known, moved, *map(jax.typeof, given))
    if run is None:
        return [None] * len(operands)
    args = [*(operands[i] for i in known), *given]
    run.show_to_checkify(*args)
    gradients = (
        g if g.dtype == operands[i].aval.dtype else g.astype(operands[i].aval.dtype)
        for i, g in zip(unknown, run(*args), strict=True)
    )
    return replacing([None] * len(operands), unknown, list(gradients))


def _transposed(
    fusion: RegionFusion, known: Sequence[int], moved: Sequence[int], *cotangents: Any
) -> tuple[list[int], RegionFusion | None]:
    """Which operands get a cotangent from those of the outputs `moved`, and the fusion for that."""
    inputs, outputs = fusion.body.inputs, [fusion.body.outputs[j] for j in moved]
    reached = {*outputs, *(var for each in flat.needed(outputs) for var in each.inputs)}
    unknown = [i for i, var in enumerate(inputs) if i not in known and var in reached]
    if not unknown:
        return unknown, None

    def backward(*args: Array) -> Any:
        def linear(*xs: Array) -> list[Array]:
            given = zip([*known, *unknown], [*args[: len(known)], *xs], strict=True)
            return flat.compute(outputs, {inputs[i]: x for i, x in given})

        zeros = (ad.zeros_like_aval(inputs[i].aval) for i in unknown)
        gradients = jax.linear_transpose(linear, *zeros)(list(args[len(known) :]))
        types = (fusion.borders[i].gradient_type for i in unknown)
        return [g if t is None else g.astype(t) for g, t in zip(gradients, types, strict=True)]

    masks = tuple((known.index(i), dtype) for i, dtype in fusion.masks_read)
    changes = fusion.derived(fusion.direction.transposed, len(moved), masks)
    read = *known, *(len(inputs) + j for j in moved)
    changes["implementation"] = fusion.implementation if fusion.pays else "xla"
    changes["borders"] = (*(fusion.borders[k] for k in read), *[Border()] * len(unknown))
    avals = [*(inputs[i].aval for i in known), *cotangents]
    return unknown, fusion.tracing(backward, avals, **changes)


for _primitive in FUSED:
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
