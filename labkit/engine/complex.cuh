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

// The plain quotient can be over 4 ULP off in a double. Dividing what it leaves over brings that down to 2.
LK_INLINE Complex<double> refined_quotient(Complex<double> a, Complex<double> b) {
  const double scale = 1 / fma(b.real, b.real, b.imag * b.imag);
  const Complex<double> inverse{b.real * scale, -b.imag * scale}, q = plain_product(a, inverse);
  if (!isfinite(q.real + q.imag) || scale == 0) return plain_quotient(a, b);
  const Complex<double> rest{fma(-q.real, b.real, fma(q.imag, b.imag, a.real)),
                             fma(-q.real, b.imag, fma(-q.imag, b.real, a.imag))};
  return q + plain_product(rest, inverse);
}

template <class R> LK_INLINE Complex<R> operator*(Complex<R> x, Complex<R> y) {
  const Scaled a = Scaled::from(x), b = Scaled::from(y);
  return Scaled{plain_product(a.value, b.value), a.exponent + b.exponent}.to<R>();
}

template <class R> LK_INLINE Complex<R> operator/(Complex<R> x, Complex<R> y) {
  const Scaled a = Scaled::from(x), b = Scaled::from(y);
  const auto quotient = same<R, float> ? plain_quotient(a.value, b.value) : refined_quotient(a.value, b.value);
  return Scaled{quotient, a.exponent - b.exponent}.to<R>();
}

}  // namespace lk
