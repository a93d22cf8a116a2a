"""Finds the regions and the loops of a jaxpr, and replaces those that pay by fusions."""
