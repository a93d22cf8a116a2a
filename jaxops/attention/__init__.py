"""A product, work on its result, and a second product, as kernels that store no scores."""
