// cub::WarpReduce. Only the first lane gets the result; the others get poison.
#pragma once

#include <cub/thread/thread_operators.cuh>

namespace labkit {

// Room for values that is left as it is found, whatever their constructor.
template <class T, int N>
struct Slots {
  alignas(T) unsigned char bytes[N * sizeof(T)];

  T& operator[](int i) { return reinterpret_cast<T*>(bytes)[i]; }
};

template <class T>
inline T poisoned(T value) {
  __builtin_memset(&value, int(scheduler->poison), sizeof value);
  return value;
}

// Reduces the first `count` of a tile's lanes. Neighbours pair up as on a GPU, so that the rounding is the same.
template <int Width, class T, class Op>
inline T reduce_to_first_lane(T value, Op op, int count) {
  constexpr unsigned piece = sizeof(T) < 8 ? sizeof(T) : 8;
  Slots<T, Width> values;
  bool is_first = lane() % Width == 0;
  count = min(max(count, 1), Width);
  for (unsigned start = 0; start < sizeof(T); start += piece) {
    unsigned offset = start + piece <= sizeof(T) ? start : sizeof(T) - piece;  // the last piece may overlap
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, reinterpret_cast<char*>(&value) + offset, piece);
    Meeting meeting = meet(tile_mask(Width), bits);
    if (!is_first) continue;
    for (int i = 0; i < count; ++i) {
      bits = meeting.from(lane() + i, bits);
      __builtin_memcpy(values.bytes + i * sizeof(T) + offset, &bits, piece);
    }
  }
  if (!is_first) return poisoned(value);
  for (int step = 1; step < count; step *= 2)
    for (int i = 0; i + step < count; i += 2 * step) values[i] = op(values[i], values[i + step]);
  return values[0];
}

}  // namespace labkit

namespace cub {

template <class T, int Width = 32>
class WarpReduce {
  static_assert(Width > 0 && 32 % Width == 0, "on the host, the width of a WarpReduce is a power of two");

 public:
  struct TempStorage {};  // at these widths a GPU shuffles, and leaves the storage alone too

  explicit WarpReduce(TempStorage&) {}

  template <class Op>
  T Reduce(T value, Op op, int valid = Width) {
    return labkit::reduce_to_first_lane<Width>(value, op, valid);
  }

  T Sum(T value, int valid = Width) { return Reduce(value, cub::Sum(), valid); }
};

}  // namespace cub
