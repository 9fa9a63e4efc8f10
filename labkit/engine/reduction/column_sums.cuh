// Sums across rows, such as a norm's weight's gradient, in the kernel that reduces along them.
// A block loops over its rows, and a thread takes the same places in each. The block leaves one partial row.

namespace lk {

template <class T, class Data, Access Mode, class Maps> struct ColumnSums {
  static constexpr int kChunk = kLanes * sizeof(T) < 16 ? kLanes : 16 / sizeof(T), kChunks = kLanes / kChunk;
  Data data;
  const Maps& maps;

  // Each thread has its own, in shared memory: a place for each of its edges, and then for each vector.
  LK_INLINE T* cell(uint32 place, int chunk, uint32 thread) const {
    return in_shared<T>(maps.shared) + ((place * kChunks + chunk) * blockDim.x + thread) * kChunk;
  }

  template <int N> LK_INLINE Pack<T, N> get(uint32 place, uint32 thread) const {
    constexpr int kCount = (N + kChunk - 1) / kChunk;
    const auto chunks = each<kCount>([&](int c) { return words_at<sizeof(T) * N / kCount>(cell(place, c, thread)); });
    return bit_cast<Pack<T, N>>(chunks);
  }

  template <int N> LK_INLINE void set(uint32 place, const Pack<T, N>& sums) const {
    constexpr int kWidth = N < kChunk ? N : kChunk;
#pragma unroll
    for (int c = 0; c < N / kWidth; ++c)
      store(cell(place, c, threadIdx.x), each<kWidth>([&](int i) { return sums[c * kWidth + i]; }));
  }

  template <int N, class Terms> LK_INLINE void add(uint32 place, const Terms& terms) const {
    const Pack<T, N> sums = get<N>(place, threadIdx.x);
    set(place, each<N>([&](int i) { return sums[i] + convert<T>(terms[i]); }));
  }

  LK_INLINE void clear(const Thread& thread) const {
    for (uint32 place = 0; place < kEdges || thread.has_vector(place - kEdges); ++place) set(place, Lanes<T>{});
  }

  // Of all the block's teams, in order.
  template <int N> LK_INLINE Pack<T, N> of_block(const Thread& thread, uint32 place) const {
    Pack<T, N> total{};
    for (uint32 other = threadIdx.x - thread.slot * thread.team; other < blockDim.x; other += thread.team) {
      const Pack<T, N> sums = get<N>(place, other);
      total = each<N>([&](int i) { return total[i] + sums[i]; });
    }
    return total;
  }

  LK_INLINE void write(const Thread& thread, Index partial_row) const {
    const Line<T, Data, Mode, Maps> line(data, maps, {0, 0, 1, partial_row});
    for (uint32 number = thread.slot; thread.has_vector(number); number += thread.slots)
      line.write(thread.route(number).position[0], of_block<kLanes>(thread, kEdges + number));
    const Route<true> ends = thread.edges();
#pragma unroll
    for (int edge = 0; edge < kEdges; ++edge)
      if (ends.live[edge] && thread.slot == 0) line.write(ends.position[edge], of_block<1>(thread, edge));
  }
};

template <class Walk, class Row, class... Sums>
LK_INLINE void sum_over_rows(const Walk& walk, const Tile& tile, Row row, const Sums&... sums) {
  open_mailboxes(walk.mailboxes);
  (sums.clear(Thread(walk, tile, 0)), ...);
  follow_previous_kernel();
#pragma unroll 1
  for (Index turn = 0; turn * walk.slots.value < tile.count; ++turn) row(Thread(walk, tile, turn));
  __syncthreads();
  (sums.write(Thread(walk, tile, 0), walk.tile_number()), ...);
}

}  // namespace lk
