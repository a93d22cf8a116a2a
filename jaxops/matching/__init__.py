"""Finds each attention in a jaxpr, however it is spelt, and puts a primitive in its place."""
