"""Measures jaxops beside XLA and torch.compile, and prints the results as Markdown tables."""

import argparse
import os
import re
import signal
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from benchmarks import pool, report, suites
from benchmarks.job import VARIANTS, Job
from benchmarks.results import Run, describe_machine, is_fault, merge
from benchmarks.workload import TOLERANCES


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    option = parser.add_argument
    option("suites", nargs="*", metavar="SUITE", help=f"{', '.join(suites.SUITES)} (default: all)")
    option("--only", metavar="REGEX", type=re.compile, default="", help="of the cases' names")
    option("--dtypes", metavar="A,B", help="default: all")
    option("--libraries", metavar="A,B", help="default: jaxops,xla, and torch if it is installed")
    option("--seed", type=int, default=0, help="draws the widths suite's widths")
    option("--json", metavar="PATH", type=Path, help="save the results as they arrive")
    option("--chart", metavar="PATH", type=Path, help="draw the operators, layers and blocks")
    option("--workers", metavar="N", type=int, default=os.cpu_count(), help="default: one a core")
    option("--timeout", metavar="SECONDS", type=float, default=90, help="for each case")
    option("--from-json", metavar="PATH", type=Path, nargs="+", help="report on saved results")
    option("--smoke", action="store_true", help="try the benchmark on tiny arrays; needs no GPU")
    return parser


def _known(kind: str, chosen: list[str], known: list[str]) -> list[str]:
    for name in chosen:
        if name not in known:
            raise SystemExit(f"There is no {kind} {name!r}: choose from {', '.join(known)}.")
    return chosen


def select(options: argparse.Namespace) -> list[tuple[int, Job]]:
    """The jobs that the options ask for, each with its place in the whole catalogue."""
    names = _known("suite", options.suites, list(suites.SUITES)) or list(suites.SUITES)
    dtypes = list(TOLERANCES)
    if options.dtypes:
        dtypes = _known("dtype", options.dtypes.split(","), dtypes)
    libraries = list(suites.ALL_LIBRARIES if find_spec("torch") else suites.JAX_LIBRARIES)
    if options.libraries:
        libraries = _known("installed library", options.libraries.split(","), libraries)

    jobs = [
        (order, job)
        for order, job in enumerate(suites.catalogue(options.seed), start=1)
        if job.suite in names
        and options.only.search(job.name)
        and job.dtype.split("+")[0] in dtypes
        and VARIANTS[job.variant][0] in libraries
    ]
    if not jobs:
        raise SystemExit("No case matches these options.")
    jobs.insert(0, (0, suites.copy()))
    return [(order, suites.shrunk(job) if options.smoke else job) for order, job in jobs]


def measure(options: argparse.Namespace) -> tuple[Run, bool]:
    """The results, and whether the run reached its end."""
    jobs = select(options)
    run = Run(describe_machine(), shrunken=options.smoke, seed=options.seed)
    if not run.machine["gpu_bytes"] and not options.smoke:
        raise SystemExit("nvidia-smi finds no GPU. Without one, use --smoke or --from-json.")
    orders = {tuple(job.labels().values()): order for order, job in jobs}
    limits = pool.Limits(max(options.workers, 1), run.machine["gpu_bytes"], options.timeout)

    # A run that is told to stop still reports what it has.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    interval = 0.1 if sys.stderr.isatty() else 10
    progress = tqdm(total=len(jobs), unit="case", mininterval=interval, miniters=1, smoothing=0)
    with suppress(KeyboardInterrupt), progress:
        for job, reply in pool.run((job for _, job in jobs), limits):
            labels = job.labels()
            run.records.append(labels | {"order": orders[tuple(labels.values())]} | reply)
            if options.json:
                run.save(options.json)
            progress.set_description(job.kind.value, refresh=False)
            progress.set_postfix(faults=sum(map(is_fault, run.records)), refresh=False)
            progress.update()
    return run, len(run.records) == len(jobs)


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if options.from_json:
        runs, finished = [Run.load(path) for path in options.from_json], True
    else:
        run, finished = measure(options)
        runs = [run]
    print(report.render(runs, options.suites), flush=True)
    if options.chart:
        # Only the chart needs matplotlib.
        from benchmarks import chart

        chart.draw(runs, options.chart)
    return int(not finished or any(map(is_fault, merge(runs))))


if __name__ == "__main__":
    sys.exit(main())
