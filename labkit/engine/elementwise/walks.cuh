// A walk assigns the output to threads. Positions are flat: they count elements in the output's memory order.
// A thread takes kSteps vectors of kLanes elements; a block has kThreads threads.

namespace lk {

// The output, cut into equal segments that no vector crosses; usually there is one.
// What is left at their two ends goes to the first blocks of the grid, an element a thread.
struct Segments {
  Index length, count;
  Index origin;  // the first position at which the output is aligned
  Index edge_blocks;

  LK_INLINE Index align(Index flat) const { return flat + (origin - flat) % kLanes; }

  LK_INLINE bool find_edge(Index thread, Index& flat) const {
    const Index segment = thread / (2 * kLanes), slot = thread % (2 * kLanes);
    const Index begin = segment * length, end = begin + length, first = align(begin);
    if (slot < kLanes) {
      flat = begin + slot;
      return segment < count && flat < first && flat < end;
    }
    flat = first + (end - first) / kLanes * kLanes + slot - kLanes;
    return segment < count && first < end && flat < end;
  }
};

// One thread's vectors. A step past the end points at the first vector, so that loads need no branch.
struct Route {
  Index block;
  Index flat[kSteps];
  bool live[kSteps];
  // Strips only: a step is `ahead` advances from `flat`, and the thread has `count` steps in all.
  Index ahead[kSteps], count;

  LK_INLINE void set(int step, Index position, bool is_live, const Segments& segments) {
    flat[step] = is_live ? position : segments.origin;
    live[step] = is_live;
  }
};

// Straight through memory.
struct Flat {
  static constexpr bool kInOrder = true;  // a thread whose first step is past the end has no work
  Segments segments;

  LK_INLINE Route route(Index block) const {
    Route route{block};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Index flat = segments.origin + ((block * kSteps + step) * kThreads + threadIdx.x) * kLanes;
      route.set(step, flat, flat + kLanes <= segments.length, segments);
    }
    return route;
  }
  LK_INLINE bool advance(Route&) const { return false; }
};

// A thread steps along one dimension of the output, and keeps its place in all the others. So it works out its
// offsets once and then adds a constant, and it holds in registers an operand that is broadcast along that dimension.
struct Strips {
  static constexpr bool kInOrder = true;
  Segments segments;  // each is one pass along the dimension
  Divisor threads_per_segment;
  Divisor pitch;  // vectors from one step to the next
  Index steps;    // a thread, kSteps at a time

  LK_INLINE Route route(Index block) const {
    const Index thread = block * kThreads + threadIdx.x;
    const Index segment = threads_per_segment.quotient(thread), local = threads_per_segment.remainder(thread);
    const Index begin = segment * segments.length, end = segment < segments.count ? begin + segments.length : 0;
    const Index flat = segments.align(begin) + (local + pitch.quotient(local) * pitch.value * (steps - 1)) * kLanes;
    Route route{block};
    route.count = flat + kLanes <= end ? min(steps, pitch.quotient((end - flat) / kLanes - 1) + 1) : 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) route.set(step, flat, route.count, segments);
    start_at(0, route);
    return route;
  }

  LK_INLINE bool advance(Route& route) const {
    if (route.ahead[0] + kSteps >= route.count) return false;
    start_at(route.ahead[0] + kSteps, route);
    route.live[0] = true;  // spelt out, or the compiler leaves loop-invariant work inside the branch
    return true;
  }

  LK_INLINE static void start_at(Index first, Route& route) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      route.live[step] = first + step < route.count;
      route.ahead[step] = step == 0 || route.live[step] ? first + step : first;
    }
  }
};

// The output as a matrix whose rows are numbered in a permuted operand's memory order. A block takes a tile,
// so both sides use whole cache lines. A vector belongs to the row in which it starts, whatever the row's length.
// With a Halo, the last thread of each row only helps to fill a SharedTile: rows then start anywhere in a vector.
template <int Rank, int Across, int WarpAcross, int Halo> struct Tiles {
  static constexpr int kAcross = Across, kDown = kThreads / Across;  // in threads
  static constexpr int kColumns = (Across - Halo) * kLanes, kRows = kDown * kSteps;
  static constexpr bool kHalo = Halo, kInOrder = false;

  Segments segments;
  Divisor tiles_across;
  Index rows, columns;
  Map<Rank> row_start;

  LK_INLINE static uint32 x() { return threadIdx.x % WarpAcross + threadIdx.x / 32 % (Across / WarpAcross) * WarpAcross; }
  LK_INLINE static uint32 y() { return threadIdx.x % 32 / WarpAcross + threadIdx.x / 32 / (Across / WarpAcross) * (32 / WarpAcross); }
  LK_INLINE Index top(Index block) const { return tiles_across.quotient(block) * kRows; }
  LK_INLINE Index left(Index block) const { return tiles_across.remainder(block) * kColumns; }

  LK_INLINE Route route(Index block) const {
    Route route{block};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Index row = top(block) + step * kDown + y(), start = row_start(row);
      const Index flat = segments.align(start) + left(block) + x() * kLanes;
      const bool inside = row < rows && x() < Across - Halo && flat < start + columns;
      route.set(step, flat, inside && flat + kLanes <= segments.length, segments);
    }
    return route;
  }
  LK_INLINE bool advance(Route&) const { return false; }
};

}  // namespace lk
