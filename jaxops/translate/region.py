"""The fusion of a region: a jaxpr that lowers to kernels.

Its derivatives and its batched form are fusions of the same kind, whose jaxprs JAX's own
transformations give. So every rule, zero and `stop_gradient` holds as it does without `fuse`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from math import prod
from typing import Any, Self, TypeVar

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jaxops.ir.domain import Shape, is_large
from jaxops.ir.graph import Graph, UnsupportedError
from jaxops.ir.indexing import Gather
from jaxops.ir.types import F32, HALVES
from jaxops.jaxpr import compat, flat, sources
from jaxops.jaxpr.flat import Flat
from jaxops.lowering import cost, xla
from jaxops.lowering.cost import Allowance, Border, Cost
from jaxops.lowering.fusion import Direction, Fusion, Masks, kept_masks
from jaxops.lowering.space import Space, is_automatic, mesh_of
from jaxops.passes import pipeline
from jaxops.passes.algebra import linear_nodes
from jaxops.passes.facts import Facts
from jaxops.passes.precision import is_repeatable
from jaxops.translate import expansions
from jaxops.translate.operator import OperatorFusion
from jaxops.translate.primitives import Kind, is_a, rule_of
from jaxops.translate.translate import translate

_Derived = TypeVar("_Derived")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RegionFusion(Fusion):
    """The cost model judges one that `is_on_trial` when it is lowered or
    differentiated, since only then are its batch and its gradients known. If it loses, it stands
    for its own operations.

    Attributes:
        taken, kept: The jaxpr's inputs that are operands, and its outputs that are wanted.
        linear: How many of its last inputs are tangents or cotangents.
        has_statistics: Whether the region uses the result of a reduction again.
        saves_work: Whether a kernel gains even if it saves no bytes.
        borders: Those of its operands, and then of its outputs.
        convolutions: The bytes that the function's mean convolution writes, as a multiple of its
            own largest array, since a batch multiplies both.
        step_cost: Of a forward pass that has won its trial together with its backward pass.
        is_repeated: Whether XLA does some of its operations too, for other readers.
        is_transposed: Whether some of its arrays lie in memory in another order than the space.
        primal: The fusion that this one is a derivative of.
        notes: What `explain` says of where the region ends.
    """

    jaxpr: Any = None
    taken: tuple[int, ...] = ()
    kept: tuple[int, ...] = ()
    linear: int = 0
    has_statistics: bool = False
    saves_work: bool = False
    borders: tuple[Border, ...] = ()
    convolutions: float = 0
    allowance: Allowance = Allowance()  # noqa: RUF009
    step_cost: Cost | None = None
    is_on_trial: bool = False
    is_repeated: bool = False
    is_transposed: bool = False
    primal: RegionFusion | None = None
    notes: tuple[str, ...] = ()

    def tracing(self, function: Callable[..., Any], avals: Sequence[Any], **changes: Any) -> Self:
        """A fusion like this one that runs `function`."""
        return replace(self, **changes).running(jax.make_jaxpr(function)(*avals))

    def running(self, jaxpr: Any) -> Self:
        taken, kept = (tuple(range(len(side))) for side in (jaxpr.in_avals, jaxpr.out_avals))
        fusion = replace(self, jaxpr=jaxpr, taken=taken, kept=kept)
        pruned, read = fusion._keeping(*[True] * len(kept))
        return fusion if all(read) else pruned  # The first has its body already.

    def once(self, derive: Callable[..., _Derived], *args: Hashable) -> _Derived:
        """`derive(self, *args)`, kept as long as the fusion is, for all the places that bind it."""
        if (key := (derive, *args)) not in self._derivations:
            self._derivations[key] = derive(self, *args)
        return self._derivations[key]

    @functools.cached_property
    def _derivations(self) -> dict[Hashable, Any]:
        return {}

    def __call__(self, *inputs: Array) -> list[Array]:
        """Takes all of the jaxpr's inputs, whether it needs them or not."""
        return self.primitive.bind(*(inputs[i] for i in self.taken), fusion=self)

    def show_to_checkify(self, *inputs: Array) -> None:
        if not self.masks_read:
            self._dead_code(*(inputs[i] for i in self.taken))

    @functools.cached_property
    def is_large(self) -> bool:
        """However large a table is, only the part that is indexed counts."""
        is_indexing = any(is_a(each, Kind.INDEXING) for each in self.body.equations)
        avals = () if is_indexing else (*self.jaxpr.in_avals, *self.jaxpr.out_avals)
        shapes = self.space.shape, *(x.shape for x in avals)
        return any(map(is_large, shapes)) and all(isinstance(n, int) for n in self.space.shape)

    @functools.cached_property
    def sizes(self) -> list[int]:
        """In bytes, one for each of `borders`."""
        avals = *(self.jaxpr.in_avals[i] for i in self.taken), *self.outputs(())
        return [x.size * x.dtype.itemsize for x in avals]

    def forward_cost(self, graph: Graph, in_step: bool) -> Cost:
        has_epilogue = any(border.has_epilogue for border in self.borders)
        kernels = cost.of_pass(graph, is_forward=True, has_epilogue=has_epilogue)
        largest = max(*self.sizes, prod(self.space.shape))  # A pair takes as long as a byte.
        launches = (
            Cost() if graph.scatters else cost.of_launches(kernels, largest, self.convolutions)
        )
        ends = cost.of_values(self.borders, self.sizes, in_step)
        return cost.total([kernels, launches, Cost(saves_work=self.saves_work), *ends])

    @functools.cached_property
    def cost_alone(self) -> Cost | None:
        """None if it is no candidate without a gradient."""
        if not (self.is_on_trial and self.saves_work and self.is_large):
            return None
        try:
            graph = self._graph
        except UnsupportedError:
            return None
        if not self.gains_alone or (self.is_repeated and graph.scatters and not self._may_repeat):
            return None
        allowance = self.allowance.alone * prod(self.space.shape) if graph.scatters else 0
        return self.forward_cost(graph, in_step=False)._replace(allowance=allowance)

    @property
    def _may_repeat(self) -> bool:
        """Whether working out its scatters' terms beside XLA costs no pass and changes nothing."""
        graph = self._graph
        is_exact = is_repeatable(graph, graph.scatters)
        return is_exact and not graph.reductions and not self.may_gather_across_devices

    @property
    def gains_alone(self) -> bool:
        """Whether kernels could gain without a gradient, as two slices that meet cannot."""
        graph = self._graph
        return self.has_statistics or bool(graph.scatters) or any(x.beats_xla for x in graph.ops)

    @property
    def may_gather_across_devices(self) -> bool:
        """Whether it gathers values from a table that may turn out to be sharded. Each such gather
        is then a collective, so none may be done twice."""
        tables = {x.args[0] for x in self._graph.nodes if isinstance(x.op, Gather)}
        primal = tables - linear_nodes(self._graph, self.linear_operands)
        return bool(primal) and is_automatic(mesh_of(self.jaxpr.in_avals))

    @property
    def pays(self) -> bool:
        return super().pays and (
            not self.is_on_trial or bool(self.cost_alone and self.cost_alone.wins)
        )

    @functools.cached_property
    def lost_steps(self) -> list[Cost]:
        """The cost of each step that it has lost, for `explain`."""
        return []

    def _flatten(self, body_of: Callable[[JaxprEqn], Any]) -> Flat:
        inputs, outputs, _ = flat.flatten(self.jaxpr, body_of)
        outputs = [outputs[j] for j in self.kept]
        return Flat([inputs[i] for i in self.taken], outputs, flat.needed(outputs))

    @functools.cached_property
    def body(self) -> Flat:
        return self._flatten(lambda eqn: flat.jit_body(eqn) or expansions.for_derivative(eqn))

    @functools.cached_property
    def _plain_body(self) -> Flat:
        """Without the custom rules, which matter only to derivatives."""
        return self._flatten(flat.any_body)

    @functools.cached_property
    def as_written(self) -> Flat:
        return self._flatten(flat.jit_body)

    def compute(self, *operands: Array) -> list[Array]:
        return self.body.run(operands)

    def without_rules(self, *operands: Array) -> list[Array]:
        def plain(*xs: Array) -> list[Array]:
            return self._plain_body.run(xs, bind_forwards)

        avals = [var.aval for var in self._plain_body.inputs]
        return self.tracing(plain, avals, linear=len(self.linear_operands), primal=None)(*operands)

    @property
    def linear_operands(self) -> list[int]:
        """The operands that are tangents or cotangents."""
        first = len(self.jaxpr.in_avals) - self.linear
        return [k for k, i in enumerate(self.taken) if i >= first]

    def _operations(self, *operands: Array) -> list[Array]:
        return self._plain_body.run(operands, bind_for_xla)

    @functools.cached_property
    def _dead_code(self) -> Callable[..., None]:
        return as_dead_code(self._operations)

    @functools.cached_property
    def _graph(self) -> Graph:
        if 0 in self.space.shape:
            raise UnsupportedError("it has no elements")
        graph = translate(
            self._flatten(lambda eqn: flat.any_body(eqn) or expansions.for_kernel(eqn)),
            self.space.shape,
            self.masks_read,
            self.masks_written,
            self.is_transposed,
        )
        facts = Facts(self.linear_operands, has_statistics=self.has_statistics)
        return pipeline.run(pipeline.Phase.ARITHMETIC, graph, facts)

    def graph(self, operands: Sequence[Any] = ()) -> Graph:
        return self._graph

    @property
    def signature(self) -> Hashable:
        try:
            how = self.primitive, self.implementation, self.pays
            return *how, self.space, self._graph, *self.outputs(())
        except UnsupportedError:
            return self

    @property
    def has_operator(self) -> bool:
        return any("fusion" in each.params for each in self._plain_body.equations)

    @property
    def private(self) -> list[int]:
        """The operands that nothing else needs. A tangent's are its forward pass's too."""
        borders = self.borders[: len(self.taken)] * (self.direction is not Direction.TANGENT)
        return [i for i, border in enumerate(borders) if border.is_private]

    @property
    def spent(self) -> frozenset[int]:
        """Only with no derivative is it known where XLA would keep an array."""
        return frozenset(i for i in self.private if self.primal or not self.borders[i].is_spared)

    @property
    def shared(self) -> frozenset[int]:
        return frozenset(i for i, x in enumerate(self.borders) if x.has_other_readers)

    def shapes_as_made(self, operands: Sequence[Any]) -> list[Shape]:
        return [flat.before_reshapes(var).aval.shape for var in self._plain_body.outputs]

    def value_graph(self) -> Graph:
        return (self.primal or self).graph()

    def outputs(self, operands: Sequence[ShapedArray]) -> list[ShapedArray]:
        return [self.jaxpr.out_avals[j] for j in self.kept]

    def by_xla(self, operands: Sequence[Array]) -> list[Array]:
        if not self.pays:
            return self._operations(*operands)
        try:
            graph = self._graph
        except UnsupportedError:
            return self._operations(*operands)
        if graph.tables:
            return self._operations(*operands)
        return xla.evaluate(graph, self.space, operands)

    def keeping(self, used: Sequence[bool], operands: int) -> tuple[Self, list[bool]]:
        fusion, read = self.once(type(self)._keeping, *used)
        return fusion, list(read)

    def _keeping(self, *used: bool) -> tuple[Self, list[bool]]:
        outputs = [var for var, wanted in zip(self.body.outputs, used, strict=True) if wanted]
        reached = {*outputs, *(var for each in flat.needed(outputs) for var in each.inputs)}
        read = [var in reached for var in self.body.inputs]
        fusion = replace(
            self,
            taken=tuple(i for i, is_read in zip(self.taken, read, strict=True) if is_read),
            kept=tuple(j for j, wanted in zip(self.kept, used, strict=True) if wanted),
            borders=tuple(compress(self.borders, [*read, *used])),
            masks_read=kept_masks(self.masks_read, read),
            masks_written=kept_masks(self.masks_written, used),
        )
        return fusion, read

    def batched(self, axis: int, space: Space, operands: Sequence[Array]) -> list[Array]:
        def mapped(*xs: Array) -> list[Array]:
            axes = [axis if x.shape[axis] == space.shape[axis] else None for x in xs]
            xs = tuple(
                lax.squeeze(x, [axis]) if a is None else x for x, a in zip(xs, axes, strict=True)
            )
            return jax.vmap(self.compute, axes, axis)(*xs)

        operands = space.on_mesh_of(operands).conform(operands, dict(self.masks_read))
        avals = [jax.typeof(x) for x in operands]
        for i, (shape, _) in enumerate(replace(self, space=space).unpacked(avals)):
            sharding = avals[i].sharding.update(spec=space.spec(shape))
            avals[i] = avals[i].update(shape=shape, sharding=sharding)
        fusion = self.tracing(
            mapped, avals, space=space.on_mesh_of(operands), linear=len(self.linear_operands)
        )
        return fusion(*operands)

    def derived(self, direction: Direction, linear: int, read: Masks, written: Masks = ()) -> Any:
        """What `tracing` changes for a derivative."""
        masks = {"masks_read": read, "masks_written": written}
        origin = {"primal": self.primal or self, "is_on_trial": False}
        return {"direction": direction, "linear": linear, **origin, **masks}


def unfused_body(eqn: JaxprEqn) -> Any:
    """For `flatten`. An inner `fuse` is undone, so that its regions can grow."""
    fusion = eqn.params.get("fusion")
    if (
        isinstance(fusion, RegionFusion)
        and fusion.direction is Direction.FORWARD
        and not fusion.primal
    ):
        return fusion.jaxpr if len(fusion.kept) == len(fusion.jaxpr.out_avals) else None
    return flat.jit_body(eqn)


def as_dead_code(function: Callable[..., Any]) -> Callable[..., None]:
    """`checkify` sees only JAX's own primitives, but does not ask whether they are used.

    A `jit` with no results runs nothing, even in a jaxpr that is run equation by equation.
    """

    @jax.jit
    def unused(*args: Any) -> None:
        function(*args)

    return lambda *args: unused(*map(lax.stop_gradient, args)) if compat.is_staging() else None


def bind_for_kernel(eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    if rule_of(eqn).is_irrational and (dtype := jax.typeof(args[0]).dtype) in HALVES:
        with sources.in_place_of(eqn):
            wide = (lax.convert_element_type(x, F32) for x in args)
            return [eqn.primitive.bind(*wide, **eqn.params).astype(dtype)]
    if isinstance(fusion := eqn.params.get("fusion"), OperatorFusion):
        eqn = eqn.replace(params={"fusion": replace(fusion, packs=False)})
    return flat.bind(eqn, args)


def bind_for_xla(eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    """An operator becomes its XLA definition, which XLA can fuse.

    Not a user's: its reference may be slow, or missing.
    """
    if (
        isinstance(fusion := eqn.params.get("fusion"), OperatorFusion)
        and not fusion.function.in_jax
    ):
        outputs = flat.bind(
            eqn.replace(params={"fusion": replace(fusion, implementation="xla")}), args
        )
        fusion.function.show_to_checkify(outputs[0])
        return outputs
    return bind_forwards(eqn, args)


def bind_forwards(eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    """The tangent of a `custom_vjp` becomes the transpose of its backward rule, which can run."""
    if (saved := compat.residuals_of_tangent(eqn)) is not None:
        residuals, tangents = args[:saved], args[saved:]
        pull = jax.linear_transpose(lambda *ts: flat.bind(eqn, [*residuals, *ts]), *tangents)
        zeros = [ad.zeros_like_aval(var.aval) for var in eqn.outvars]
        return jax.linear_transpose(pull, zeros)(tuple(tangents))[0]
    return flat.bind(eqn, args)
