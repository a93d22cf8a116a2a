"""The source of an attention's kernel: its arrays and its holes, as the templates' `Spec`."""

from collections.abc import Sequence
from math import inf, prod

from jaxops.cuda.attention import wgmma
from jaxops.cuda.attention.kernel import PARAMETERS, PART, Buffer, Hole, Kernel, Role
from jaxops.cuda.attention.plan import Plan, shared_bytes
from jaxops.cuda.source import constant, prelude
from jaxops.cuda.statements import Statements
from jaxops.ir.domain import Axes, Shape
from jaxops.ir.graph import Graph, Load
from jaxops.ir.types import spell

_TEMPLATES = {Role.FORWARD: "Forward", Role.MASK: "Mask"}
_OPTIONAL = "Table", "Remainder", "DTotal", "DQ", "DK", "DV", "Saved"
_STATISTICS = "f32 x, f32 most, f32 log2_total"
_SIGNATURES = {
    "masked": ("", ["bool& out0", "bool& out1"]),
    "score": ("f32 x", ["f32& out0"]),
    "weight_and_term": ("f32 x", ["f32& out0", "f32& out1"]),
    "weight": (_STATISTICS, ["f32& out0"]),
    "gradient": (f"{_STATISTICS}, f32 mean, f32 g", ["f32& out0"]),
}

Digit = tuple[int, int, int]  # As in lib/attention/arrays.cuh.


class Emitter:
    def __init__(self, kernel: Kernel, plan: Plan) -> None:
        self._kernel, self._plan, self._sizes = kernel, plan, kernel.sizes
        self._extents = dict(enumerate(kernel.sizes.extents)) | {PART: plan.parts}
        self._batch = (PART, *kernel.batch)
        self._buffers = kernel.operands + kernel.results
        is_bulk = plan.copies_in_bulk
        self._mapped = [*kernel.kept, *kernel.streamed] if is_bulk else []

    def shape(self, buffer: Buffer) -> Shape:
        return (*self._shape(buffer.axes), *buffer.tail)

    def tensors(self) -> list[tuple[int, ...]]:
        """The words that describe each tensor map."""
        places = {buffer.name: i for i, buffer in enumerate(self._buffers)}
        described = []
        for name in self._mapped:
            buffer = self._buffers[places[name]]
            outer, length, inner = (prod(self._shape(each)) for each in self._split(buffer))
            rows = self._plan.rows if name in self._kernel.kept else self._plan.tile
            described.append((places[name], *buffer.tail, inner, length, outer, rows))
        return described

    def source(self, name: str) -> str:
        kernel, plan = self._kernel, self._plan
        template = _TEMPLATES.get(kernel.role, "Backward")
        ops = [op for _, hole in kernel.holes for graph in hole for op in graph.ops]
        widths = [plan.tile, *kernel.summed_widths]
        absent = (x for x in _OPTIONAL if not kernel.has(x))
        members = [
            *self._constants(),
            *(f"  using {x.name} = {self._type(i, x)};\n" for i, x in enumerate(self._buffers)),
            *(f"  using {x} = Absent;\n" for x in absent),
            f"  using Terms = List<{', '.join(x.name for x in kernel.terms)}>;\n",
            *(self._hole(*each) for each in kernel.holes),
        ]
        return f"""\
{prelude([f"attention/{template.lower()}.cuh"], ops)}
{wgmma.definitions(self._sizes.dtype, widths) if plan.warpgroups else ""}
namespace jaxops::attention {{
struct Spec {{
  using Element = {spell(self._sizes.dtype)};
{"".join(members)}}};
}}
namespace jaxops {{ using attention::Spec; }}
using Buffers = jaxops::Buffers<{len(self._buffers)}>;
using TensorMaps = jaxops::attention::TensorMaps<{max(len(self._mapped), 1)}>;
extern "C" __global__ void __launch_bounds__({plan.threads}, {plan.blocks})
{name}(const Buffers buffers, const __grid_constant__ TensorMaps maps) {{
  jaxops::attention::{template}<jaxops::Spec>{{buffers.at, maps.at}}.run();
}}
"""

    def _constants(self) -> list[str]:
        kernel, count = self._kernel, self._sizes.count
        numbers = self._plan._asdict() | dict(kernel.numbers)
        numbers |= {
            "keeps": int(kernel.role),
            "queries": count(self._sizes.queries),
            "keys": count(self._sizes.keys),
            "batches": count(kernel.batch),
            "copies": count(kernel.copies),
            "shared_bytes": shared_bytes(kernel, self._plan),
        }
        return [
            f"  static constexpr f32 k{key.title()} = {x.hex()};\n"
            if isinstance(x, float)
            else constant(key, x)
            for key, x in numbers.items()
            if x != -inf
        ]

    def _shape(self, dims: Axes) -> Shape:
        return tuple(self._extents[d] for d in dims)

    def _split(self, matrix: Buffer) -> tuple[Axes, Axes, Axes]:
        """Its axes before, along and after its rows."""
        rows = self._sizes.keys if self._sizes.keys[0] in matrix.axes else self._sizes.queries
        first = matrix.axes.index(rows[0])
        return matrix.axes[:first], rows, matrix.axes[first + len(rows) :]

    def _digits(self, counted: Axes, axes: Axes, unit: int = 1) -> list[Digit]:
        """From a coordinate that counts through some dimensions, to a place in an array."""
        digits: list[Digit] = []
        for k, d in reversed(list(enumerate(counted))):
            if d in axes and (extent := self._extents[d]) > 1:
                below = prod(self._shape(counted[k + 1 :]))
                stride = unit * prod(self._shape(axes[axes.index(d) + 1 :]))
                if digits and (below, stride) == tuple(digits[-1][1] * n for n in digits[-1][::2]):
                    below, inner, stride = digits.pop()
                    extent *= inner
                digits.append((below, extent, stride))
        whole = prod(self._shape(counted))
        return [(below, extent * (below * extent < whole), step) for below, extent, step in digits]

    def _type(self, place: int, buffer: Buffer) -> str:
        if buffer.is_matrix:
            outer, rows, inner = self._split(buffer)
            number = self._mapped.index(buffer.name) if buffer.name in self._mapped else -1
            sizes = prod(self._shape(rows)), prod(self._shape(inner)), *buffer.tail
            parts = place, number, spell(buffer.dtype), *sizes
            indices = (_spelled(self._digits(self._batch, each)) for each in (outer, inner))
            return f"Matrix<{', '.join(map(str, (*parts, *indices)))}>"
        coordinates = self._batch, self._sizes.queries, self._sizes.keys
        batch, query, key = (self._digits(x, buffer.axes, prod(buffer.tail)) for x in coordinates)
        if buffer.tail:
            query, key = [(1, 0, buffer.tail[1])], [(1, 0, 1)]
        is_even = self._sizes.count(self._sizes.keys) % 2 == 0
        has_pairs = is_even and key == [(1, 0, 1)] and buffer.dtype.itemsize <= 4
        digits = ", ".join(map(_spelled, (batch, query, key)))
        return f"Array<Spec, {place}, {spell(buffer.dtype)}, {digits}, {has_pairs:d}>"

    def _load(self, operand: int) -> str:
        queries, keys = self._sizes.queries, self._sizes.keys
        if (k := operand - len(PARAMETERS)) < 0:
            return PARAMETERS[operand]
        if k >= len(queries + keys):
            return f"Extra{k - len(queries + keys)}::load(at)"
        counted, name = (queries, "query") if k < len(queries) else (keys, "key")
        digits = _spelled(self._digits(counted, ((queries + keys)[k],)))
        return f"i32({digits}::of({name}_of<Spec>(at)))"

    def _body(self, graph: Graph, outputs: int) -> str:
        lines = [
            f"const auto v{n} = {self._load(node.op.operand)};"
            for n, node in enumerate(graph.nodes)
            if isinstance(node.op, Load)
        ]
        lines += Statements(graph).statements(range(len(graph.nodes)))
        lines += [
            f"out{j} = v{store.node};" if j < outputs else f"terms[{j - outputs}] = v{store.node};"
            for j, store in enumerate(graph.stores)
        ]
        return "".join(f"      {line}\n" for line in lines)

    def _hole(self, name: str, hole: Hole) -> str:
        inputs, outputs = _SIGNATURES[name]
        parameters = "Point at", inputs, *outputs, "f32* terms" * (name == "gradient")
        general, plain = (self._body(graph, len(outputs)) for graph in hole)
        return f"""
  template <bool Plain, bool Fast = false>
  static JAXOPS_FN void {name}({", ".join(filter(None, parameters))}) {{
    [[maybe_unused]] FastPath fast;
    if constexpr (Plain) {{
{plain}    }} else {{
{general}    }}
  }}
"""


def _spelled(digits: Sequence[Digit]) -> str:
    return f"Digits<{', '.join(f'Digit<{a}, {b}, {c}>' for a, b, c in digits)}>"
