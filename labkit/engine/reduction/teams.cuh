// The threads that share a row, and how their totals become one. The order of merging is fixed.

namespace lk {

constexpr int kRows = kWalk == columns ? kLanes : 1;
// Whether neighbouring threads belong to different teams.
constexpr bool kAreInterleaved = kWalk == columns || kWalk == interleaved;

template <class Reducer> struct alignas(sizeof(Reducer) * kRows % 16 ? alignof(Reducer) : 16) Totals {
  Reducer row[kRows];

  LK_INLINE void merge(const Totals& other) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) row[i].merge(other.row[i]);
  }
  template <class T> LK_INLINE Pack<T, kRows> result() const {
    return each<kRows>([&](int i) { return convert<T>(row[i].result()); });
  }
  // The maximum that an ExpSum finds on its way.
  template <class T> LK_INLINE Pack<T, kRows> top() const {
    return each<kRows>([&](int i) { return convert<T>(row[i].top); });
  }
};

// The totals of one pass, which are merged in one exchange. The second may be another Together.
template <class First, class Second> struct Together {
  First first;
  Second second;

  LK_INLINE void merge(const Together& other) {
    first.merge(other.first);
    second.merge(other.second);
  }
};

extern __shared__ __align__(16) uint8 shared_memory[];

template <class T> LK_INLINE T* in_shared(uint32 offset) { return (T*)(shared_memory + offset); }

template <class Total> LK_INLINE Total shuffled(const Total& total, int flip) {
  const auto words = bit_cast<Pack<uint32, sizeof(Total) / 4>>(total);
  return bit_cast<Total>(each<sizeof(Total) / 4>([&](int i) { return __shfl_xor_sync(~0u, words[i], flip); }));
}

// Among `width` neighbours in a warp, a power of two.
template <class Total> LK_INLINE void merge_in_warp(Total& total, uint32 width) {
#pragma unroll
  for (int flip = 1; flip < 32; flip *= 2) {
    if (flip >= width) break;
    total.merge(shuffled(total, flip));
  }
}

// All agree on the maximum first, so that each rescales once.
template <class T> LK_INLINE void merge_in_warp(Totals<ExpSum<T>>& totals, uint32 width) {
  ExpSum<T>& own = totals.row[0];
  Max<T> top{own.top};
  merge_in_warp(top, width);
  Sum<T> sum{own.total * own.decay(own.top - own.shift(top.best))};
  merge_in_warp(sum, width);
  own = {top.best, sum.total};
}

template <class First, class Second> LK_INLINE void merge_in_warp(Together<First, Second>& totals, uint32 width) {
  merge_in_warp(totals.first, width);
  merge_in_warp(totals.second, width);
}

// Of `count` totals that lie side by side. Every lane ends with the whole.
template <int Width, class Total> LK_INLINE Total merged_by_lanes(const Total* totals, uint32 count) {
  Total total = threadIdx.x % Width < count ? totals[threadIdx.x % Width] : Total{};
  merge_in_warp(total, Width);
  return total;
}

// Merges take turns at two places, so that one barrier is enough: no warp can be two merges ahead of another.
// In a cluster only the first warp needs the block's total, to post it.
template <class Total> LK_INLINE void merge_in_block(Total& total, uint32 number) {
  Total* of_warp = in_shared<Total>(number % 2 * 32 * kTotalBytes);
  merge_in_warp(total, 32);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = total;
  __syncthreads();
  if (LK_CLUSTER == 1 || threadIdx.x < 32) total = merged_by_lanes<kMostThreads / 32>(of_warp, blockDim.x / 32);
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

// The blocks of a cluster post their totals into each other's shared memory. A barrier there counts the bytes
// that arrive, which spares the fence that a barrier of the whole cluster would need.
// The mailboxes are double-buffered, as no block can be more than one merge ahead of another.
struct Mailboxes {
  uint32 offset;  // of their two barriers; the totals follow
  uint32 slots, slot;
  bool posts;
};

#if LK_CLUSTER > 1
#define LK_CLUSTER_DIMS __attribute__((cluster_dims(LK_CLUSTER, 1, 1)))

LK_INLINE uint32 shared_address(uint32 offset) { return __cvta_generic_to_shared(shared_memory + offset); }

LK_INLINE uint32 in_block(uint32 address, uint32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

LK_INLINE void open_mailboxes(uint32 offset) {
  for (int box = 0; box < 2 && threadIdx.x == 0; ++box)
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(offset + 8 * box)) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}

#define LK_POST "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
template <int Count> LK_INLINE void post(uint32 to, const uint32* word, uint32 barrier) {
  if constexpr (Count == 1) {
    asm volatile(LK_POST ".b32 [%0], %2, [%1];" ::"r"(to), "r"(barrier), "r"(word[0]) : "memory");
  } else {
    asm volatile(LK_POST ".v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
                 ::"r"(to), "r"(barrier), "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3]) : "memory");
  }
}

// Other blocks' posts must be acquired at the cluster's scope. From CUDA 12.8 that can be done for shared memory
// alone, which keeps a row's weights in L1.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define LK_WAIT "mbarrier.try_wait.parity.relaxed.cluster"
#define LK_AFTER_WAIT "fence.acquire.sync_restrict::shared::cluster.cluster;"
#else
#define LK_WAIT "mbarrier.try_wait.parity.acquire.cluster"
#define LK_AFTER_WAIT ""
#endif
LK_INLINE void wait_for_posts(uint32 barrier, uint32 phase) {
  for (uint32 has_all = 0; !has_all;) {
    asm volatile("{ .reg .pred p; " LK_WAIT ".shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(has_all) : "r"(barrier), "r"(phase) : "memory");
  }
  asm volatile(LK_AFTER_WAIT ::: "memory");
}

template <class Total> LK_INLINE void merge_in_cluster(Total& total, uint32 number, const Mailboxes& boxes) {
  const uint32 barrier = shared_address(boxes.offset + number % 2 * 8);
  const uint32 first = boxes.offset + 16 + number % 2 * LK_CLUSTER * boxes.slots * kRows * kTotalBytes;
  if (number == 0) asm volatile("barrier.cluster.wait;" ::: "memory");  // all are open
  if (!kIsBlock) __syncthreads();  // the last merge has been read. A whole block has just met
  if (threadIdx.x == 0) {
    const uint32 bytes = LK_CLUSTER * boxes.slots * sizeof(Total);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
  }
  if (boxes.posts) {
    const uint32 place = shared_address(first + (boxes.slot * LK_CLUSTER + blockIdx.x % LK_CLUSTER) * sizeof(Total));
    const auto words = bit_cast<Pack<uint32, sizeof(Total) / 4>>(total);
    constexpr int kWords = sizeof(Total) % 16 ? 1 : 4;
#pragma unroll 1
    for (uint32 rank = 0; rank < LK_CLUSTER; ++rank) {
#pragma unroll
      for (uint32 i = 0; i < sizeof(Total) / 4; i += kWords)
        post<kWords>(in_block(place, rank) + 4 * i, words.lane + i, in_block(barrier, rank));
    }
  }
  wait_for_posts(barrier, number / 2 % 2);
  const Total* of_block = in_shared<Total>(first) + boxes.slot * LK_CLUSTER;
  if constexpr (kIsBlock) {
    total = merged_by_lanes<LK_CLUSTER>(of_block, LK_CLUSTER);
  } else {
    total = of_block[0];
#pragma unroll
    for (int rank = 1; rank < LK_CLUSTER; ++rank) total.merge(of_block[rank]);
  }
}
#else
#define LK_CLUSTER_DIMS
LK_INLINE void open_mailboxes(uint32) {}
template <class Total> LK_INLINE void merge_in_cluster(Total&, uint32, const Mailboxes&) {}
#endif

}  // namespace lk
