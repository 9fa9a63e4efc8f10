"""The planner's thresholds. benchmarks/thresholds.py times each against its neighbours."""

SHIFTED_ROW_BYTES = 400
TWO_STEP_BYTES = 12
SMALL_BLOCK_BYTES = 64
BUSY_THREADS = 1 << 18
STRIP_WORK = 1.2
LEAST_PITCH = 16
CACHED_BYTES = 16 << 20
TILE_THREADS = 1.12
WIDE_TILE_COLUMNS = 1024
SHARED_DEPTH = 16
