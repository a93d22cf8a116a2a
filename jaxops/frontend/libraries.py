"""All that `fuse` knows of Flax. A library that nobody has imported has no objects to find."""

import sys
from typing import Any

import jax


def is_state(x: Any) -> bool:
    """Whether it is a pytree that is meant to change in place, as those of NNX are."""
    nnx = _is_a(x, "flax.nnx", "Variable") or _is_a(x, "flax.nnx", "Pytree")
    return nnx and jax.tree_util.is_tree_node(type(x))


def is_live(x: Any) -> bool:
    """Whether it is a module whose state no pytree describes, so that no trace of it can be kept.

    What a bound Linen module does depends on its name, its parents and what has run before it.
    """
    if _is_a(x, "flax.linen", "Module"):
        return x.scope is not None
    return _is_a(x, "flax.nnx", "Pytree") and not is_state(x)


def running_module() -> Any:
    """The Linen module that adopts any module made now, or None."""
    context = getattr(sys.modules.get("flax.linen.module"), "_context", None)
    return getattr(context, "module_stack", [None])[-1]


def _is_a(x: Any, module: str, name: str) -> bool:
    return getattr(sys.modules.get(module), name, None) in type(x).__mro__
