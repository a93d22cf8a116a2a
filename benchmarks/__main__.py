"""Measures jaxops beside XLA and torch.compile, and prints the results as Markdown tables."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from benchmarks import report, suites
from benchmarks.results import Run, describe_machine, is_fault, merge
from benchmarks.runner import pool
from benchmarks.runner.job import VARIANTS, Job
from benchmarks.workload import TOLERANCES


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    option = parser.add_argument
    option("suites", nargs="*", metavar="SUITE", help=f"{', '.join(suites.SUITES)} (default: all)")
    option("--only", metavar="REGEX", type=re.compile, default="", help="of the workloads' names")
    option("--dtypes", metavar="A,B", default="", help="default: all")
    option("--libraries", metavar="A,B", default="", help="default: jaxops,xla,torch, if installed")
    option("--seed", type=int, default=suites.SEED, help="draws the widths suite's widths")
    option("--json", metavar="PATH", type=Path, help="save the results as they arrive")
    option("--details", action="store_true", help="print every workload's time and memory too")
    option("--chart", metavar="PATH", type=Path, help="draw the blocks")
    option("--workers", metavar="N", type=int, default=os.cpu_count(), help="default: one a core")
    option("--timeout", metavar="SECONDS", type=float, default=90, help="for each job")
    option("--from-json", metavar="PATH", type=Path, nargs="+", help="report on saved results")
    option("--smoke", action="store_true", help="try the benchmark on tiny arrays; needs no GPU")
    return parser


def _chosen(kind: str, names: Sequence[str], known: Sequence[str]) -> list[str]:
    """Those that are named, or all if none is."""
    for name in filter(None, names):
        if name not in known:
            raise SystemExit(f"There is no {kind} {name!r}: choose from {', '.join(known)}.")
    return [name for name in known if name in names or not any(names)]


def select(options: argparse.Namespace) -> list[Job]:
    dtypes = _chosen("dtype", options.dtypes.split(","), list(TOLERANCES))
    installed = ["jaxops", "xla", "torch"] if find_spec("torch") else ["jaxops", "xla"]
    libraries = _chosen("installed library", options.libraries.split(","), installed)
    jobs = [
        job
        for job in suites.catalogue(options.suites, options.seed)
        if options.only.search(job.workload.name)
        and job.workload.dtype in dtypes
        and VARIANTS[job.variant][0] in libraries
    ]
    if not jobs:
        raise SystemExit("No workload matches these options.")
    jobs = suites.copies(jobs) + jobs
    return [replace(job, workload=job.workload.shrunk()) for job in jobs] if options.smoke else jobs


def _stop(*_: object) -> None:
    # `timeout` sends its signal twice, and the second must not cut the report short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def measure(options: argparse.Namespace) -> tuple[Run, bool]:
    """The results, and whether the run reached its end. One that is told to stop still returns."""
    jobs = select(options)
    run = Run(describe_machine(), shrunken=options.smoke, seed=options.seed)
    if not run.machine["gpu_bytes"] and not options.smoke:
        raise SystemExit("nvidia-smi finds no GPU. Without one, use --smoke or --from-json.")
    limits = pool.Limits(max(options.workers, 1), run.machine["gpu_bytes"], options.timeout)
    interval = 0.1 if sys.stderr.isatty() else 10
    progress = tqdm(total=len(jobs), unit="job", mininterval=interval, miniters=1, smoothing=0)
    signal.signal(signal.SIGTERM, _stop)
    with suppress(KeyboardInterrupt), progress, closing(pool.run(jobs, limits)) as outcomes:
        for job, reply in outcomes:
            run.records.append(job.record() | reply)
            if options.json:
                run.save(options.json)
            progress.set_description(job.suite, refresh=False)
            progress.set_postfix(faults=sum(map(is_fault, run.records)), refresh=False)
            progress.update()
    return run, len(run.records) == len(jobs)


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    options.suites = _chosen("suite", options.suites, list(suites.SUITES))
    if options.from_json:
        runs, finished = [Run.load(path) for path in options.from_json], True
    else:
        run, finished = measure(options)
        runs = [run]
    records = [record for record in merge(runs) if record["suite"] in ("copy", *options.suites)]
    print(*dict.fromkeys(run.describe() for run in runs), sep="\n")
    print("", report.render(records, details=options.details), sep="\n", flush=True)
    if options.chart:
        # Only the chart needs matplotlib.
        from benchmarks import chart

        chart.draw(records, runs[0].describe(), options.chart)
    return int(not finished or any(map(is_fault, records)))


if __name__ == "__main__":
    sys.exit(main())
