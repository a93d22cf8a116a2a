"""Arrays whose every axis is unrolled, as those of a loop's step are."""
