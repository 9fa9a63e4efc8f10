// CUB's header of this name, without libcu++'s warnings that it defines INFINITY, INT_MAX and the like again.
#pragma once

#pragma nv_diagnostic push
#pragma nv_diag_suppress 47
#include <cub/block/../block/block_reduce.cuh>  // spelt so as not to find this file
#pragma nv_diagnostic pop
