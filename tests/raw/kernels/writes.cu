// Ways to write `out`, right and racy. One kernel holds them all, so that it is compiled once.
#include <cooperative_groups.h>
#include <cuda_fp16.h>

enum Pattern {
  // Racy.
  INCREMENT, DECREMENT, IN_TWO_WARPS, IN_TWO_BLOCKS, BARRIER_BETWEEN_BLOCKS, SYNCWARP_BETWEEN_WARPS, OTHER_TILE,
  STATIC_HISTOGRAM, DYNAMIC_HISTOGRAM, DEVICE_VARIABLE, SCATTER, VECTORS, OVERLAP, COPY, ZEROED_BESIDE_ATOMICS,
  ZEROED_AND_FENCED, FENCES_ALONE, LOCK_WITHOUT_FENCE, LOCK_WITH_BLOCK_FENCE, LOCK_FOR_EACH_BLOCK, LAST_BLOCK_ADDS,
  // Right.
  ATOMICS, SAME_VALUE, BROADCAST_NAN, BROADCAST_ZERO, BYTES, HALF_BESIDE_ATOMIC, LOCAL, BARRIERS, SYNCWARP, SHUFFLES,
  CHAIN_OF_MASKS, TILES, HISTOGRAM, LOCK, LOCK_RELEASED_BY_STORE, SHARED_LOCK, TICKET_LOCK, LAST_BLOCK,
  COUNTER_RESET,
};

__device__ int total;

__device__ void add_under_lock(int* lock, int* sum, Pattern pattern) {
  while (atomicCAS(lock, 0, 1)) {}
  *sum += 1;
  if (pattern == LOCK_WITH_BLOCK_FENCE || pattern == SHARED_LOCK) __threadfence_block();
  else if (pattern != LOCK_WITHOUT_FENCE) __threadfence();
  if (pattern == LOCK_RELEASED_BY_STORE) *(volatile int*)lock = 0;
  else atomicExch(lock, 0);
}

// For three blocks of 64 threads, and 256 zeros.
__global__ void writes(int* out, Pattern pattern) {
  __shared__ int cells[8];
  extern __shared__ int dynamic[];
  int t = threadIdx.x, b = blockIdx.x, lane = t % 32, id = 64 * b + t;
  volatile int* polled = out;
  if (t < 8) cells[t] = dynamic[t] = 0;
  __syncthreads();

  switch (pattern) {
    case INCREMENT: out[5] += 1; break;
    case DECREMENT: out[5] -= 1; break;
    case IN_TWO_WARPS: if (lane == 3) out[b] += 1; break;
    case IN_TWO_BLOCKS: if (t == 7 && b) out[0] += 1; break;
    case BARRIER_BETWEEN_BLOCKS:
    case BARRIERS:
      for (int turn = 0; turn < 64; turn += 9) {
        if (t == turn) out[pattern == BARRIERS ? b : 0] += 1;
        __syncthreads();
      }
      break;
    case SYNCWARP_BETWEEN_WARPS:
    case SYNCWARP:
    case SHUFFLES:
      for (int turn = 0; turn < 32; ++turn) {
        if (lane == turn) out[pattern == SYNCWARP_BETWEEN_WARPS ? b : id / 32] += 1;
        if (pattern == SHUFFLES) __shfl_xor_sync(~0u, t, 1);
        else __syncwarp();
      }
      break;
    case OTHER_TILE:
    case TILES: {
      auto tile = cooperative_groups::tiled_partition<8>(cooperative_groups::this_thread_block());
      if (t % 8 == 0) out[id / 8] = 1;
      tile.sync();
      if (t % 8 == 1) out[id / 8 ^ (pattern == OTHER_TILE)] = 2;
      break;
    }
    case CHAIN_OF_MASKS:
      if (t == 0) out[b] = 1;
      if (t == 0 || t == 1) __syncwarp(0b011);
      if (t == 1 || t == 2) __syncwarp(0b110);
      if (t == 2) out[b] = 2;
      break;
    case STATIC_HISTOGRAM: cells[t % 8] += 1; break;
    case DYNAMIC_HISTOGRAM: dynamic[2 + t % 4] += 1; break;
    case HISTOGRAM:
      atomicAdd(cells + t % 8, 1);
      __syncthreads();
      if (t < 8) atomicAdd(out + t, cells[t] *= 2);
      break;
    case DEVICE_VARIABLE: total += 1; break;
    case SCATTER: out[id % 191] = id; break;
    case VECTORS: ((int4*)out)[b] = make_int4(1, 2, 3, t); break;
    case OVERLAP:
      if (id == 0) out[1] = 1;
      if (id == 1) ((char*)out)[6] = 1;
      break;
    case COPY: {
      int own[8] = {t};
      memcpy(out, own, 4 * (b + 3));
      break;
    }
    case ZEROED_BESIDE_ATOMICS:
    case ZEROED_AND_FENCED:
      if (id == 0) out[0] = 0;
      if (pattern == ZEROED_AND_FENCED) __threadfence();
      __syncthreads();
      if (t == 0) atomicAdd(out, 1);
      break;
    case FENCES_ALONE:
      __threadfence();
      polled[0] = polled[0] + 1;
      __threadfence();
      break;
    case ATOMICS:
      atomicAdd(out, 1);
      atomicMax(out, t);
      atomicExch(out, id);
      break;
    case SAME_VALUE: out[0] = cells[0] = 1; break;
    case BROADCAST_NAN: ((float*)out)[0] = __int_as_float(t % 2 ? 0xFFC00000 : 0x7FFFFFFF); break;
    case BROADCAST_ZERO: ((__half*)out)[0] = __half(t % 2 ? 0.0f : -0.0f); break;
    case BYTES: ((char*)out)[id] = id + 1; break;
    case HALF_BESIDE_ATOMIC:
      if (id == 1) ((short*)out)[0] = 9;
      atomicAdd(out, 1 << 16);
      break;
    case LOCAL: {
      volatile int own[4];
      for (int i = 0; i < 4; ++i) own[(i + t) % 4] = id;
      out[id] = own[0];
      break;
    }
    case LOCK:
    case LOCK_WITHOUT_FENCE:
    case LOCK_WITH_BLOCK_FENCE:
    case LOCK_RELEASED_BY_STORE: add_under_lock(out, out + 1, pattern); break;
    case LOCK_FOR_EACH_BLOCK: add_under_lock(out + b, out + 3, pattern); break;
    case SHARED_LOCK: add_under_lock(cells, cells + 1, pattern); break;
    case TICKET_LOCK: {
      int ticket = atomicAdd(out, 1);
      while (polled[1] != ticket) {}
      polled[2] = polled[2] + 1;
      __threadfence();
      polled[1] = polled[1] + 1;
      break;
    }
    case LAST_BLOCK:
    case LAST_BLOCK_ADDS:
      out[1 + id] = id;
      __threadfence();
      __syncthreads();
      if (t == 0) cells[0] = atomicAdd(out, 1) == gridDim.x - 1;
      __syncthreads();
      if (!cells[0]) break;
      out[pattern == LAST_BLOCK ? 1 + t : 200] += out[65 + t] + out[129 + t];
      if (t == 40) out[0] = 0;
      break;
    case COUNTER_RESET: if (atomicAdd(out, 3) == 3 * 191) out[0] = 0; break;
  }
}
