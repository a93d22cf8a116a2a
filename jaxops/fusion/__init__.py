"""Finds elementwise regions in a traced function, and hands each to the kernel engine."""
