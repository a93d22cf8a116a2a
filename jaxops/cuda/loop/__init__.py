"""The planner and the emitter for lib/kernels/loop.cuh."""
