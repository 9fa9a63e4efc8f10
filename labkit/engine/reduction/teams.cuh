// The threads that share a row, and how their totals become one. The order of merging is fixed.

namespace lk {

extern __shared__ __align__(16) uint8 shared_memory[];

template <class T> LK_INLINE T* in_shared(uint32 offset) { return (T*)(shared_memory + offset); }

template <class Total> LK_INLINE Total shuffled(const Total& total, int flip) {
  struct Parts { uint32 word[sizeof(Total) / 4]; };
  Parts parts = bit_cast<Parts>(total);
#pragma unroll
  for (uint32& word : parts.word) word = __shfl_xor_sync(~0u, word, flip);
  return bit_cast<Total>(parts);
}

// Among `width` neighbours in a warp, a power of two.
template <class Total> LK_INLINE void merge_in_warp(Total& total, uint32 width) {
#pragma unroll
  for (int flip = 1; flip < 32; flip *= 2) {
    if (flip >= width) break;
    total.merge(shuffled(total, flip));
  }
}

template <class Total> LK_INLINE void merge_in_block(Total& total) {
  Total* of_warp = in_shared<Total>(0);
  const uint32 lane = threadIdx.x % 32;
  merge_in_warp(total, 32);
  if (lane == 0) of_warp[threadIdx.x / 32] = total;
  __syncthreads();
  total = lane < blockDim.x / 32 ? of_warp[lane] : Total{};
  __syncthreads();
  merge_in_warp(total, 32);
}

// Among `team` threads that lie `slots` apart. Any numbers will do.
template <class Total> LK_INLINE void merge_down_columns(Total& total, uint32 team, uint32 slots, uint32 slot) {
  Total* of_thread = in_shared<Total>(0);
  of_thread[threadIdx.x] = total;
  __syncthreads();
  for (uint32 left = team; left > 1; left -= left / 2) {
    if (threadIdx.x < left / 2 * slots) {
      total.merge(of_thread[threadIdx.x + (left - left / 2) * slots]);
      of_thread[threadIdx.x] = total;
    }
    __syncthreads();
  }
  total = of_thread[slot];
  __syncthreads();
}

#if LK_CLUSTER > 1
#define LK_CLUSTER_DIMS __attribute__((cluster_dims(LK_CLUSTER, 1, 1)))

LK_INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Each block publishes a total for each slot, and reads the others' from their shared memory.
template <class Total> LK_INLINE void merge_in_cluster(Total& total, uint32 slot, bool publishes) {
  Total* own = in_shared<Total>(0) + slot;
  if (publishes) *own = total;
  sync_cluster();
  total = Total{};
#pragma unroll
  for (uint32 rank = 0; rank < LK_CLUSTER; ++rank) {
    const Total* theirs;
    asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(own), "r"(rank));
    total.merge(*theirs);
  }
  sync_cluster();  // a block must outlive the reads of its memory
}
#else
#define LK_CLUSTER_DIMS
template <class Total> LK_INLINE void merge_in_cluster(Total&, uint32, bool) {}
#endif

}  // namespace lk
