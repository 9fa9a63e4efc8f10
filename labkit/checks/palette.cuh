// Checks every element of an array too large for NumPy. Inputs are drawn from a small palette, so the distinct
// (inputs, result) tuples are few: `labkit_distinct` finds them, and NumPy judges those.
// Plain division and no code from the engine, so that the two share no mistake.

using u64 = unsigned long long;

__device__ inline u64 scramble(u64 x) {
  x = (x ^ x >> 31) * 0x9e3779b97f4a7c15ull;
  x = (x ^ x >> 29) * 0xd6e8feb86659fd93ull;
  return x ^ x >> 32;
}

struct Division { u64 quotient, remainder; };

// A CPU takes up to 90 cycles over a 64-bit division, and few need one.
__device__ inline Division divided(u64 x, u64 by) {
  if (x < by) return {0, x};
  if (by == 1) return {x, 0};
  if (x >> 32) return {x / by, x % by};
  return {unsigned(x) / unsigned(by), unsigned(x) % unsigned(by)};
}

// An element is one or two of these pieces.
__device__ inline u64 get(const char* address, u64 size) {
  return size == 1 ? *(const unsigned char*)address : size == 2 ? *(const unsigned short*)address
       : size == 4 ? *(const unsigned*)address : *(const u64*)address;
}

__device__ inline void put(char* address, u64 size, u64 bits) {
  if (size == 1) *address = bits;
  else if (size == 2) *(unsigned short*)address = bits;
  else if (size == 4) *(unsigned*)address = bits;
  else *(u64*)address = bits;
}

__device__ inline u64 claim(u64* slot, u64 value) {
#ifdef LABKIT_HOST
  const u64 old = *slot;
  if (!old) *slot = value;
  return old;
#else
  const u64 old = *slot;  // nearly always taken already, and a load is far cheaper than an atomic
  return old ? old : atomicCAS(slot, 0ull, value);
#endif
}

#define FOR_EACH(i, count) \
  for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < (count); i += u64(gridDim.x) * blockDim.x)

struct Scatter { u64 length, size, colours, seed, only_compare; };

extern "C" __global__ void labkit_scatter(char* data, const char* palette, unsigned* differs, const Scatter s) {
  FOR_EACH(element, s.length) {
    const u64 pick = (scramble(element + scramble(s.seed + 1)) >> 32) * s.colours >> 32;
    const char* from = palette + (s.colours == s.length ? element : pick) * s.size;
    for (u64 piece = 0; piece < s.size; piece += 8) {
      const u64 bits = get(from + piece, s.size);
      char* to = data + element * s.size + piece;
      if (!s.only_compare) put(to, s.size, bits);
      else if (get(to, s.size) != bits) *differs = 1;
    }
  }
}

constexpr int kMostArrays = 8, kMostDims = 32;

struct Distinct {
  u64 count, rank, arrays, slots, capacity;
  u64 shape[kMostDims];
  struct { u64 address, size, strides[kMostDims]; } array[kMostArrays];
};

// `records` gets, for each distinct tuple, the flat index of one element that has it and 16 bytes an array.
extern "C" __global__ void labkit_distinct(u64* table, u64* records, u64* found, const Distinct d) {
  FOR_EACH(flat, d.count) {
    u64 address[kMostArrays], rest = flat, hash = 0;
    for (int a = 0; a < kMostArrays; ++a) address[a] = d.array[a].address;
    for (int dim = int(d.rank) - 1; dim >= 0; --dim) {
      const auto [above, index] = divided(rest, d.shape[dim]);
      rest = above;
      for (int a = 0; a < kMostArrays; ++a) address[a] += index * d.array[a].strides[dim];
    }
    for (int a = 0; a < kMostArrays; ++a)
      for (u64 piece = 0; piece < d.array[a].size; piece += 8)
        hash = scramble(scramble(hash + 1) ^ get((const char*)address[a] + piece, d.array[a].size));
    hash |= 1ull << 63;  // 0 marks a free slot

    const u64 last = d.slots - 1;  // `slots` is a power of two
    for (u64 slot = hash & last;; slot = (slot + 1) & last) {
      const u64 owner = claim(table + slot, hash);
      if (owner == hash) break;
      if (owner) {
        if (*(volatile u64*)found > d.capacity) return;
        continue;
      }
      const u64 number = atomicAdd(found, 1ull);
      if (number >= d.capacity) return;
      u64* record = records + number * (1 + 2 * d.arrays);
      record[0] = flat;
      for (int a = 0; a < kMostArrays; ++a)
        for (u64 piece = 0; piece < d.array[a].size; piece += 8)
          record[1 + 2 * a + piece / 8] = get((const char*)address[a] + piece, d.array[a].size);
      break;
    }
  }
}
