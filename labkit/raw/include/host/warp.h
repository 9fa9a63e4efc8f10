// Shuffles, votes and barriers, all built on the scheduler's two kinds of meeting.
#pragma once

namespace labkit {

inline unsigned lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize; }

template <class T>
inline T read_lane(unsigned mask, T value, unsigned source) {
  static_assert(sizeof(T) <= 8, "a shuffle moves at most 8 bytes");
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = scheduler->sync_warp(mask, bits, source).value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

inline WarpResult vote(unsigned mask, bool predicate) { return scheduler->sync_warp(mask, predicate, lane()); }

template <class T, class Result, class Fold>
inline Result fold_lanes(unsigned mask, T value, Result result, Fold fold) {
  for (unsigned lanes = vote(mask, true).lanes; lanes; lanes &= lanes - 1) {
    unsigned source = __builtin_ctz(lanes);
    result = fold(result, read_lane(mask, value, source), source);
  }
  return result;
}

}  // namespace labkit

template <class T>
inline T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  return labkit::read_lane(mask, value, (labkit::lane() & -width) | (source & (width - 1)));
}

template <class T>
inline T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  unsigned lane = labkit::lane();
  delta %= warpSize;
  return labkit::read_lane(mask, value, lane % width >= delta ? lane - delta : lane);
}

template <class T>
inline T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  unsigned lane = labkit::lane();
  delta %= warpSize;
  return labkit::read_lane(mask, value, lane % width + delta < width ? lane + delta : lane);
}

template <class T>
inline T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize) {
  unsigned lane = labkit::lane(), source = (lane ^ flip) % warpSize;
  return labkit::read_lane(mask, value, source <= (lane | (width - 1)) ? source : lane);
}

inline void __syncwarp(unsigned mask = ~0u) { labkit::vote(mask, false); }
inline unsigned __ballot_sync(unsigned mask, int predicate) { return labkit::vote(mask, predicate).ballot; }
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return __ballot_sync(mask, !predicate) == 0; }

template <class T>
inline unsigned __match_any_sync(unsigned mask, T value) {
  return labkit::fold_lanes(mask, value, 0u, [&](unsigned same, T other, unsigned lane) {
    return same | unsigned(__builtin_memcmp(&value, &other, sizeof value) == 0) << lane;
  });
}

#define LABKIT_REDUCE(name, start, combined)                                                        \
  template <class T>                                                                                \
  inline T __reduce_##name##_sync(unsigned mask, T value) {                                         \
    return labkit::fold_lanes(mask, value, T(start), [](T a, T b, unsigned) { return combined; }); \
  }
LABKIT_REDUCE(add, 0, a + b)
LABKIT_REDUCE(min, value, min(a, b))
LABKIT_REDUCE(max, value, max(a, b))
LABKIT_REDUCE(and, value, a & b)
LABKIT_REDUCE(or, 0, a | b)
LABKIT_REDUCE(xor, 0, a ^ b)
#undef LABKIT_REDUCE

inline int __syncthreads_count(int predicate) { return labkit::scheduler->sync_block(predicate).votes; }
inline int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) != 0; }
inline int __syncthreads_and(int predicate) { return __syncthreads_count(!predicate) == 0; }
