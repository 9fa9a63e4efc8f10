// Complex arithmetic in which no intermediate overflows or underflows.

namespace lk {

template <class R> LK_INLINE Complex<R> operator+(Complex<R> a, Complex<R> b) { return {a.real + b.real, a.imag + b.imag}; }
template <class R> LK_INLINE Complex<R> operator-(Complex<R> a, Complex<R> b) { return {a.real - b.real, a.imag - b.imag}; }
template <class R> LK_INLINE Complex<R> operator-(Complex<R> a) { return {-a.real, -a.imag}; }
template <class R> LK_INLINE bool operator==(Complex<R> a, Complex<R> b) { return a.real == b.real && a.imag == b.imag; }
template <class R> LK_INLINE bool operator!=(Complex<R> a, Complex<R> b) { return !(a == b); }

// value * 2^exponent, with a value whose square is safe in a double.
struct Scaled {
  Complex<double> value;
  int exponent;

  template <class R> LK_INLINE static Scaled from(Complex<R> z) {
    const double larger = fmax(fabs(double(z.real)), fabs(double(z.imag)));
    if (same<R, float> || larger == 0 || !isfinite(larger)) return {{z.real, z.imag}, 0};
    const int exponent = ilogb(larger);
    return {{scalbn(double(z.real), -exponent), scalbn(double(z.imag), -exponent)}, exponent};
  }

  template <class R> LK_INLINE Complex<R> to() const {
    if (same<R, float>) return {R(value.real), R(value.imag)};
    return {R(scalbn(value.real, exponent)), R(scalbn(value.imag, exponent))};
  }
};

LK_INLINE Complex<double> plain_product(Complex<double> a, Complex<double> b) {
  return {fma(a.real, b.real, -a.imag * b.imag), fma(a.real, b.imag, a.imag * b.real)};
}

LK_INLINE Complex<double> plain_quotient(Complex<double> a, Complex<double> b) {
  const double norm = fma(b.real, b.real, b.imag * b.imag);
  if (norm == 0) return {a.real / norm, a.imag / norm};
  if (isinf(norm)) return {a.real * 0, a.imag * 0};
  const Complex<double> above = plain_product(a, {b.real, -b.imag});
  return {above.real / norm, above.imag / norm};
}

template <class R> LK_INLINE Complex<R> operator*(Complex<R> x, Complex<R> y) {
  const Scaled a = Scaled::from(x), b = Scaled::from(y);
  return Scaled{plain_product(a.value, b.value), a.exponent + b.exponent}.to<R>();
}

template <class R> LK_INLINE Complex<R> operator/(Complex<R> x, Complex<R> y) {
  const Scaled a = Scaled::from(x), b = Scaled::from(y);
  return Scaled{plain_quotient(a.value, b.value), a.exponent - b.exponent}.to<R>();
}

}  // namespace lk
