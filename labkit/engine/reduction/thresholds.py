"""The reduction planner's thresholds, with what another value costs in percent of copy speed.

Measured on an H100 80GB HBM3, on the reductions suite and the random one at seed 0.
"""

# Threads that fill a multiprocessor.
BUSY_THREADS = 2048
# Loaded by a thread before it uses any. 32 or 128: within 2 on long rows.
BYTES_IN_FLIGHT = 64
# How far ahead rows are prefetched. On an H200, an RMSNorm of 4,096 bfloat16 gets 100 for 97 without, 98
# with 1 MB, and 93 with 12 MB, as L2 then drops lines before they are read.
PREFETCH_BYTES = 4 << 20
# Shorter runs are not prefetched, unless the kernel has other inputs to wait for. On an H200, a softmax of
# 197 float16 gets 90 with it and 96 without.
PREFETCHED_ROW_BYTES = 512
# From so many arrays, a thread holds fewer vectors of each. A norm with RoPE takes 52 registers, not 92.
MANY_OPERANDS = 8
# For each thread, of a row in shared memory.
# On an H200, blocks of 128 by 128 go to fp8 at 95; at 80 with 4.
SHARED_VECTORS = 10
# Rows below this pass through a tile in shared memory; less, if they take whole vectors. A softmax of 197
# float16 gets 91 in a tile and 99 without; a sum of 49 gets 100 and 86.
SHORT_ROW_BYTES, SHORT_ALIGNED_ROW_BYTES = 256, 64
# Moved for a tile, and the most for one slab of it. Half as large a tile: up to 8 less.
TILE_BYTES, SLAB_BYTES = 22 << 10, 40 << 10
# The most elements that a thread holds in registers, and the largest team that does. A LayerNorm of 16,384
# bfloat16 gets 73 in the registers of 512 threads, and 99 in shared memory.
REGISTER_ELEMENTS, REGISTER_TEAM = 32, 256
# If it has the choice, a block holds half of the device's shared memory less this, so that two fit on a
# multiprocessor. One that is alone takes 1,024 threads: a LayerNorm of 293,576 float32 gets 72, not 64.
UNHELD_BYTES = 3584
# Vectors of a float32 row's one weight that a thread loads together. An RMSNorm of 110,001 gets 91, and 83
# with two. With a bias too, or in 16 bits, two are as good or better.
WEIGHT_STEPS = 4
# Likewise of an input that each pass reads again. A KL divergence of 32,000 bfloat16 gets 89, and 81 with
# two. In a cluster two are better: 79 for 76 on 128,256.
UNHELD_STEPS = 4
# Held by a block, up to which registers limit the blocks that run, if several operands are shifted. A thread
# then loads one vector at a time: a LayerNorm of 17,971 float16 gets 92, and 76 with two.
SHIFTED_HELD_BYTES = 48 << 10
# Batches of loads for each thread, from which a row goes to a whole block.
LONG_ROW_BATCHES = 4
# Batches for each thread, from which a second launch costs less than too few blocks do.
SPLIT_BATCHES = 4
# Times that long blocks must fill the device. With 1, a cross-entropy of 2,048 rows gets 82 for 99.
WAVES = 3
# Bytes that a first launch reads for each byte of totals that it leaves.
READ_FOR_EACH_WRITTEN = 200
# A row's innermost dimension is reduced on its own from this length, and after the others below it.
PEELED_LENGTH = 256
# Side by side in memory for a block of the columns walk: in a large call, and at least.
WIDE_COLUMNS_BYTES, NARROW_COLUMNS_BYTES = 512, 128
# Where the longest vector of neighbouring rows is below this, a thread takes rows that lie apart. One row
# a thread gets 42 for 94 on float16 rows of two.
SPREAD_BYTES = 8
# Ways of bank conflict that a tile bears for each byte of an element. A sum down columns of 16 float16 gets
# 99 with four ways, and 33 with sixteen.
CONFLICTS_A_BYTE = 2
# For each thread of the device, from which a call is worth a further launch that reads its rows again.
LARGE_ELEMENTS = 4
# Results that lie in another order than the inputs get such a launch from this many bytes side by side. A
# float16 softmax gets 17 to 25 in one launch.
TRANSPOSED_BYTES = 32
# And from this length, for narrow elements and for wide ones. Rows of 20 float16 get 82 in one and 26 in two.
TRANSPOSED_LENGTH = (64, 1024)
# A block that transposes 16-bit rows takes this many, in these bytes, and a cluster has so many at most.
# A softmax of 305 gets 62, and 48 with 64 rows. One of 1,807 gets 49 at best, and 44 in two launches.
SHARED_TILE_ROWS, SHARED_TILE_BYTES, SHARED_TILE_CLUSTER = 128, 80 << 10, 4
# Columns of odd width from this length, for narrow elements and for wide ones, go to interleaved teams. A
# float16 softmax down 179 gets 82 for 45, and down 30 gets 76 for 85.
INTERLEAVED_LENGTH = (64, 128)
# The largest such team, beyond which a cluster shares a row. Down 530 float16 two blocks get 76, and one 49.
INTERLEAVED_TEAM = 16
# Up to these lengths, the 16-bit vectors that each of its threads holds. With four, a softmax down 157 gets
# 66 for 77, and down 300 gets 60 for 78.
INTERLEAVED_STEPS = ((144, 4), (192, 3), (320, 2))
# Longer columns of odd width that those teams do not take are read twice. On an H200, a float16 softmax down
# 9,001 is then 2.3 times as fast as in shared memory, and a float32 one down 552 is 14% slower.
HELD_ODD_LENGTH = 1024
# Of sums across rows for each thread, up to which a multiprocessor's registers hold 768 threads, not 512.
# LayerNorm's backward on rows of 768 float16 has 192, and gets 89 with 512 threads and 74 with 768.
LIGHT_SUMS_BYTES = 64
# Rows that a block adds at least, so that partial rows of float32 take less memory than the input.
LEAST_SUMMED_ROWS = 4
