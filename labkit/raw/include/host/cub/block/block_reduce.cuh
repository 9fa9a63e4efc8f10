// cub::BlockReduce. Only thread 0 gets the result; the others get poison.
//
// As in CUB's default algorithm, there is one barrier, after which thread 0 reads the warps' results from the
// storage. So to use the storage again with no barrier in between is a race here too.
#pragma once

#include <cub/warp/warp_reduce.cuh>

namespace cub {

enum BlockReduceAlgorithm { BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY, BLOCK_REDUCE_RAKING, BLOCK_REDUCE_WARP_REDUCTIONS };

template <class T, int X, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int Y = 1, int Z = 1>
class BlockReduce {
  static constexpr int threads = X * Y * Z;

 public:
  struct TempStorage : labkit::Slots<T, (threads + warpSize - 1) / warpSize> {};

  BlockReduce() : storage(own_storage()) {}
  BlockReduce(TempStorage& storage) : storage(storage) {}

  template <class Op>
  T Reduce(T value, Op op, int valid = threads) {
    int rank = labkit::thread_rank();
    if (rank >= threads || rank != rank_in_declared_shape())
      labkit::scheduler->fail("cub::BlockReduce is declared for a block of (%d, %d, %d), but this one is (%u, %u, %u)",
                              X, Y, Z, blockDim.x, blockDim.y, blockDim.z);
    valid = min(valid, threads);
    int warp = rank / warpSize;
    value = labkit::reduce_to_first_lane<warpSize>(value, op, valid - warp * warpSize);
    if (labkit::lane() == 0) storage[warp] = value;
    __syncthreads();
    if (rank) return labkit::poisoned(value);
    for (int other = 1; other * warpSize < valid; ++other) value = op(value, storage[other]);
    return value;
  }

  template <int N, class Op>
  T Reduce(T (&values)[N], Op op) {
    T own = values[0];
    for (int i = 1; i < N; ++i) own = op(own, values[i]);
    return Reduce(own, op);
  }

  T Sum(T value, int valid = threads) { return Reduce(value, cub::Sum(), valid); }

  template <int N>
  T Sum(T (&values)[N]) {
    return Reduce(values, cub::Sum());
  }

 private:
  static TempStorage& own_storage() {
    __shared__ TempStorage storage;
    return storage;
  }

  // CUB takes no notice of an axis that is declared to be 1.
  static int rank_in_declared_shape() {
    return threadIdx.x + (Y > 1 ? X * threadIdx.y : 0) + (Z > 1 ? X * Y * threadIdx.z : 0);
  }

  TempStorage& storage;
};

}  // namespace cub
