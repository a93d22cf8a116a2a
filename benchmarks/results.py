"""A run's results: what machine made them, and their file."""

import json
import os
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.job import Record

# How far a step's wall time may exceed its kernel time, beyond what a single launch shows.
WALL_ALLOWANCE_US = 45.0
# The wall time of a shorter call is the host's time to queue it, and says nothing of the GPU.
HOST_BOUND_US = 120.0


def describe_machine() -> dict[str, Any]:
    """The card and the versions, found without starting CUDA in this process."""
    machine: dict[str, Any] = {"card": "CPU", "gpu_bytes": 0, "versions": {}}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = ["--query-gpu=name,memory.total,driver_version", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.check_output(["nvidia-smi", f"--id={visible}", *query], text=True)
    except (OSError, subprocess.CalledProcessError):
        pass
    else:
        card, mebibytes, driver = (part.strip() for part in answer.split(","))
        machine.update(card=card, gpu_bytes=int(mebibytes) * 2**20, versions={"driver": driver})
    for package in ("jaxops", "jax", "torch"):
        for distribution in metadata.distributions(name=package):
            machine["versions"].setdefault(package, distribution.version)
    return machine


@dataclass
class Run:
    machine: dict[str, Any]
    shrunken: bool = False
    seed: int = 0
    records: list[Record] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> "Run":
        return cls(**json.loads(path.read_text()))

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that a killed run leaves a whole one."""
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(json.dumps(vars(self)))
        partial.replace(path)

    @property
    def copy(self) -> Record | None:
        return next((r for r in self.records if r["suite"] == "copy" and "kernel_us" in r), None)

    @property
    def bytes_per_us(self) -> float | None:
        copy = self.copy
        return copy["floor_bytes"] / copy["kernel_us"] if copy else None

    def derived(self) -> list[Record]:
        """The records, with the figures that depend on this run's plain copy."""
        copy, bandwidth = self.copy, self.bytes_per_us
        records = [dict(record) for record in self.records]
        for record in records:
            if copy and "floor_bytes" in record:
                record["floor_us"] = record["floor_bytes"] / bandwidth
                # PyTorch's trace shows its copies; JAX's show only as unexplained wall time.
                launch_us = copy["wall_us"] - copy["kernel_us"]
                excess_us = record["wall_us"] - record["kernel_us"] - launch_us
                telling = record["kernel_us"] > HOST_BOUND_US
                record["hidden_us"] = record.get("copy_us", excess_us * telling)
        return records


def merge(runs: Iterable[Run]) -> list[Record]:
    """The records of several runs. Where two measured the same thing, the later one counts."""
    keys = ("suite", "name", "dtype", "mode", "variant")
    merged = {tuple(r[key] for key in keys): r for run in runs for r in run.derived()}
    return sorted(merged.values(), key=lambda record: record["order"])


def is_fault(record: Record) -> bool:
    """Whether a job failed, or jaxops gave a wrong result. A peer's inaccuracy is only noted."""
    wrong = not record.get("correct", True) and record["variant"] not in ("xla", "torch")
    return wrong or "failure" in record
