"""Compiles, checks and times jobs in worker processes."""
