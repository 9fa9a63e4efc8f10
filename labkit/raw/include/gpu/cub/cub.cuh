// CUB's own cub.cuh takes in the device-wide algorithms, which are host code that NVRTC refuses. This is the rest.
#pragma once

#include <cub/block/block_reduce.cuh>  // first, since it brings in libcu++ without warnings

#include <cub/block/block_adjacent_difference.cuh>
#include <cub/block/block_discontinuity.cuh>
#include <cub/block/block_exchange.cuh>
#include <cub/block/block_load.cuh>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <cub/warp/warp_exchange.cuh>
#include <cub/warp/warp_load.cuh>
#include <cub/warp/warp_merge_sort.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>
#include <cub/warp/warp_store.cuh>

#if CUB_VERSION >= 200800  // earlier, these two bring in host code from Thrust
#include <cub/block/block_histogram.cuh>
#include <cub/block/block_radix_sort.cuh>
#endif
