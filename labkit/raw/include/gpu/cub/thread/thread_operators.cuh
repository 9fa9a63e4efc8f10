// CUB's header of this name, which every reduction includes, and the functors that CUB 3 dropped from it.
#pragma once

#include <cub/thread/../thread/thread_operators.cuh>  // spelt so as not to find this file
#include <cub/version.cuh>

#if CUB_VERSION >= 300000
namespace cub {
using Sum = ::cuda::std::plus<>;
using Max = ::cuda::maximum<>;
using Min = ::cuda::minimum<>;
}  // namespace cub
#endif
