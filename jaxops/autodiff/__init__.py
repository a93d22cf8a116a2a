"""The derivatives of a fusion, which are fusions again."""
