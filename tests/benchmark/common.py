"""What the benchmark's tests share."""

from dataclasses import replace
from pathlib import Path

from benchmarks import suites

ROOT = Path(__file__).parents[2]
H200_BYTES_PER_US = 4.26e6


def catalogue():
    jobs = suites.catalogue(suites.SUITES)
    return suites.copies(jobs) + jobs


def small_copy():
    copy = suites.copies(suites.catalogue(["blocks"]))[0]
    return replace(copy, workload=copy.workload.shrunk())


def named(workloads, name):
    return next(workload for workload in workloads if workload.name == name)
