"""Input past these limits is refused at once. docs/formats.md lists them."""

# MLIR's parser recurses, and overflows the stack somewhere past 1,000 levels.
MAX_NESTING = 256

# The largest pod has under 10,000 chips.
MAX_DEVICES = 1 << 20

# Each simulated device takes a thread.
MAX_CPU_DEVICES = 1024
