"""Runs a `scan` or a `while_loop` whose body is elementwise as one kernel."""
