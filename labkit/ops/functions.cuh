namespace lk {

// The hardware's tanh is one instruction, good to 11 bits: enough for bfloat16 alone.
template <class Stored, class T> LK_INLINE T hyperbolic_tangent(T x) {
#if __CUDA_ARCH__ >= 750
  if constexpr (same<Stored, bfloat16>) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return tanh(x);
}

// The exponent is never positive, so that the least results are subnormal and not 1 / inf.
template <class T> LK_INLINE T logistic(T x) {
  const T small = exp(-fabs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

// IEEE 754's maximum and minimum: NaN wins, and -0 is below +0.
template <class T> LK_INLINE bool is_above(T x, T y) {
  if constexpr (is_float<T>) return x > y || (x == y && signbit(y));
  else return x > y;
}

}  // namespace lk
