"""A graph as text. Node n is `vn`, as in a kernel's source, and the dimensions are i, j, k..."""

import re
import textwrap
from string import ascii_lowercase

from jaxops.ir.domain import Dims, Domain, axes_of
from jaxops.ir.graph import Graph, Iota, Join, Load, Node, Op, Reduce
from jaxops.ir.indexing import Gather, Scatter
from jaxops.ir.loop import Loop, Result, spans
from jaxops.ir.types import RECORD, DType, spell
from jaxops.ir.views import View


def show(graph: Graph, domain: Domain | None = None) -> str:
    """With a domain, it is shown as a kernel."""
    head = " ".join(f"{_names(1 << d)}={n}" for d, n in enumerate(graph.space))
    if domain is not None:
        kinds = (f"{kind} {_names(dims)}" for kind, dims in domain._asdict().items() if dims)
        head += f" ({', '.join(kinds)})"
    lines = [f"v{n}: {_type(x.dtype, x.dims)} = {_node(x)}" for n, x in enumerate(graph.nodes)]
    lines += [
        f"store {j}: {_type(x.dtype, x.dims)} = v{x.node}" for j, x in enumerate(graph.stores)
    ]
    body = textwrap.indent("\n".join(lines), "  ")
    return f"{'graph' if domain is None else 'kernel'} {head}".rstrip() + f"\n{body}"


def _names(dims: Dims) -> str:
    return ",".join(ascii_lowercase[(8 + d) % 26] + "'" * (d // 26) for d in axes_of(dims))


def _type(dtype: DType, dims: Dims) -> str:
    return f"{'record' if dtype == RECORD else spell(dtype)}[{_names(dims)}]"


def _node(node: Node) -> str:
    args = [f"v{n}" for n in node.args]
    match op := node.op:
        case Op():  # Plumbing has no name, but its C++ does.
            name = op.name or next(iter(re.findall(r"(?<![{\w])[a-z][\w:]*", op.cuda)), "op")
            return f"{name}({', '.join(args)})"
        case Load():
            return f"load {op.operand}{_view(op.view)}"
        case Iota():
            return "iota"
        case Reduce():
            return f"{op.reducer.name}({', '.join(args)}) over {_names(op.over)}"
        case Gather():
            return f"{args[0]}[{args[1]}]"
        case Scatter():
            how = " clamped" * op.clamps + " sorted" * op.is_sorted
            sent = f"{op.reducer.name}({args[2]}) over {_names(op.over)}"
            return f"{args[0]}[{args[1]}{how}] <- {sent}{_view(op.view)}"
        case Join():
            parts = (arg + _view(view) for arg, view in zip(args, op.views, strict=True))
            return f"join({', '.join(parts)})"
        case Loop():
            return _loop(op, args)
        case Result():
            element = f"[{op.element}]" * (op.element is not None)
            return f"{op.kind.name.lower()} {op.source}{element} of {args[0]}"
    return str(node.constant)


def _loop(loop: Loop, args: list[str]) -> str:
    time, is_inner = loop.time, len(args) > len(loop.roles)
    given = (
        [" ".join(args[k] for k in each) for each in spans(loop.input_sizes)] if is_inner else args
    )
    parts = (
        f"{role.name.lower()} {arg}" + f" x{size}" * (size > 1) + f" <- yield {k}" * (k is not None)
        for arg, role, size, k in zip(given, loop.roles, loop.input_sizes, loop.nexts, strict=True)
    )
    steps = f"{loop.steps} steps{' back' * time.reverse}"
    head = f"loop({', '.join(parts)}) "
    head += f"for {steps}" if loop.goes_on is None else f"while yield {loop.goes_on}"
    head += f" in chunks of {time.chunk}" * bool(time.chunk)
    return f"{head}\n{textwrap.indent(show(loop.body), '  ')}"


def _view(view: View) -> str:
    if view.is_table:
        d, length, _ = view.indexed
        return f" {{table of {length} along {_names(1 << d)}}}"
    parts = [f"{_names(1 << d)} from {start} of {length}" for d, length, start in view.windows]
    parts += [f"{_names(view.flipped)} flipped"] * bool(view.flipped)
    parts += [f"laid out {','.join(_names(1 << d) for d in view.order)}"] * bool(view.order)
    parts += ["in pairs"] * (view.pairs_of is not None)
    return f" {{{'; '.join(parts)}}}" if parts else ""
