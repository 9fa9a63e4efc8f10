"""The reduction planner's thresholds. Set with benchmarks/reductions.py on an H100 80GB HBM3."""

# Threads that keep one multiprocessor's share of the memory busy.
BUSY_THREADS = 2048
# Loaded by a thread before it uses any.
BYTES_IN_FLIGHT = 64
# Rows below this pass through a tile in shared memory. Aligned ones do so below a quarter of it.
SHORT_ROW_BYTES = 256
# The most in a slab of rows that lie side by side, for the same.
SLAB_BYTES = 4096
# Moved for a tile of short rows.
TILE_BYTES = 16 << 10
# The most elements that a thread holds in registers, and the largest team that does.
REGISTER_ELEMENTS, REGISTER_TEAM = 32, 256
# Held in a block's shared memory: what a cluster aims for, and the most before it takes one.
CLUSTER_BLOCK_BYTES, LONE_BLOCK_BYTES = 64 << 10, 110 << 10
# Of a row in shared memory, for each thread.
SHARED_BYTES_A_THREAD = 192
# Batches of loads that a thread should have, before a row goes to more threads than a warp.
LONG_ROW_BATCHES = 4
# Batches for each thread, from which a second launch costs less than too few blocks do.
SPLIT_BATCHES = 4
# A row's innermost dimension is reduced on its own from this length, and after the others below it.
PEELED_LENGTH = 256
# Side by side in memory for a block in the columns walk: if it can be had, and at least.
WIDE_COLUMNS_BYTES, NARROW_COLUMNS_BYTES = 512, 128
# Where the longest vector of neighbouring rows that fits is below this, a thread takes rows that lie apart.
SPREAD_BYTES = 8
