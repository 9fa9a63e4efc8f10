// What a thread knows of a row so far. Each starts as the total of no terms, `add`s packs of terms, and `merge`s
// with another thread's. Merging is commutative bit for bit, so that all of a team end with the same total.

namespace lk {

// As a tree: its steps do not wait for each other, and a sum loses less.
template <class T, int N, class Join> LK_INLINE T fold(const Pack<T, N>& x, Join join) {
  if constexpr (N == 1) return x[0];
  else return fold(each<N / 2>([&](int i) { return T(join(x[i], x[i + N / 2])); }), join);
}

template <class T> struct Sum {
  T total{0};

  template <class X, int N> LK_INLINE void add(const Pack<X, N>& x) {
    const auto plus = [](auto a, auto b) { return a + b; };
    if constexpr (sizeof(X) <= 2) total = total + T(fold(each<N>([&](int i) { return int32(x[i]); }), plus));
    else total = total + fold(each<N>([&](int i) { return T(x[i]); }), plus);
  }
  LK_INLINE void merge(const Sum& other) { total = total + other.total; }
  LK_INLINE T result() const { return total; }
};

// A sum of products, which it does not round.
template <class T> struct Dot : Sum<T> {
  template <int N> LK_INLINE void add(const Pack<T, N>& x, const Pack<T, N>& y) {
    T terms = x[0] * y[0];
#pragma unroll
    for (int i = 1; i < N; ++i) terms = fma(x[i], y[i], terms);
    this->total += terms;
  }
};

// The sum of 16-bit floats, times 2^-16. A float holds each such term exactly, and 2^16 of them cannot overflow it.
template <class T> struct ScaledSum : Sum<T> {
  template <int N> LK_INLINE void add(const Pack<T, N>& x) {
    float terms = float(x[0]) * 0x1p-16f;
#pragma unroll
    for (int i = 1; i < N; ++i) terms = fmaf(float(x[i]), 0x1p-16f, terms);
    this->total += terms;
  }
};

// The value of doubles that are all equal, and infinity if two differ. It means nothing if one is NaN.
template <class T> struct Common {
  T value = bit_cast<T>(~uint64(0));  // a NaN, which differs from nothing and leaves another's bits as they are

  LK_INLINE static T join(T a, T b) {
    return a < b || a > b ? T(__uint_as_float(0x7f800000)) : bit_cast<T>(bit_cast<uint64>(a) & bit_cast<uint64>(b));
  }
  template <int N> LK_INLINE void add(const Pack<T, N>& x) {
    value = join(value, fold(x, [](T a, T b) { return join(a, b); }));
  }
  LK_INLINE void merge(const Common& other) { value = join(value, other.value); }
  LK_INLINE T result() const { return value; }
};

// The greatest value, or the least. NaN wins, and -0 is below +0.
template <class T, bool Greatest> struct Extreme {
  T best = worst();

  LK_INLINE static T worst() {
    if constexpr (is_float<T>) {
      return __uint_as_float(Greatest ? 0xff800000 : 0x7f800000);
    } else {
      constexpr T highest = T(~0ull >> (64 - 8 * sizeof(T) + (T(-1) < 0)));
      return Greatest ? ~highest : highest;
    }
  }

  LK_INLINE static T better(T a, T b) {
#if __CUDA_ARCH__ >= 800
    if constexpr (same<T, float>) {
      if (Greatest) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      else asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      return a;
    }
#endif
    if constexpr (is_float<T>) {
      if (a != a || (a == b && bool(signbit(b)) == Greatest)) return a;
    }
    return (Greatest ? a > b : a < b) ? a : b;
  }

  template <int N> LK_INLINE static T best_of(const Pack<T, N>& x) {
    return fold(x, [](T a, T b) { return better(a, b); });
  }
  template <int N> LK_INLINE void add(const Pack<T, N>& x) { best = better(best, best_of(x)); }
  LK_INLINE void merge(const Extreme& other) { best = better(best, other.best); }
  LK_INLINE T result() const { return best; }
};
template <class T> using Max = Extreme<T, true>;
template <class T> using Min = Extreme<T, false>;

// The lowest index at which the extreme lies. `Counts`: an index is the position along one axis.
template <class T, class Position, bool Counts, bool Greatest> struct Place {
  using Order = Extreme<T, Greatest>;
  T best = Order::worst();
  Position index = Min<Position>::worst();

  // If x is NaN, so is the best of any values that it is among.
  LK_INLINE static Position if_best(T x, T best, Position index) {
    return x == best || x != x ? index : Min<Position>::worst();
  }

  template <class X, int N> LK_INLINE void add(const Pack<X, N>& terms, const Pack<Position, N>& at) {
    const auto x = each<N>([&](int i) { return T(terms[i]); });
    if constexpr (Counts && kWalk == columns) {  // a thread meets them in order, so the first of equals stays
      if (!(Greatest ? x[0] <= best : x[0] >= best) && best == best) *this = {x[0], at[0]};
    } else if constexpr (Counts && sizeof(X) <= 2) {  // a narrow integer leaves room for its lane, to break ties
      constexpr int kFlip = Greatest ? N - 1 : 0;
      const T key = Order::best_of(each<N>([&](int i) { return T(x[i] * N + (i ^ kFlip)); }));
      merge({T((key - (key & (N - 1))) / N), at[0] + ((key & (N - 1)) ^ kFlip)});
    } else {
      const T top = Order::best_of(x);
      merge({top, N == 1 ? at[0] : Min<Position>::best_of(each<N>([&](int i) { return if_best(x[i], top, at[i]); }))});
    }
  }
  LK_INLINE void merge(const Place& other) {
    const T top = Order::better(best, other.best);
    index = min(if_best(best, top, index), if_best(other.best, top, other.index));
    best = top;
  }
  // If nothing beat the worst value, all are equal to it.
  LK_INLINE Position result() const { return Counts && index == Min<Position>::worst() ? 0 : index; }
};
template <class T, class Position, bool Counts> using ArgMax = Place<T, Position, Counts, true>;
template <class T, class Position, bool Counts> using ArgMin = Place<T, Position, Counts, false>;

// sum(exp(x - max(x))) in one pass: the sum is rescaled when the maximum rises (Milakov and Gimelshein, 2018).
template <class T> struct ExpSum {
  T top = Max<T>::worst(), total = 0;

  // The exponent's rounding matters only in terms that are small beside the largest, which is exactly 1.
  LK_INLINE static T decay(T x) {
#ifndef LABKIT_HOST
    if constexpr (same<T, float>) {
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695041f));
      return x;
    }
#endif
    return exp(x);
  }

  // What to subtract. It is finite while all terms are -inf, which then add 0 and not NaN.
  LK_INLINE static T shift(T top) { return fmax(top, same<T, float> ? T(-0x1.fffffep127) : T(-0x1.fffffffffffffp1023)); }

  // Of a lone term and the maximum so far, one is the new maximum and needs no exponential.
  LK_INLINE void add(const Pack<T, 1>& x) {
    const T rise = x[0] - shift(top), lesser = decay(-fabs(rise));
    total = rise > 0 ? fma(total, lesser, T(1)) : total + lesser;
    top = Max<T>::better(top, x[0]);
  }

  template <int N> LK_INLINE void add(const Pack<T, N>& x) {
    const T before = top;
    top = Max<T>::better(top, Max<T>::best_of(x));
    const T by = shift(top);
    const T terms = fold(each<N>([&](int i) { return decay(x[i] - by); }), [](T a, T b) { return a + b; });
    total = fma(total, decay(before - by), terms);
  }

  // The maxima and results of parts of the row.
  template <int N> LK_INLINE void add(const Pack<T, N>& tops, const Pack<T, N>& totals) {
#pragma unroll
    for (int i = 0; i < N; ++i) merge({tops[i], tops[i] == Max<T>::worst() ? 0 : totals[i]});
  }

  LK_INLINE void merge(const ExpSum& other) {
    const T both = Max<T>::better(top, other.top);
    total = total * decay(top - shift(both)) + other.total * decay(other.top - shift(both));
    top = both;
  }
  LK_INLINE T result() const { return top - top + total; }  // NaN if the maximum is infinite
};

}  // namespace lk
