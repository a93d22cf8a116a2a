"""The five operators, with their promotion rules."""
