"""The graph: the one form of a computation between a jaxpr and a kernel."""
