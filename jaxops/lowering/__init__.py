"""The primitive that holds a fusion, and its way to custom calls or to XLA's operations."""
