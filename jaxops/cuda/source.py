"""A kernel's source: the headers of lib/ that it needs, its program, and its instantiation.

The text is self-contained, so an exported or cached program never meets newer headers. Of the
user's text it holds only snippets. Without a view or a fixed plan it holds no extent, and so serves
many shapes.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxops.cuda.plan import Plan
from jaxops.cuda.program import Program
from jaxops.ir.graph import Op
from jaxops.ir.types import DType, spell

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the headers; an editable install reads them from the checkout.
HEADERS = _PACKAGE / "include" if (_PACKAGE / "include").is_dir() else _PACKAGE.parent / "lib"

# NVRTC only warns of a function that ends, or returns, without its value.
_MUST_RETURN = "#pragma nv_diag_error 940, 117"


def source(name: str, program: Program, plan: Plan, buffers: int) -> str:
    """The buffers are the operands, then the outputs, then scratch space for each sum."""
    graph, layout, ops = program.graph, program.layout, program.graph.ops
    headers = [f"kernels/{plan.template.lower()}.cuh", *["kernels/view.cuh"] * bool(graph.views)]
    headers += ["kernels/gather.cuh"] * bool(graph.tables)

    occupancy = f", {plan.occupancy}" if plan.occupancy else ""
    bounds = f"__launch_bounds__({plan.grids[0].threads}{occupancy})"
    if (cluster := plan.spec.get("cluster", 1)) > 1:
        bounds += f" __cluster_dims__({cluster}, 1, 1)"
    kernels = [f"{plan.template}<jaxops::Spec>"]
    if plan.before:
        kernels.insert(0, f"{plan.before}<jaxops::Spec, Geometry>")
    elif len(plan.grids) > 1:
        kernels.append("Finish<jaxops::Spec, Geometry>")
        headers.append("kernels/finish.cuh")
    entry_points = _entry_point(name, kernels[0], bounds, plan)
    if len(kernels) > 1:
        bounds = f"__launch_bounds__({plan.grids[1].threads})"
        entry_points += _entry_point(f"{name}_finish", kernels[1], bounds, plan)

    return f"""\
{prelude(headers, ops)}
namespace jaxops {{
struct Spec {{
  using Index = u{layout.index_bits};
  static constexpr int kRank = {layout.rank};
  static constexpr bool kHasFastPath = {any(op.has_fast_path for op in ops):d};
{"".join(constant(*member) for member in plan.spec.items())}\
  using Inputs = List<{", ".join(program.inputs.values())}>;
  using Outputs = List<{", ".join(program.outputs)}>;
  using Sums = List<{", ".join(program.outputs[i] for i in program.sums)}>;

{program.body()}
}};
}}
using Buffers = jaxops::Buffers<{buffers}>;
using Geometry = jaxops::{plan.template}<jaxops::Spec>::Geometry;
{entry_points}"""


def prelude(headers: Iterable[str], ops: Sequence[Op]) -> str:
    """These headers, and all else that the operations need."""
    snippets = dict.fromkeys(op.snippet for op in ops if op.snippet)
    return "\n".join([_amalgamate([*headers, *sorted({op.header for op in ops})]), *snippets])


def _entry_point(name: str, kernel: str, bounds: str, plan: Plan) -> str:
    geometry = "const Geometry& geometry = given"
    if plan.spec["fixed"]:
        geometry = f"constexpr Geometry geometry = {{{', '.join(f'{n}u' for n in plan.geometry)}}}"
    return f"""\
extern "C" __global__ void {bounds}
{name}(const Buffers buffers, const Geometry given) {{
  {geometry};
  jaxops::{kernel}{{buffers.at, geometry}}.run();
}}
"""


def trial(op: Op, arity: int, dtype: DType) -> str:
    """The least source that calls a user's function, so that every error in it is the user's."""
    assert op.snippet
    call = op.cuda.format(args=", ".join(f"+x[{i}]" for i in range(arity)))
    kernel = f"namespace jaxops {{ __global__ void trial({spell(dtype)}* x) {{ *x = {call}; }} }}"
    return "\n".join([_amalgamate(["kernels/types.cuh"]), _MUST_RETURN, op.snippet, kernel])


def constant(name: str, value: int) -> str:
    """`vector_dims` is kVectorDims."""
    kind = "Dims" if name.endswith("_dims") else type(value).__name__
    return f"  static constexpr {kind} k{name.title().replace('_', '')} = {value:d};\n"


@functools.cache
def _read(header: str) -> tuple[list[str], str]:
    """What a header includes, and its code without comments or indentation."""
    text = (HEADERS / header).read_text()
    code = re.sub(r'//.*|#include ".*"|#pragma once', "", text)
    lines = filter(None, map(str.strip, code.splitlines()))
    return re.findall(r'#include "(.*)"', text), "\n".join(lines)


def _amalgamate(headers: Iterable[str]) -> str:
    ordered: dict[str, str] = {}

    def visit(header: str) -> None:
        if header not in ordered:
            includes, code = _read(header)
            for include in includes:
                visit(include)
            ordered[header] = code

    for header in headers:
        visit(header)
    return "\n".join(ordered.values())
