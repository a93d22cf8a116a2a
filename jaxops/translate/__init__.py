"""From the equations of a fusion to its graph."""
