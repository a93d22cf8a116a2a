"""From one kernel's graph to its plan, its source and its custom call.

`map`, `reduce`, `rows` and `loop` each serve the template of that name in lib/kernels.
"""
