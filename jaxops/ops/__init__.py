"""The operators. Each has its scalar device functions in a header of lib/ops."""
