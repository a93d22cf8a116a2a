"""Plans, source and custom calls for the templates of lib/attention."""
