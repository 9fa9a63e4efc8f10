// CUDA's vector types, with the alignment that they have on a GPU.
#pragma once

#define LABKIT_VECTORS(name, T)                                                     \
  struct name##1 { T x; };                                                          \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };     \
  inline name##1 make_##name##1(T x) { return {x}; }                                \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                        \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define LABKIT_ALL_VECTORS(name, T) \
  struct name##3 { T x, y, z; };    \
  LABKIT_VECTORS(name, T)

LABKIT_VECTORS(uint, unsigned)  // uint3 is the scheduler's
LABKIT_ALL_VECTORS(char, signed char)
LABKIT_ALL_VECTORS(uchar, unsigned char)
LABKIT_ALL_VECTORS(short, short)
LABKIT_ALL_VECTORS(ushort, unsigned short)
LABKIT_ALL_VECTORS(int, int)
LABKIT_ALL_VECTORS(long, long)
LABKIT_ALL_VECTORS(ulong, unsigned long)
LABKIT_ALL_VECTORS(longlong, long long)
LABKIT_ALL_VECTORS(ulonglong, unsigned long long)
LABKIT_ALL_VECTORS(float, float)
LABKIT_ALL_VECTORS(double, double)

#undef LABKIT_ALL_VECTORS
#undef LABKIT_VECTORS

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};
