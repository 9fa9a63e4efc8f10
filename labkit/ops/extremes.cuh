// IEEE 754's maximum and minimum: NaN wins, and -0 is below +0. From sm_80 each is one instruction.

namespace lk {

template <class T> LK_INLINE bool is_above(T x, T y) {
  if constexpr (is_float<T>) return x > y || (x == y && signbit(y));
  else return x > y;
}

template <class T> LK_INLINE T greater_of(T x, T y) { return x != x || is_above(x, y) ? x : y; }
template <class T> LK_INLINE T lesser_of(T x, T y) { return x != x || is_above(y, x) ? x : y; }

#if __CUDA_ARCH__ >= 800
LK_INLINE float greater_of(float x, float y) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
LK_INLINE float lesser_of(float x, float y) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
#endif

}  // namespace lk
