namespace lk {

template <class Stored, class T> LK_INLINE T exponential(T x) {
  if constexpr (is_16_bit_float<Stored>) return short_exp<Stored>(x);
  else return exp(x);
}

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

template <class T> LK_INLINE T nearest_whole(T x) {
  if constexpr (is_float<T>) return rint(x);
  else return x;
}

}  // namespace lk
