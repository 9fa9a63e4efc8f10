// Elements of any size in arrays of any layout, for the kernels that fill and examine a trial's buffers.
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

constexpr int kMostDims = 32;
