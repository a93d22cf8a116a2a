"""From a kernel spec to a custom call: launch plans, source text, and the native runtime."""
