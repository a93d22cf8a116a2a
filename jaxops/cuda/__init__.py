"""From one kernel's graph to its plan, its source and its custom call."""
