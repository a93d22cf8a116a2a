"""The custom call and its attributes, which lib/runtime/record.h reads."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from math import prod
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxops.cuda import runtime
from jaxops.cuda.device import Device
from jaxops.cuda.plan import Grid
from jaxops.cuda.source import trial
from jaxops.ir.graph import Graph, Op
from jaxops.ir.types import SPELLINGS, register

FORMAT_VERSION = 2  # The newest. A call has the oldest version that can describe it.

Attributes = dict[str, Any]


def attributes(
    name: str,
    source: str,
    grids: Sequence[Grid],
    buffers: Sequence[jax.ShapeDtypeStruct],
    geometry: Sequence[int] = (),
    tensors: Sequence[Sequence[int]] | None = None,
    shared_bytes: int = 0,
) -> Attributes:
    made = {
        "version": np.int64(1 if tensors is None else 2),
        "name": name,
        "source": source,
        "digest": hashlib.sha256(source.encode()).hexdigest(),
        "stages": _words(grids),
        "geometry": _words(geometry),
        "buffers": _words([(SPELLINGS[b.dtype].ffi, prod(b.shape)) for b in buffers]),
    }
    if tensors is not None:
        made |= {"tensors": _words(tensors), "shared_bytes": np.int64(shared_bytes)}
    return made | {"checksum": np.int64(runtime.checksum(made))}


def _words(numbers: Sequence[Any]) -> np.ndarray:
    return np.array(numbers, np.uint64).ravel().view(np.int64)


def require_to_run(graphs: Iterable[Graph], device: Device) -> None:
    """Raises now what would otherwise stop the kernel later, far from the user's code."""
    runtime.require_handlers()
    for op, args, dtype, _ in (node for graph in graphs for node in graph.nested()):
        if isinstance(op, Op) and op.snippet:
            runtime.require_to_compile(op.name, trial(op, len(args), register(dtype)), device)


def dump(attributes: Attributes, plan: object, show_graph: Callable[[], str]) -> None:
    if folder := os.environ.get("JAXOPS_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        stem = f"{attributes['name']}_{int(attributes['checksum']) % 2**32:08x}"
        for suffix, text in {
            "graph": show_graph(),
            "plan": plan,
            "cu": attributes["source"],
        }.items():
            Path(folder, f"{stem}.{suffix}").write_text(f"{text}\n")


def call(
    attributes: Attributes, operands: Sequence[jax.Array], results: Sequence[Any], **options: Any
) -> Sequence[jax.Array]:
    """`options` are those of `ffi_call`."""
    # Inside shard_map, the results vary over the same mesh axes as the operands.
    if operands and (like := jax.typeof(operands[0])).manual_axis_type.varying:
        results = [like.update(shape=r.shape, dtype=r.dtype, weak_type=False) for r in results]
    return jax.ffi.ffi_call(runtime.TARGET, results, **options)(*operands, **attributes)
