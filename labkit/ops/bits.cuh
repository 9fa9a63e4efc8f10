namespace lk {

template <class T> LK_INLINE T complement(T x) {
  if constexpr (same<T, bool>) return !x;
  else return ~x;
}

// C++ leaves a shift by the width or more undefined, and by a negative count. Here all the bits then drop out.
// Only the shift itself depends on x, so a count that is one number costs nothing more.
template <class T> constexpr uint32 kTopBit = sizeof(T) == 8 ? 63 : 31;
template <class T> LK_INLINE uint32 shift_count(T y) { return min(wrapping(y), decltype(wrapping(y))(kTopBit<T>)); }

template <class T> LK_INLINE T shifted_left(T x, T y) {
  return sizeof(T) < 4 || wrapping(y) <= kTopBit<T> ? T(wrapping(x) << shift_count(y)) : T(0);
}

template <class T> LK_INLINE T shifted_right(T x, T y) {
  return sizeof(T) < 4 || T(-1) < 0 || wrapping(y) <= kTopBit<T> ? T(x >> shift_count(y)) : T(0);
}

}  // namespace lk
