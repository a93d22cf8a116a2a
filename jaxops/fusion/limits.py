"""The most that a region holds. Beyond it a kernel runs out of registers or is slow to compile."""

COST = 400  # Instructions an element.
MEMBERS = 96
LOADS = 12
PIECES = 8  # Of one array. A kernel repeats its work for each.

# A loop's body gains so much more that it may be larger.
STEP_COST, STEP_LOADS = 4000, 64
