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
  Map<RowRank> rows;  // its `advance` is from one split to the next
  Map<Rank> along;
  Index shared;  // where its part of shared memory starts, in bytes
};

template <class T, class Data, Access Mode, class Maps> struct Line {
  using Element = T;
  static constexpr bool kIsAligned = Mode == vector;
  Data data;
  const Maps& maps;

  LK_INLINE Data at(Index position) const { return data + as_offset(maps.along(position)); }

  LK_INLINE int64 lane_offset(int lane) const {
    if constexpr (Mode != strided) return Mode == splat ? 0 : lane;
    else return as_offset(lane * (kWalk == columns ? maps.rows.level[0].step : maps.along.level[0].step));
  }

  template <int N> LK_INLINE auto load(Index position) const {
    const Data address = at(position);
    if constexpr (N == kLanes && Mode == vector) return Packed<T>{words_at<sizeof(Lanes<T>)>(address)};
    else if constexpr (N == kLanes && Mode == shifted) return Shifted<T>::from(address);
    else return Loose<T, N>{each<N>([&](int i) { return address[lane_offset(i)]; })};
  }

  template <bool Edges> LK_INLINE auto fetch(const Route<Edges>& route) const {
    Fetched<decltype(load<Route<Edges>::kWidth>(0)), Route<Edges>::kCount> fetched;
#pragma unroll
    for (int step = 0; step < route.kCount; ++step) fetched.load[step] = load<Route<Edges>::kWidth>(route.position[step]);
    return fetched;
  }

  template <int N> LK_INLINE void write(Index position, const Pack<T, N>& values) const {
    const Data address = at(position);
    if constexpr (N == kLanes && Mode == vector) {
      store(address, values);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) address[lane_offset(i)] = values[i];
    }
  }
};

template <class Line> struct InRegisters {
  decltype(((Line*)0)->fetch(Route<false>{})) vectors;
  decltype(((Line*)0)->fetch(Route<true>{})) edges;

  LK_INLINE auto fetch(const Route<false>&) const { return vectors; }
  LK_INLINE auto fetch(const Route<true>&) const { return edges; }
};

// Each thread keeps its own vectors, so no barrier is needed.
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

  LK_INLINE auto line(Index row, Index split) const {
    return Line<T, Data, Mode, Maps>{data + as_offset(maps.rows(row) + split * maps.rows.advance), maps};
  }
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

  LK_INLINE auto line(Index row, Index) const {
    return Line<T, Data, Mode, Maps>{shared + uint32(maps.rows(row) - start), maps};
  }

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
