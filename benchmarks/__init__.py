"""Measures jaxops beside XLA and torch.compile: `python -m benchmarks --help`.

`workloads` holds what is measured, and `suites` says how and in which libraries. `runner` compiles,
checks and times them in worker processes. `report` prints the saved `results` as `tables`.
"""
