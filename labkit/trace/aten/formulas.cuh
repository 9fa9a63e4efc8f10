namespace lk {

// PyTorch leaves an integer's division by 0 undefined on a GPU. Here it must not trap, and nor may lowest / -1.
template <class T> LK_INLINE T truncated_quotient(T x, T y) {
  if constexpr (is_float<T>) return trunc(x / y);
  else return y == 0 ? T(0) : y < 0 && y == T(-1) ? T(-wrapping(x)) : T(x / y);
}

template <class T> LK_INLINE T truncated_remainder(T x, T y) {
  if constexpr (is_float<T>) return fmod(x, y);
  else return T(wrapping(x) - wrapping(truncated_quotient(x, y)) * wrapping(y));
}

template <class T> LK_INLINE bool signs_differ(T rest, T y) { return rest != 0 && (rest < 0) != (y < 0); }

template <class T> LK_INLINE T floored_remainder(T x, T y) {
  const T rest = truncated_remainder(x, y);
  return signs_differ(rest, y) ? T(rest + y) : rest;
}

// As in Python, floats go by their remainder: x / y may round up to a whole number.
template <class T> LK_INLINE T floored_quotient(T x, T y) {
  const T rest = truncated_remainder(x, y);
  if constexpr (is_float<T>) return y == 0 ? x / y : rint((x - rest) / y - signs_differ(rest, y));
  else return T(truncated_quotient(x, y) - signs_differ(rest, y));
}

// C++ leaves a shift by the width or more undefined, and by a negative count.
template <class T> LK_INLINE T shifted_left(T x, T y) { return uint64(y) < 8 * sizeof(T) ? T(wrapping(x) << y) : T(0); }
template <class T> LK_INLINE T shifted_right(T x, T y) { return uint64(y) < 8 * sizeof(T) ? T(x >> y) : T(-(x < 0)); }

// PyTorch's binary cross-entropy stops its logarithms at -100.
template <class T> LK_INLINE T binary_cross_entropy(T x, T target) {
  const T yes = log(x), no = log1p(-x);
  return (target - 1) * (no < -100 ? -100 : no) - target * (yes < -100 ? -100 : yes);
}

}  // namespace lk
