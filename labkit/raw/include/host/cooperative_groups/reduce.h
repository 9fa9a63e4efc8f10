// cooperative_groups::reduce over a tile. Every thread gets the result.
#pragma once

#include <cooperative_groups.h>

namespace cooperative_groups {

#define LABKIT_OPERATOR(name, result)               \
  template <class T>                                \
  struct name {                                     \
    T operator()(T a, T b) const { return result; } \
  };
LABKIT_OPERATOR(plus, a + b)
LABKIT_OPERATOR(less, b < a ? b : a)
LABKIT_OPERATOR(greater, a < b ? b : a)
LABKIT_OPERATOR(bit_and, a & b)
LABKIT_OPERATOR(bit_or, a | b)
LABKIT_OPERATOR(bit_xor, a ^ b)
#undef LABKIT_OPERATOR

// Lanes pair up as on a GPU, so that the rounding is the same.
template <unsigned Width, class Parent, class T, class Op>
inline auto reduce(const thread_block_tile<Width, Parent>& tile, T value, Op op) -> decltype(op(value, value)) {
  for (unsigned flip = Width / 2; flip; flip /= 2) value = op(value, tile.shfl_xor(value, flip));
  return value;
}

}  // namespace cooperative_groups
