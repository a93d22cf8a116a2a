"""What every graph must satisfy, and every pass preserve."""

from collections.abc import Iterator

from jaxops.ir.domain import union
from jaxops.ir.graph import Constant, Graph, Iota, Join, Load, Node, Op, Reduce
from jaxops.ir.indexing import Gather, Scatter
from jaxops.ir.loop import Loop, Result
from jaxops.ir.printer import show


def verify(graph: Graph) -> None:
    if faults := list(_faults(graph)):
        raise AssertionError("\n".join([*faults, show(graph)]))


def _faults(graph: Graph) -> Iterator[str]:
    needed = graph.ancestors(store.node for store in graph.stores)
    for n, node in enumerate(graph.nodes):
        rules = {
            "reads only earlier nodes": all(arg < n for arg in node.args),
            "is needed by a store": n in needed,
            "lies in the space": not node.visited & ~graph.every,
        }
        if all(rules.values()):
            rules = _rules(node, [graph.nodes[arg] for arg in node.args], graph)
        yield from (
            f"v{n} breaks the rule: it {rule}" for rule, holds in rules.items() if not holds
        )
    for j, (n, _, dims) in enumerate(graph.stores):
        if graph.nodes[n].dims & ~dims or dims & ~graph.every:
            yield f"store {j} breaks the rule: it holds its value, and lies in the space"


def _rules(node: Node, args: list[Node], graph: Graph) -> dict[str, bool]:
    op, along = node.op, union(arg.dims for arg in args)
    rules = {
        "reads nothing that is only stored": not any(
            isinstance(x.op, Join | Scatter) for x in args
        ),
        "reads a table only by an index": not any(
            graph.nodes[n].is_table for n in node.elementwise_args
        ),
        "loads its index": not node.is_indexing or isinstance(args[1].op, Load),
    }
    match op:
        case Gather():
            rules["varies as its table and its index do"] = args[0].is_table and node.dims == along
        case Scatter():
            rules["visits all that it takes"] = not along & ~node.visited
        case Op() | Join():
            rules["varies as its arguments do"] = bool(args) and node.dims == along
        case Reduce():
            rules["removes what it runs over"] = op.over != 0 and node.dims == along & ~op.over
        case Iota():
            rules["counts along one dimension"] = node.dims.bit_count() == 1
        case Constant():
            rules["does not vary"] = not node.dims
        case Result():
            rules["comes of a loop"] = [type(arg.op) for arg in args] == [Loop]
        case Loop():
            verify(op.body)
            is_loaded = [type(x.op) for x in args] == [Load] * len(op.roles)
            is_given = not graph.space and len(args) == sum(op.input_sizes)
            rules["takes a load for each input, or else each element"] = is_loaded or is_given
            rules["has a body of one thread"] = not op.body.space
            rules["yields what its body stores"] = sum(op.yield_sizes) == len(op.body.stores)
    return rules
