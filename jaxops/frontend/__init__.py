"""Takes a call of a fused function, with its modules and their state, to a jaxpr."""
