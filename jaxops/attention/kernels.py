"""The kernels of an attention's two passes, and their launches on one device."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops.attention import masks
from jaxops.attention.definition import FACTORS, Attention
from jaxops.attention.holes import Holes
from jaxops.cuda.attention import call, plan
from jaxops.cuda.attention.kernel import CELL, PART, Buffer, Hole, Kernel, Role
from jaxops.cuda.device import Device
from jaxops.ir.domain import Axes, ceil_div
from jaxops.ir.graph import Graph
from jaxops.ir.types import BOOL, F32, U8

_OUTPUTS = "O", "Most", "Total", "Remainder"
_GRADIENTS = "DQ", "DK", "DV"
GRAIN = 8  # A width is padded to a multiple of this, so that rows start on 16 bytes.


class Kernels:
    """For inputs of certain shapes."""

    def __init__(self, attention: Attention, inputs: Sequence[Any], device: Device) -> None:
        self._attention, self._device = attention, device
        sizes = attention.sizes(inputs)
        self._widths = sizes.key_width, sizes.key_width, sizes.value_width
        key, _, value = padded = [GRAIN * ceil_div(n, GRAIN) for n in self._widths]
        self.sizes = sizes._replace(key_width=key, value_width=value)
        self._batch = attention.row_axes[: -len(attention.queries)]

        names = ["Q", "K", "V", *(f"Extra{i}" for i in range(len(attention.axes) - FACTORS))]
        self._inputs = [
            Buffer(name, x.dtype, axes, tuple(padded[i : i + 1]))
            for i, (name, x, axes) in enumerate(zip(names, inputs, attention.axes, strict=False))
        ]
        self._outputs = [
            Buffer(name, dtype, axes, (value,) * (name in ("O", "Remainder")))
            for name, (axes, dtype) in zip(_OUTPUTS, attention.outputs(saves=True), strict=False)
        ]
        result = self._outputs[0]._replace(name="DO", dtype=sizes.dtype)
        self._cotangents = [result, Buffer("DTotal", F32, attention.row_axes)]
        self._check = Buffer(f"Extra{len(names) - FACTORS}", BOOL, ())
        self._holes = Holes(attention.scoring, lambda x: self._batch_of(x) != self._batch)

    def forward(self, saves: bool) -> list[Kernel]:
        holes, scale = self._holes.forward()
        results = self._outputs[: len(self._attention.outputs(saves))]
        return [*self._mask, self._kernel(Role.FORWARD, [], results, holes, scale)]

    def backward(self, moving: Sequence[int], cotangents: int) -> list[Kernel]:
        """For the gradients of these inputs, from the cotangents of so many outputs."""
        sizes, roles = self.sizes, {i: self._role_for(i) for i in moving}
        given = self._cotangents[:1]
        kernels = [*self._mask]
        of_queries = [i for i in moving if roles[i] is Role.QUERIES]
        if self._attention.has_softmax:
            saved = Buffer("Saved", F32, self._batch, (CELL * sizes.cells(sizes.queries), 4))
            read = self._cotangents[:cotangents] + self._outputs
            kernels.append(self._summing(Role.QUERIES, of_queries, read, [saved]))
            given = [*given, saved]
        elif of_queries:
            kernels.append(self._summing(Role.QUERIES, of_queries, given))

        if of_keys := [i for i in moving if roles[i] is Role.KEYS]:
            both = self._summing(Role.KEYS, of_keys, given)
            if 2 in of_keys and len(of_keys) > 1 and not plan.is_roomy(both, self._device):
                rest = [i for i in of_keys if i != 2]
                kernels += [self._summing(Role.KEYS, each, given) for each in ([2], rest)]
            else:
                kernels.append(both)
        of_pairs = (i for i in moving if roles[i] is Role.PAIRS)
        return kernels + [self._summing(Role.PAIRS, [i], given) for i in of_pairs]

    def fit(self, kernels: Iterable[Kernel]) -> bool:
        return all(plan.plan(each, self._device) for each in kernels)

    def run_forward(self, inputs: Sequence[Array], saves: bool, prefetch: bool) -> list[Array]:
        kernels = self.forward(saves)
        arrays = self._run(kernels, zip(self._inputs, inputs, strict=True), prefetch)
        results = ((x, arrays[x.name]) for x in kernels[-1].results)
        return [y[..., : self._widths[2]] if x.is_matrix else y for x, y in results]

    def run_backward(
        self, operands: Sequence[Array], moving: Sequence[int], prefetch: bool
    ) -> list[Array]:
        """The operands are the inputs, the saved outputs, and then the cotangents."""
        known = self._inputs + self._outputs * self._attention.has_softmax
        kernels = self.backward(moving, len(operands) - len(known))
        arrays = self._run(kernels, zip(known + self._cotangents, operands, strict=False), prefetch)
        results = {x.name: x for kernel in kernels for x in kernel.results}

        def gradient(i: int) -> Array:
            own, sums = self._inputs[i], results[_name_of(i)]
            others = [k for k, d in enumerate(sums.axes) if d not in own.axes]
            left = [d for d in sums.axes if d in own.axes]
            order = [*map(left.index, own.axes), *[len(left)] * own.is_matrix]
            y = arrays[sums.name]
            if (slope := arrays.get(f"TermSlope{i - FACTORS}")) is not None:
                y += jnp.where(slope == 0, 0, slope * _error_of_means(arrays))
            y = lax.transpose(lax.reduce_sum(y, others), order).astype(own.dtype)
            return y[..., : self._widths[i]] if own.is_matrix else y

        return list(map(gradient, moving))

    def _run(
        self, kernels: Sequence[Kernel], given: Iterable[tuple[Buffer, Array]], prefetch: bool
    ) -> dict[str, Array]:
        def conformed(buffer: Buffer, x: Array) -> Array:
            if buffer.is_matrix and (missing := buffer.tail[0] - x.shape[-1]):
                x = jnp.pad(x, [(0, 0)] * len(buffer.axes) + [(0, missing)])
            return x.astype(buffer.dtype)

        arrays = {buffer.name: conformed(buffer, x) for buffer, x in given}
        if self._holes.mask and self._holes.mask.needs_check:
            q, k = (jnp.abs(arrays[name]).max().astype(F32) for name in ("Q", "K"))
            arrays[self._check.name] = ~(q * k * self.sizes.key_width < masks.CHECKED)
        for kernel in kernels:
            arrays |= call.launch(kernel, self._device, arrays, prefetch)
        return arrays

    def _extras_of(self, graphs: Iterable[Graph]) -> list[Buffer]:
        read = self.sizes.extras_of(graphs)
        return [x for i, x in enumerate([*self._inputs[FACTORS:], self._check]) if i in read]

    def _batch_of(self, graph: Graph) -> Axes:
        return tuple(d for d in self._batch if any(d in x.axes for x in self._extras_of([graph])))

    @property
    def _mask(self) -> list[Kernel]:
        if not self._holes.mask:
            return []
        sizes, hole = self.sizes, self._holes.masked
        batch = self._batch_of(hole.general)
        table = Buffer("Table", U8, batch, (sizes.cells(sizes.queries), sizes.cells(sizes.keys)))
        extras = tuple(self._extras_of(hole))
        return [Kernel(Role.MASK, sizes, batch, extras, (table,), (("masked", hole),))]

    def _role_for(self, i: int) -> Role:
        """That of the kernel that sums an input's gradient."""
        axes = set(self._inputs[i].axes)
        if axes.isdisjoint(self.sizes.keys):
            return Role.QUERIES
        return Role.KEYS if axes.isdisjoint(self.sizes.queries) else Role.PAIRS

    def _summing(
        self,
        role: Role,
        moving: Sequence[int],
        read: Sequence[Buffer],
        saved: Sequence[Buffer] = (),
    ) -> Kernel:
        """XLA finishes a sum over batches that only some of the kept inputs share."""
        queries, keys = self.sizes.queries, self.sizes.keys
        kept = {Role.QUERIES: range(len(self._inputs)), Role.KEYS: [1, 2, *moving]}.get(
            role, moving
        )
        owned = [d for d in self._batch if any(d in self._inputs[i].axes for i in kept)]
        rows = {Role.QUERIES: queries, Role.KEYS: keys, Role.PAIRS: queries + keys}[role]

        def sums(i: int) -> Buffer:
            _, dtype, axes, tail = self._inputs[i]
            missing = [d for d in (*owned, *rows) if d not in axes]
            if tail or (role is Role.PAIRS and not missing):
                return Buffer(_name_of(i), F32 if missing else dtype, (PART, *missing, *axes), tail)
            return Buffer(_name_of(i), F32, (PART, *owned, *rows))

        extras = [i - FACTORS for i in moving if i >= FACTORS]
        with_slopes = bool(saved and extras)
        names = [*(f"TermSlope{i}" for i in extras), "TermExcess"] * with_slopes
        slopes = (Buffer(name, F32, (PART, *owned, *rows)) for name in names)
        holes, scale = self._holes.backward([i + len(queries + keys) for i in extras], with_slopes)
        kernel = self._kernel(role, read, [*map(sums, moving), *slopes, *saved], holes, scale)
        copies = tuple(d for d in self._batch if d not in owned)
        return kernel._replace(batch=(*owned, *copies), copies=copies)

    def _kernel(
        self,
        role: Role,
        read: Sequence[Buffer],
        results: Sequence[Buffer],
        holes: dict[str, Hole],
        scale: float,
    ) -> Kernel:
        extras = self._extras_of(hole.general for hole in holes.values())
        tables = (x for mask in self._mask for x in mask.results)
        operands = *self._inputs[:FACTORS], *extras, *tables, *read
        numbers = {"scale": scale, "empty_is_nan": self._attention.empty_is_nan}
        members = tuple(holes.items()), tuple((self._holes.numbers | numbers).items())
        return Kernel(role, self.sizes, self._batch, operands, tuple(results), *members)


def _name_of(i: int) -> str:
    """That of an input's gradient."""
    return _GRADIENTS[i] if i < FACTORS else f"Term{i - FACTORS}"


def _error_of_means(arrays: dict[str, Array]) -> Array:
    """A row's mean comes from rounded weights. Its error shows as a sum of the scores' gradients
    that should not be there, and would add up in the gradient of a temperature."""
    excess = arrays["TermExcess"].sum(0, keepdims=True)
    return excess - (arrays["DTotal"] * arrays["Total"])[None] if "DTotal" in arrays else excess
