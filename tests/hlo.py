"""Reads lowered and compiled programs. Lowering for CUDA needs no GPU."""

import re
from collections import Counter
from math import prod
from typing import NamedTuple

import jax
from jax.extend.mlir import ir

from jaxops.cuda.runtime import TARGET

COLLECTIVES = "all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter"
# Of a compiled program: its name, its types, its opcode and its operands.
INSTRUCTION = r"(%\S+) = (.*?) ([\w-]+)\((.*?)\)"


class Tensor(NamedTuple):
    dtype: str  # As MLIR spells it: "f32", "bf16", "ui2".
    shape: tuple[int, ...]

    @property
    def size(self):
        return prod(self.shape)

    @property
    def bytes(self):
        return self.size * int([*re.findall(r"\d+", self.dtype), 8][0]) // 8


class Operation(NamedTuple):
    name: str  # A jaxops call's is its kernel's, such as "jaxops_clip"; others are "stablehlo.add".
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]  # A kernel's outputs, and then scratch space for each sum.


def lower(fn, *args, platform="cuda"):
    """`fn` may be jitted already, and `args` may be ShapeDtypeStructs."""
    jitted = fn if hasattr(fn, "trace") else jax.jit(fn)
    return jitted.trace(*args).lower(lowering_platforms=(platform,))


def operations(lowered):
    """Every operation in program order. Those of a function appear each time that it is called."""
    functions = {f.sym_name.value: f.operation for f in _bodies(lowered.compiler_ir())}

    def within(parent):
        for op in (op.operation for r in parent.regions for b in r.blocks for op in b.operations):
            if op.name == "func.call":
                yield from within(functions[op.attributes["callee"].value])
            else:
                yield Operation(_name(op), _tensors(op.operands), _tensors(op.results))
                yield from within(op)

    return list(within(functions["main"]))


def calls(lowered):
    """The jaxops custom calls."""
    return [op for op in operations(lowered) if op.name.startswith("jaxops")]


def kernels(fn, *args):
    """The names of the kernels that `fn` launches on a GPU."""
    return [call.name for call in calls(lower(fn, *args))]


def compiled_calls(compiled):
    """The jaxops custom calls after partitioning, with the types that one device sees.

    Types are as HLO spells them: "f32", "u2".
    """
    found = []
    for line in compiled.as_text().splitlines():
        if f'custom_call_target="{TARGET}"' in line:
            results = line.split(" = ", 1)[1].split(" custom-call(")[0]
            operands = re.search(r"operand_layout_constraints=\{((\{.*?\}|[^{}])*)", line)[1]
            name = re.search(r'\bname = \\?"(\w+)', line)[1]
            found.append(Operation(name, parsed(operands), parsed(results)))
    return found


def collectives(compiled, but=None):
    """How many of each kind the compiled program holds, but for those of one type alone."""
    found = re.findall(rf" = (.*) ({'|'.join(COLLECTIVES)})(?:-start)?\(", compiled.as_text())
    return Counter(kind for types, kind in found if {x.dtype for x in parsed(types)} != {but})


def bytes_sent(compiled):
    """Those that one device gets from collectives."""
    sent = re.findall(rf" = (.*) (?:{'|'.join(COLLECTIVES)})(?:-done)?\(", compiled.as_text())
    return sum(x.bytes for types in sent for x in parsed(types))


def _bodies(module):
    return [op for op in module.body.operations if op.operation.name == "func.func"]


def _name(op):
    if op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value == TARGET:
        return ir.DictAttr(op.attributes["mhlo.backend_config"])["name"].value
    return op.name


def _tensors(values):
    types = [value.type for value in values if isinstance(value.type, ir.RankedTensorType)]
    return tuple(Tensor(str(each.element_type), tuple(each.shape)) for each in types)


def parsed(types):
    return tuple(
        Tensor(dtype, tuple(map(int, re.findall(r"\d+", shape))))
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", types)
    )
