"""The programs that test_processes.py runs in fresh processes. Each prints one line of JSON."""

import json
import sys
from collections import Counter
from pathlib import Path

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests import emulator, hlo
from tests.transformations.cases import operands


def training_step(x, gamma):
    def error(gamma):
        return ((jaxops.pow(jaxops.clip(x, 0.75, 1.75), gamma) - x) ** 2).mean()

    value, gradient = jax.value_and_grad(error)(gamma)
    return value, gamma - 0.5 * gradient


def train(kind):
    """One data-parallel step on every device of every process, or with `kind` None on one."""
    x, gamma = operands((12, 3))
    mesh = None
    if kind:
        mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType[kind],))
        own = np.split(x, jax.process_count())[jax.process_index()]
        x = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), own)
        gamma = jax.make_array_from_process_local_data(NamedSharding(mesh, P()), gamma)
    with jax.set_mesh(mesh):
        compiled = jax.jit(training_step).lower(x, gamma).compile()
        value, gamma = compiled(x, gamma)
    return [value.item(), *gamma.tolist()], compiled


def described(results, compiled):
    rows = [call.operands[0].shape[0] for call in hlo.compiled_calls(compiled)]
    return {"results": results, "rows": rows, "collectives": hlo.collectives(compiled)}


def distributed(port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=60,
    )
    return {kind: described(*train(kind)) for kind in ("Auto", "Explicit")}


def cached(folder, *kinds):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    events = Counter()
    jax.monitoring.register_event_listener(lambda name, **_: events.update([Path(name).name]))
    steps = [train(kind) for kind in (None, *kinds)]
    steps = [(results, "jaxops_kernel" in compiled.as_text()) for results, compiled in steps]
    return {"steps": steps, "hits": events["cache_hits"], "misses": events["cache_misses"]}


def exported(path):
    loaded = jax.export.deserialize(bytearray(Path(path).read_bytes()))
    value, gamma = loaded.call(*operands((12, 3)))
    return [value.item(), *gamma.tolist()]


if __name__ == "__main__":
    emulator.enable(jax.config.jax_platforms == "cpu")
    program = {"distributed": distributed, "cached": cached, "exported": exported}[sys.argv[1]]
    print(json.dumps(program(*sys.argv[2:])))
