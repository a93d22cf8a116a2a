"""Rewrites a graph, and splits it into kernels."""
