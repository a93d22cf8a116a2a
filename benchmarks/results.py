"""A run's results: what machine made them, and their file."""

import json
import os
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.runner.job import LABELS, VARIANTS, Record

# How far a step's wall time may exceed its kernel time, beyond what a single launch shows.
WALL_ALLOWANCE_US = 45.0
# The wall time of a shorter call is the host's time to queue it, and says nothing of the GPU.
HOST_BOUND_US = 120.0


def describe_machine() -> dict[str, Any]:
    """The card and the versions, found without starting CUDA in this process."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = ["--query-gpu=name,memory.total,driver_version", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.check_output(["nvidia-smi", f"--id={visible}", *query], text=True)
    except (OSError, subprocess.CalledProcessError):
        answer = "CPU, 0, none"
    card, mebibytes, driver = (part.strip() for part in answer.split(","))
    versions = {"driver": driver}
    for package in ("jaxops", "jax", "torch"):
        for distribution in metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    return {"card": card, "gpu_bytes": int(mebibytes) * 2**20, "versions": versions}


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

    def _copy(self, like: Record) -> Record | None:
        """The plain copy that was timed as this record was: by its kernels, or by the wall."""
        copies = (x for x in self.records if x["suite"] == "copy" and "wall_us" in x)
        return next((x for x in copies if ("kernel_us" in x) == ("kernel_us" in like)), None)

    def derived(self, record: Record) -> Record:
        """The record with the time that counts, and what follows from this run's plain copy."""
        if "wall_us" not in record:
            return record
        record = record | {"time_us": _time(record)}
        if "floor_bytes" in record and (copy := self._copy(record)):
            record["floor_us"] = record["floor_bytes"] / copy["floor_bytes"] * _time(copy)
            # PyTorch's trace shows its copies; JAX's show only as unexplained wall time.
            excess_us = record["wall_us"] - _time(record) - (copy["wall_us"] - _time(copy))
            record["hidden_us"] = record.get("copy_us", excess_us * (_time(record) > HOST_BOUND_US))
        return record

    def describe(self) -> str:
        versions = (f"{name} {version}" for name, version in self.machine["versions"].items())
        text = f"{self.machine['card']}; {', '.join(versions)}."
        for record in self.records:
            if record["suite"] == "copy" and "kernel_us" in record:
                text += f" A copy moves {record['floor_bytes'] / _time(record) / 1e6:.2f} TB/s."
        if any(record["suite"] == "widths" for record in self.records):
            text += f" The widths are drawn from seed {self.seed}."
        return text + " Shrunken sizes: the figures mean nothing." * self.shrunken


def _time(record: Record) -> float:
    return record.get("kernel_us", record["wall_us"])


def merge(runs: Iterable[Run]) -> list[Record]:
    """The records of several runs. Where two measured the same thing, the later one counts."""
    merged = {tuple(x[key] for key in LABELS): run.derived(x) for run in runs for x in run.records}
    return sorted(merged.values(), key=lambda record: record["order"])


def hides_work(record: Record) -> bool:
    return record.get("hidden_us", 0) > WALL_ALLOWANCE_US


def is_fault(record: Record) -> bool:
    """Whether a job failed, or jaxops gave a wrong result. A peer's inaccuracy is only noted."""
    is_ours = VARIANTS[record["variant"]][0] == "jaxops"
    return "failure" in record or (is_ours and not record.get("correct", True))
