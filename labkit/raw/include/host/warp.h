// Shuffles, votes and barriers, all built on the scheduler's two kinds of meeting.
#pragma once

namespace labkit {

inline unsigned thread_rank() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

// The lanes of the caller's tile, whose width is a power of two.
LABKIT_HOT unsigned tile_mask(unsigned width) { return ~0u >> (warpSize - width) << (lane() % warpSize & -width); }

template <class T, class Result, class Fold>
inline Result fold_lanes(unsigned mask, T value, Result result, Fold fold) {
  Meeting meeting = meet(mask, value);
  for (unsigned lanes = meeting.lanes; lanes; lanes &= lanes - 1) {
    unsigned source = __builtin_ctz(lanes);
    result = fold(result, meeting.from(source, value), source);
  }
  return result;
}

}  // namespace labkit

// Each finds its source lane after the meeting, so that less has to be kept across the switch.

template <class T>
LABKIT_HOT T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  labkit::Meeting meeting = labkit::meet(mask, value);
  return meeting.from(((labkit::lane() & -width) | (source & (width - 1))) % warpSize, value);
}

template <class T>
LABKIT_HOT T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  labkit::Meeting meeting = labkit::meet(mask, value);
  unsigned lane = labkit::lane();
  delta %= warpSize;
  return meeting.from(lane % width >= delta ? lane - delta : lane, value);
}

template <class T>
LABKIT_HOT T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  labkit::Meeting meeting = labkit::meet(mask, value);
  unsigned lane = labkit::lane();
  delta %= warpSize;
  return meeting.from((lane % width + delta < width ? lane + delta : lane) % warpSize, value);
}

LABKIT_HOT void __syncwarp(unsigned mask = ~0u) { labkit::meet(mask, 0); }

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  return labkit::fold_lanes(mask, unsigned(predicate != 0), 0u,
                            [](unsigned ballot, unsigned vote, unsigned lane) { return ballot | vote << lane; });
}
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

inline int __syncthreads_count(int predicate) {
  labkit::scheduler->votes += predicate != 0;
  __syncthreads();
  return labkit::scheduler->counted_votes;
}
inline int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) != 0; }
inline int __syncthreads_and(int predicate) { return __syncthreads_count(!predicate) == 0; }
