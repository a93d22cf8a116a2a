"""`fuse`, `explain` and `elementwise`: from a user's function to a jaxpr."""
