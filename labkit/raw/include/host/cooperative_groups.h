// Cooperative groups: the block, and its tiles up to the size of a warp.
#pragma once

namespace cooperative_groups {

// A block or a tile, for code that takes either.
class thread_group {
 public:
  unsigned long long num_threads() const { return width ? width : blockDim.x * blockDim.y * blockDim.z; }
  unsigned long long size() const { return num_threads(); }
  unsigned long long thread_rank() const { return width ? labkit::lane() % width : labkit::thread_rank(); }
  void sync() const { width ? __syncwarp(labkit::tile_mask(width)) : __syncthreads(); }

 protected:
  explicit thread_group(unsigned width) : width(width) {}

 private:
  friend thread_group tiled_partition(const thread_group& parent, unsigned width);

  unsigned width;  // 0 for the block
};

class thread_block : public thread_group {
 public:
  static unsigned num_threads() { return blockDim.x * blockDim.y * blockDim.z; }
  static unsigned size() { return num_threads(); }
  static unsigned thread_rank() { return labkit::thread_rank(); }
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 dim_threads() { return blockDim; }
  static dim3 group_dim() { return blockDim; }
  static void sync() { __syncthreads(); }

 private:
  friend thread_block this_thread_block();

  thread_block() : thread_group(0) {}
};

template <unsigned Width, class Parent = void>
class thread_block_tile;

template <unsigned Width>
class thread_block_tile<Width, void> : public thread_group {
  static_assert(Width && 32 % Width == 0, "on the host, a tile has 1, 2, 4, 8, 16 or 32 threads");

 public:
  static constexpr unsigned num_threads() { return Width; }
  static constexpr unsigned size() { return Width; }
  static unsigned thread_rank() { return labkit::lane() % Width; }
  unsigned meta_group_rank() const { return rank_in_parent / Width; }
  unsigned meta_group_size() const { return (parent_size + Width - 1) / Width; }
  static void sync() { __syncwarp(mask()); }

  template <class T>
  T shfl(T value, int source) const {
    return by_words(value, [=](unsigned word) { return __shfl_sync(mask(), word, source, Width); });
  }
  template <class T>
  T shfl_up(T value, unsigned delta) const {
    return by_words(value, [=](unsigned word) { return __shfl_up_sync(mask(), word, delta, Width); });
  }
  template <class T>
  T shfl_down(T value, unsigned delta) const {
    return by_words(value, [=](unsigned word) { return __shfl_down_sync(mask(), word, delta, Width); });
  }
  template <class T>
  T shfl_xor(T value, unsigned flip) const {
    return by_words(value, [=](unsigned word) { return __shfl_xor_sync(mask(), word, flip, Width); });
  }

  int any(int predicate) const { return __any_sync(mask(), predicate); }
  int all(int predicate) const { return __all_sync(mask(), predicate); }
  unsigned ballot(int predicate) const { return __ballot_sync(mask(), predicate) >> first_lane(); }
  template <class T>
  unsigned match_any(T value) const {
    return __match_any_sync(mask(), value) >> first_lane();
  }

 protected:
  thread_block_tile(unsigned rank_in_parent, unsigned parent_size)
      : thread_group(Width), rank_in_parent(rank_in_parent), parent_size(parent_size) {}

 private:
  static unsigned mask() { return labkit::tile_mask(Width); }
  static unsigned first_lane() { return labkit::lane() & -Width; }

  template <class T, class Shuffle>
  static T by_words(T value, Shuffle shuffle) {
    static_assert(sizeof(T) <= 32, "a tile's shuffle moves at most 32 bytes");
    unsigned words[(sizeof(T) + 3) / 4] = {};
    __builtin_memcpy(words, &value, sizeof value);
    for (unsigned& word : words) word = shuffle(word);
    __builtin_memcpy(&value, words, sizeof value);
    return value;
  }

  unsigned rank_in_parent, parent_size;
};

template <unsigned Width, class Parent>
class thread_block_tile : public thread_block_tile<Width> {
 public:
  explicit thread_block_tile(const Parent& parent) : thread_block_tile<Width>(parent.thread_rank(), parent.size()) {}
};

inline thread_block this_thread_block() { return {}; }

template <unsigned Width, class Parent>
inline thread_block_tile<Width, Parent> tiled_partition(const Parent& parent) {
  return thread_block_tile<Width, Parent>(parent);
}

inline thread_group tiled_partition(const thread_group&, unsigned width) {
  if (!width || 32 % width) labkit::scheduler->fail("a tile has 1, 2, 4, 8, 16 or 32 threads, not %u", width);
  return thread_group(width);
}

template <class Group>
inline void sync(const Group& group) {
  group.sync();
}

}  // namespace cooperative_groups
