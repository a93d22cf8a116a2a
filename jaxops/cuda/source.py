"""A kernel's source: the headers of lib/ that it needs, its scalar body, and its instantiation.

The text is self-contained, so an exported or cached program never meets newer headers. It holds
no text from the user. Unless the plan is fixed it holds no extent, and so serves many shapes.
"""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

from jaxops.cuda.dtypes import register, spell
from jaxops.cuda.kernel import Kernel
from jaxops.cuda.layout import Layout
from jaxops.cuda.plan import Plan, Variant
from jaxops.cuda.program import POSITION, Program

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the headers; an editable install reads them from the checkout.
HEADERS = _PACKAGE / "include" if (_PACKAGE / "include").is_dir() else _PACKAGE.parent / "lib"

_TEMPLATE = """\
{headers}
namespace jaxops {{
struct Spec {{
  using Index = u{layout.index_bits};
  static constexpr int kRank = {layout.rank};
  static constexpr bool kHasty = {hasty:d};
{constants}  using Inputs = List<{inputs}>;
  using Outputs = List<{outputs}>;
  using Sums = List<{sums}>;

{body}
}};
}}
using Buffers = jaxops::Buffers<{buffers}>;
using Geometry = jaxops::{template}<jaxops::Spec>::Geometry;
"""

_ENTRY_POINT = """\
extern "C" __global__ void __launch_bounds__({bounds})
{name}(const Buffers buffers, const Geometry given) {{
  {geometry};
  jaxops::{template}<jaxops::Spec>{{buffers.at, geometry}}.run();
}}
"""


def source(kernel: Kernel, layout: Layout, plan: Plan) -> str:
    """The buffers are the operands, then the outputs, then scratch space for each sum."""
    program, variant = kernel.program, plan.variant
    inputs = [f"Input<{i}, {spell(t)}, {along}>" for i, (t, along) in enumerate(layout.inputs)]
    for op, _, dtype in program.instructions:
        if op is POSITION:
            inputs.append(f"Position<{spell(dtype)}, {layout.position}>")

    first_scratch = len(layout.inputs) + len(layout.outputs)
    outputs, sums = [], list[str]()
    for i, ((dtype, along), value) in enumerate(
        zip(layout.outputs, value_types(program), strict=True), len(layout.inputs)
    ):
        if along == layout.every:
            outputs.append(f"Output<{i}, {spell(dtype)}, {value}>")
        else:
            sums.append(f"Sum<{i}, {first_scratch + len(sums)}, {spell(dtype)}, {value}, {along}>")
            outputs.append(sums[-1])

    bounds = f"{variant.threads}" + f", {variant.occupancy}" * bool(variant.occupancy)
    entry_points = [(kernel.name, variant.template, bounds)]
    if any(plan.scratch):
        entry_points.append((f"{kernel.name}_finish", "Finish", "jaxops::kFinishThreads"))
    headers = [f"kernels/{template.lower()}.cuh" for _, template, _ in entry_points]

    geometry = "const Geometry& geometry = given"
    if variant.fixed:
        geometry = f"constexpr Geometry geometry = {{{', '.join(f'{n}u' for n in plan.geometry)}}}"

    text = _TEMPLATE.format(
        headers=_amalgamate([*headers, *sorted({each.op.header for each in program.instructions})]),
        layout=layout,
        constants=_constants(variant),
        inputs=", ".join(inputs),
        outputs=", ".join(outputs),
        hasty=any(each.op.hasty for each in program.instructions),
        sums=", ".join(sums),
        body=_body(program),
        template=variant.template,
        buffers=first_scratch + len(sums),
    )
    return text + "".join(
        _ENTRY_POINT.format(name=name, template=template, bounds=bounds, geometry=geometry)
        for name, template, bounds in entry_points
    )


def _constants(variant: Variant) -> str:
    """Each of the variant's numbers as a member: `pack_dims` is kPackDims."""
    lines = []
    for name, value in vars(variant).items():
        if not isinstance(value, str):
            kind = "Dims" if name.endswith("_dims") else type(value).__name__
            lines.append(
                f"  static constexpr {kind} k{name.title().replace('_', '')} = {value:d};\n"
            )
    return "".join(lines)


def value_types(program: Program) -> list[str]:
    return [spell(register(program.dtypes[n])) for n in program.outputs if n is not None]


@functools.lru_cache(maxsize=1024)
def _body(program: Program) -> str:
    parameters = [f"{spell(register(dtype))} v{i}" for i, dtype in enumerate(program.inputs)]
    constant, positive = [False] * len(parameters), [False] * len(parameters)
    exact = [*program.inputs, *(register(each.dtype) for each in program.instructions)]
    lines = []
    for number, (op, args, dtype) in enumerate(program.instructions, len(program.inputs)):
        hint = op.positive
        constant.append(all(constant[arg] for arg in args) and op is not POSITION)
        positive.append(hint if isinstance(hint, bool) else any(positive[args[i]] for i in hint))
        if op is POSITION:
            parameters.append(f"{spell(dtype)} v{number}")
            continue
        names = [f"v{arg}" for arg in args]
        expression = op.cuda.format(
            *names,
            args=", ".join(names),
            exact=[spell(exact[arg]) for arg in args],
            constant=[int(constant[arg]) for arg in args],
            positive=[int(positive[arg]) for arg in args],
        )
        lines.append(f"const auto v{number} = {expression};")
    parameters += [f"{name}& out{i}" for i, name in enumerate(value_types(program))]
    lines += [f"out{i} = v{number};" for i, number in enumerate(program.outputs)]
    signature = ", ".join(["Haste& haste", *parameters])
    statements = "".join(f"    {line}\n" for line in lines)
    return (
        f"  template <bool Hasty>\n  static JAXOPS_FN void body({signature}) {{\n{statements}  }}"
    )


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
