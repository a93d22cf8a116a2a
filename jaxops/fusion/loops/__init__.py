"""Finds out whether a `scan` or a `while` can be one kernel, and makes fusions of it."""
