"""The most that a region holds. Beyond it a kernel runs out of registers or is slow to compile."""

COST = 400  # Instructions an element.
BACKWARD_COST = 3  # How many times its forward pass's cost a backward pass usually has.
OPERATIONS = 96
LOADS = 12
UNROLLED = 8  # Of one array. A kernel repeats its work for each.

# A loop's body gains so much more that it may be larger.
STEP_COST = 4000  # With its gradient, a lone thread's step then takes as long as XLA's launches.
STATE = 160  # The numbers that a thread's step reads: its carries, and its part of each operand.
STEP_VALUE = 1024  # The numbers of one value in between, which need not all be live at once.
STRAIGHT_STEPS, STRAIGHT_OPERATIONS = 32, 400  # Of a scan in the body that is written out.
UNTAKEN_COST = 200  # Of the branches that a step skips. XLA's launches for one take as long.
SENSITIVITIES = 48  # That a scan carries along. With more, it saves its carries.
MOST_SENSITIVITIES = 4096  # That a `while_loop` does, which has no other way.
BUFFERS = 500  # Their addresses must fit a kernel's 4 KiB of arguments.
TERM_BYTES = 2**30  # Of a gradient's terms, if a loop has no other array so large.
