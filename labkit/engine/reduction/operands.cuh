// How an operand is read and written. An Array is the whole of it, and a Line the part in one thread's row.

namespace lk {

// A thread's next few loads: vectors, or the single elements at the ends of a row.
// One that is not live points at one that exists, so that loads need no branch.
template <bool Edges> struct Route {
  static constexpr int kWidth = Edges ? 1 : kLanes, kCount = Edges ? (kEdges ? kEdges : 1) : kSteps;
  Index position[kCount];  // in the row
  uint32 number[kCount];   // among this thread's vectors
  bool live[kCount];
};

// `fetch` only starts loads and `lanes` uses them, so that all of a route's loads are in flight together.
template <class Load, int Count> struct Fetched {
  Load load[Count];
  LK_INLINE auto lanes(int step) const { return load[step].unpack(); }
};

template <int Bytes> LK_INLINE void start_copy(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Bytes >= 4) {
    const uint32 to = __cvta_generic_to_shared(shared);
    if (Bytes == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
    else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(Bytes) : "memory");
    return;
  }
#endif
  words_at<Bytes>(shared) = words_at<Bytes>(global);
}

// This thread's.
LK_INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

template <int RowRank, int Rank> struct Maps {
  static constexpr int kRank = Rank;
  Map<RowRank> rows;  // its `advance` is from one split to the next
  Map<Rank> along;
  Index shared;  // where its part of shared memory starts, in bytes
};

// A thread's rows. If they are spread there are `count` of them, and the other lanes do the first one's work again.
struct Rows {
  Index first, apart, count;
  Index split;
  Index repeated = 0;  // the first few are another thread's to write
};

template <class T, class Data, Access Mode, class Maps> struct Line {
  using Element = T;
  static constexpr bool kIsAligned = Mode == vector;
  static constexpr bool kIsUnitStride = kWalk != columns && (Mode == vector || Mode == shifted || Mode == run);
  static constexpr int kStarts = Mode == spread ? kLanes : 1;
  Data data;
  const Maps& maps;
  Pack<Index, kStarts> start;
  Index repeated;

  LK_INLINE Line(Data data, const Maps& maps, const Rows& rows, Index origin = 0)
      : data(data), maps(maps), repeated(rows.repeated) {
    start = each<kStarts>([&](int i) {
      return maps.rows(rows.first + (i < rows.count ? i * rows.apart : 0)) + rows.split * maps.rows.advance - origin;
    });
  }

  LK_INLINE Data at(Index position, int lane = 0) const {
    const Index along = kIsUnitStride && Maps::kRank == 1 ? position : maps.along(position);
    const Index step = kWalk == columns ? maps.rows.level[0].step : maps.along.level[0].step;
    const Data address = data + as_offset(start[lane] + along + (Mode == strided ? lane * step : 0));
    return Mode == vector || Mode == shifted || Mode == run ? address + lane : address;
  }

  template <int N> LK_INLINE auto load(Index position) const {
    if constexpr (N == kLanes && Mode == vector) return Packed<T>{words_at<sizeof(Lanes<T>)>(at(position))};
    else if constexpr (N == kLanes && Mode == shifted) return Shifted<T>::from(at(position));
    else return Loose<T, N>{each<N>([&](int i) { return at(position, i)[0]; })};
  }

  template <bool Edges> LK_INLINE auto fetch(const Route<Edges>& route) const {
    Fetched<decltype(load<Route<Edges>::kWidth>(0)), Route<Edges>::kCount> fetched;
#pragma unroll
    for (int step = 0; step < route.kCount; ++step) fetched.load[step] = load<Route<Edges>::kWidth>(route.position[step]);
    return fetched;
  }

  template <class From, int N> LK_INLINE void write(Index position, const Pack<From, N>& values) const {
    if constexpr (N == kLanes && Mode == vector) {
      if (!repeated) return store_rounded(at(position), values);
    }
    const Pack<T, N> results = rounded<T>(values);
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i >= repeated) at(position, i)[0] = results[i];
  }
};

template <class Line> struct InRegisters {
  decltype(((Line*)0)->fetch(Route<false>{})) vectors;
  decltype(((Line*)0)->fetch(Route<true>{})) edges;

  LK_INLINE auto fetch(const Route<false>&) const { return vectors; }
  LK_INLINE auto fetch(const Route<true>&) const { return edges; }
};

// Each thread reads only its own vectors.
template <class Line> struct InShared {
  using T = typename Line::Element;
  Lanes<T>* own;
  decltype(((Line*)0)->fetch(Route<true>{})) edges;

  LK_INLINE Lanes<T>* vector(uint32 number) const { return own + number * blockDim.x; }

  LK_INLINE auto fetch(const Route<true>&) const { return edges; }
  LK_INLINE auto fetch(const Route<false>& route) const {
    Fetched<Packed<T>, kSteps> fetched;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) fetched.load[step] = {words_at<sizeof(Lanes<T>)>(vector(route.number[step]))};
    return fetched;
  }
};

// The rows that a block takes.
struct Tile {
  Index first, count;
  Index length;  // of each
};

template <class T, class Data, Access Mode, class Maps> struct Array {
  Data data;
  const Maps& maps;

  LK_INLINE auto line(const Rows& rows) const { return Line<T, Data, Mode, Maps>(data, maps, rows); }
};

// A tile of short rows is one run of memory. It passes through shared memory in whole vectors, and keeps its
// alignment there.
template <class T, class Data, Access Mode, class Maps> struct Staged {
  static constexpr uint32 kChunk = 16 / sizeof(T);
  static constexpr bool kIsWritten = same<Data, T*>;
  const Maps& maps;
  Index start;
  uint32 count;
  Data global;
  T* shared;

  LK_INLINE Staged(Data data, const Maps& maps, const Tile& tile) : maps(maps), start(maps.rows(tile.first)) {
    count = maps.rows(tile.first + tile.count - 1) + maps.along(tile.length - 1) + 1 - start;
    global = data + as_offset(start);
    shared = in_shared<T>(maps.shared + uint64(global) % 16);
  }

  LK_INLINE auto line(const Rows& rows) const { return Line<T, Data, Mode, Maps>(shared, maps, rows, start); }

  LK_INLINE void copy() const {
    const uint32 head = min(count, uint32(-uint64(global) % 16 / sizeof(T)));
    const uint32 end = head + (count - head) / kChunk * kChunk;
    const uint32 edge = threadIdx.x < head ? threadIdx.x : end + threadIdx.x - head;
#pragma unroll 2
    for (uint32 i = head + threadIdx.x * kChunk; i < end; i += blockDim.x * kChunk) {
      if constexpr (kIsWritten) words_at<16>(global + i) = words_at<16>(shared + i);
      else start_copy<16>(shared + i, global + i);
    }
    if (edge >= count) return;
    if constexpr (kIsWritten) global[edge] = shared[edge];
    else shared[edge] = global[edge];
  }
};

}  // namespace lk
