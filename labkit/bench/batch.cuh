// Fills and compares one operand of all the calls of a round, at the speed of the memory. This file follows elements.cuh.

constexpr int kMostCalls = 256;
constexpr u64 kChunkBytes = 32 << 10;

struct Difference { u64 count, far, largest; };  // `largest` has the bits of a double, which sort as it does

struct Batch {
  u64 calls, poison, seed, mask, least, limit;
  Difference* found;
  u64 others[2];
  u64 count, size, fraction_bits, is_signed;  // each call has `count` elements of `size` bytes
  u64 rank, shape[kMostDims], strides[kMostDims];  // rank 0: the elements leave no gaps
  u64 addresses[kMostCalls];
  unsigned char picks[kMostCalls];  // which of `others` goes with each call
};

struct alignas(16) Vector { u64 low, high; };

__device__ inline u64 offset_of(const Batch& b, u64 element) {
  u64 offset = b.rank ? 0 : element * b.size;
  for (int axis = int(b.rank) - 1; axis >= 0; --axis) {
    const auto [above, along] = divided(element, b.shape[axis]);
    offset += along * b.strides[axis];
    element = above;
  }
  return offset;
}

// Visits each call's array beside its other one, by vectors where it can, and ends each chunk with `done(call)`.
// Neighbouring blocks take the same chunk of different calls, so that they share the other array in L2.
// The last call comes first, as work that is still under way would show there.
template <typename OnVector, typename OnElement, typename Done>
__device__ inline void for_each_pair(const Batch& b, OnVector on_vector, OnElement on_element, Done done) {
  const u64 chunk = kChunkBytes / b.size, lanes = sizeof(Vector) / b.size;
  for (u64 task = blockIdx.x; task < b.calls * ((b.count + chunk - 1) / chunk); task += gridDim.x) {
    const auto [which, from_last] = divided(task, b.calls);
    const u64 call = b.calls - 1 - from_last, own = b.addresses[call], other = b.others[b.picks[call]];
    const u64 begin = which * chunk, end = begin + chunk < b.count ? begin + chunk : b.count;
    const u64 vectors = b.rank || (own | other) % sizeof(Vector) ? 0 : (end - begin) / lanes;
    for (u64 i = threadIdx.x; i < vectors; i += blockDim.x)
      on_vector((Vector*)(own + begin * b.size) + i, (Vector*)(other + begin * b.size) + i);
    for (u64 i = begin + vectors * lanes + threadIdx.x; i < end; i += blockDim.x)
      on_element((char*)(own + offset_of(b, i)), (char*)(other + offset_of(b, i)));
    done(call);
  }
}

extern "C" __global__ void labkit_copy(const Batch b) {
  for_each_pair(
      b, [](Vector* own, Vector* other) { *own = *other; },
      [&](char* own, char* other) { put(own, b.size, get(other, b.size)); }, [](u64) {});
}

extern "C" __global__ void labkit_poison(const Batch b) {
  for_each_pair(
      b, [&](Vector* own, Vector*) { *own = {b.poison, b.poison}; },
      [&](char* own, char*) { put(own, b.size, b.poison); }, [](u64) {});
}

__device__ inline u64 lane_mask(const Batch& b) { return ~0ull >> (64 - 8 * b.size); }

// Flips random bits under `mask`, in elements whose magnitude is from `least` to below `limit`, and stays so.
// A float that has no bit there may be a label or a bound, such as 1, and is left alone.
extern "C" __global__ void labkit_perturb(const Batch b) {
  const u64 magnitude = lane_mask(b) >> b.is_signed;
  const auto perturbed = [&](u64 word, const void* address, u64 bytes) {
    const u64 noise = scramble(u64(address) + scramble(b.seed));
    for (u64 shift = 0; shift < 8 * bytes; shift += 8 * b.size) {
      const u64 flips = noise >> shift & b.mask, before = word >> shift & magnitude, after = before ^ flips;
      if (b.fraction_bits && !(before & b.mask)) continue;
      if (before >= b.least && after >= b.least && before < b.limit && after < b.limit) word ^= flips << shift;
    }
    return word;
  };
  for_each_pair(
      b, [&](Vector* own, Vector*) { *own = {perturbed(own->low, &own->low, 8), perturbed(own->high, &own->high, 8)}; },
      [&](char* own, char*) { put(own, b.size, perturbed(get(own, b.size), own, b.size)); }, [](u64) {});
}

// An integer's value, or a float's times a constant of its format. A narrow infinity or NaN becomes a large number.
__device__ inline double scaled(const Batch& b, u64 bits) {
  const u64 sign = 1ull << (8 * b.size - 1);
  if (!b.fraction_bits) return double(b.is_signed ? bits ^ sign : bits);
  const u64 bias = b.size < 8 ? 512ull << 52 : 0;  // a CPU is slow on subnormals
  const union { u64 bits; double value; } wide = {((bits & (sign - 1)) << (52 - b.fraction_bits)) + bias};
  return bits & sign ? -wide.value : wide.value;
}

__device__ inline u64 magnitude_bits(double x) {
  const union { double value; u64 bits; } both = {x};
  return both.bits << 1 >> 1;
}

__device__ inline void merge_into(Difference* total, Difference part) {
#ifdef LABKIT_HOST
  *total = {total->count + part.count, total->far + part.far,
            total->largest > part.largest ? total->largest : part.largest};
#else
  if (!__any_sync(~0u, part.count)) return;
  for (int lane = 16; lane; lane /= 2) {
    part.count += __shfl_xor_sync(~0u, part.count, lane);
    part.far += __shfl_xor_sync(~0u, part.far, lane);
    part.largest = max(part.largest, __shfl_xor_sync(~0u, part.largest, lane));
  }
  if (threadIdx.x % 32) return;
  atomicAdd(&total->count, part.count);
  atomicAdd(&total->far, part.far);
  atomicMax(&total->largest, part.largest);
#endif
}

// For each call, how many elements differ from the other array's, how many by a 16th of their size, and the
// largest difference.
extern "C" __global__ void labkit_differences(const Batch b) {
  Difference seen = {};
  const auto compare = [&](u64 own, u64 other, u64 bytes) {
    for (u64 shift = 0; own != other && shift < 8 * bytes; shift += 8 * b.size) {
      const u64 x = own >> shift & lane_mask(b), y = other >> shift & lane_mask(b);
      if (x == y) continue;
      const double first = scaled(b, x), second = scaled(b, y);
      const u64 apart = magnitude_bits(first - second);
      ++seen.count;
      seen.far += apart > magnitude_bits(second / 16);
      if (apart > seen.largest) seen.largest = apart;
    }
  };
  for_each_pair(
      b,
      [&](Vector* own, Vector* other) {
        const Vector x = *own, y = *other;
        compare(x.low, y.low, 8);
        compare(x.high, y.high, 8);
      },
      [&](char* own, char* other) { compare(get(own, b.size), get(other, b.size), b.size); },
      [&](u64 call) {
        merge_into(b.found + call, seen);
        seen = {};
      });
}

// For the timer to learn what a launch costs.
extern "C" __global__ void labkit_nothing() {}
