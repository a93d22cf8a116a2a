"""Finds regions in a jaxpr, differentiates them, and hands each to the kernel engine."""
