"""Reads and replays jaxprs. It knows nothing of kernels."""
