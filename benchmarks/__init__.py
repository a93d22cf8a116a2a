"""Measures jaxops beside XLA and torch.compile: `python -m benchmarks --help`.

What is measured is data (`workload`, `operators`, `layers`, `blocks`, `suites`) and imports neither
JAX nor PyTorch. `pool` hands it to worker processes, where `jax_runner`, `torch_runner`, `probes`,
`resnet` and `training` (of `models`) compile, check and time it. `results`, `tables`, `sections`,
`report` and `chart` need only saved figures.
"""
