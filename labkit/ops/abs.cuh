namespace lk {

template <class T> LK_INLINE auto magnitude(T x) {
  if constexpr (is_complex<T>) return hypot(x.real, x.imag);
  else if constexpr (is_float<T>) return fabs(x);
  else return T(x < T(0) ? -wrapping(x) : wrapping(x));
}

}  // namespace lk
