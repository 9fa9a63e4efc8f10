"""The planner's thresholds, each with the change in time that another value brings.

Measured by benchmarks/thresholds.py on an H100 80GB HBM3. Cases are the scoreboard's, and those of the random
suite at seed 0.
"""

# The shortest row that is read as shifted words. 100: cropped.5 +14%. 1,600: cropped.1 +2%.
SHIFTED_ROW_BYTES = 400
# Loaded a step, from which a thread takes two steps and not four. 4 or 48: within 1%, as on dense.add.f32.
TWO_STEP_BYTES = 12
# Moved by a thread, from which blocks are halved. 32 or 128: within 1%, as on dense.abs.c64.
SMALL_BLOCK_BYTES = 64
# Enough to fill the GPU; strips are shortened to keep them. 2^22: bcast.power.cross4d.f16 +54%.
BUSY_THREADS = 1 << 18
# Steps that a strip may take for each that does work. 1.02: outer.9 +273%. 2: short_rows.3 +8%.
STRIP_WORK = 1.2
# The same where all inputs are broadcast and read lane by lane, as a flat walk then takes twice as long.
LAST_RESORT_STRIP_WORK = 1.7
# Vectors between a strip's steps, so that a warp's threads lie side by side. No case tells it from 4 or 64.
LEAST_PITCH = 16
# Traffic after which a value has probably left L2. 1 MB: bcast.masked_fill.causal.bf16 +8%.
CACHED_BYTES = 16 << 20
# Threads that a wider tile may take, against the width that needs fewest. 1: permuted.6 +13%.
TILE_THREADS = 1.12
# Columns from which a tile of bytes is wide: 16 lanes on odd rows, and 16 chunks on aligned ones.
# With 8 chunks, an aligned transpose of 560 columns takes 14% longer.
WIDE_TILE_COLUMNS = 256
# Odd rows of bytes that one tile of 16 lanes spans, beside its halo. 0: int8[25688x77x91] transposed +15%.
ONE_TILE_COLUMNS = 7 * 16
# Rows to a cache line from which shared memory beats L1. 2: permuted.8 +8%. 256: transposed.10 +7%.
SHARED_DEPTH = 16
# The same for bytes. 16: int8[47936x42x138] permuted:0,2,1 +18%.
SHARED_DEPTH_OF_BYTES = 48
