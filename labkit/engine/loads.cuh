// Where an operand's elements lie, and the ways to load a vector of kLanes of them.

namespace lk {

// A flat position to an offset: base + the sum over the levels of (flat / extent) * step.
// A level's extent is the product of the dimensions inside it, and its step is the jump made when they roll over.
// No division waits for another, and no remainder is needed.
template <int Rank> struct Map {
  struct Level {
    Divisor extent;
    Index reciprocal;  // 2^16 / extent, rounded up: divides a number no larger than two vectors
    Index step;
  };
  Index base;
  Index advance;  // from one step of a strip to the next
  Level level[Rank];

  template <int First> LK_INLINE Index jumps(Index flat) const {
    Index sum = 0;
#pragma unroll
    for (int k = First; k < Rank; ++k) sum += level[k].extent.quotient(flat) * level[k].step;
    return sum;
  }
  LK_INLINE Index operator()(Index flat) const { return base + flat * level[0].step + jumps<1>(flat); }
};

enum Access {
  vector,   // one aligned load
  splat,    // stride 0: one value a row
  shifted,  // stride 1, narrow and not aligned: aligned words, shifted into place
  run,      // stride 1 but not aligned: a load a lane, at constant offsets
  strided,  // any other stride: a load a lane
  spread,   // in a reduction: the lanes are rows that lie a block's width apart, so a warp reads neighbours
};

template <class T> using Lanes = Pack<T, kLanes>;

template <class T> using Pointer = const T*;

template <int N, class Lane> LK_INLINE auto each(Lane lane) {
  Pack<decltype(lane(0)), N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values.lane[i] = lane(i);
  return values;
}

// One instruction rounds two floats.
template <class T, class From, int N> LK_INLINE Pack<T, N> rounded(const Pack<From, N>& values) {
#if __CUDA_ARCH__ >= 800
  if constexpr (same<From, float> && is_16_bit_float<T> && N > 1) {
    return bit_cast<Pack<T, N>>(each<N / 2>([&](int i) {
      uint32 pair;
      if (same<T, half>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
      else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
      return pair;
    }));
  }
#endif
  return each<N>([&](int i) { return convert<T>(values[i]); });
}

// fp8 is stored as the pairs that it is rounded in. As bytes, the compiler would split them and join them again.
template <class T, class From, int N> LK_INLINE void store_rounded(T* address, const Pack<From, N>& values) {
  if constexpr (same<From, float> && is_fp8<T> && N > 1) {
    store((uint16*)address, each<N / 2>([&](int i) { return to_fp8_pair<T>(values[2 * i], values[2 * i + 1]); }));
  } else {
    store(address, rounded<T>(values));
  }
}

// What one step's load leaves in registers.
template <class T> struct Packed {
  Words<sizeof(Lanes<T>)> words;

  LK_INLINE Lanes<T> unpack() const {
    if constexpr (same<T, bfloat16> && kLanes > 1) {  // spelt out, so that widening a lane is one instruction
      Lanes<T> values;
#pragma unroll
      for (int i = 0; i < kLanes; ++i) values.lane[i].bits = words.word[i / 2] >> i % 2 * 16;
      return values;
    } else {
      return bit_cast<Lanes<T>>(words);
    }
  }
};

// L1 takes as long over a load of bytes as over one of words. Nothing past the last lane is read.
template <class T> struct Shifted {
  static constexpr int kWords = sizeof(Lanes<T>) / 4, kPerWord = 4 / sizeof(T);
  uint32 word[kWords], skew;  // skew: how many lanes of the first word lie before the vector
  T rest[kPerWord];           // and so how many lie in the word after the last

  LK_INLINE static Shifted from(const T* address) {
    Shifted loaded{{}, uint32(uint64(address) / sizeof(T) % kPerWord)};
    const T* aligned = address - loaded.skew;
#pragma unroll
    for (int i = 0; i < kWords; ++i) loaded.word[i] = words_at<4>(aligned + i * kPerWord).word[0];
#pragma unroll
    for (int i = 0; i < kPerWord - 1; ++i)
      if (i < loaded.skew) loaded.rest[i] = aligned[kLanes + i];
    return loaded;
  }

  LK_INLINE Lanes<T> unpack() const {
    uint32 words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint64 next = i + 1 < kWords ? word[(i + 1) % kWords] : bit_cast<uint32>(rest);
      words[i] = uint32((next << 32 | word[i]) >> skew * 8 * sizeof(T));
    }
    return bit_cast<Lanes<T>>(words);
  }
};

template <class T, int N = kLanes> struct Loose {
  Pack<T, N> values;
  LK_INLINE Pack<T, N> unpack() const { return values; }
};

// Stands in for a pointer where the operand is a coordinate: each element is its own offset.
template <class T> struct Counting {
  int64 first;
  LK_INLINE T operator[](int64 offset) const { return T(first + offset); }
  LK_INLINE Counting operator+(int64 offset) const { return {first + offset}; }
};

}  // namespace lk
