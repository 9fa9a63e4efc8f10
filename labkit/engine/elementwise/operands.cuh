// How an operand is read. `preload` runs once a thread. `fetch` only starts loads and `lanes` uses them, so that
// all of a route's loads are in flight together. `at` reads one element.

namespace lk {

// A small integer in a whole register. The compiler would narrow it again, and then extend it in every lane.
template <class T> LK_INLINE auto in_register(T value) {
  if constexpr (same<T, int8> || same<T, uint8> || same<T, int16> || same<T, uint16>) {
    int32 wide = value;
#ifndef LABKIT_HOST
    asm("" : "+r"(wide));
#endif
    return wide;
  } else {
    return value;
  }
}

template <class T> struct TwoRows {
  T first, second;
  Index split;  // the first lane in the second row

  LK_INLINE Lanes<T> unpack() const {
    Lanes<T> values;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) values.lane[i] = i == 0 || i < split ? first : second;
    return values;
  }
};
template <class T> TwoRows(T, T, Index) -> TwoRows<T>;

// What a whole route's loads leave in registers.
template <class Load> struct EachStep {
  Load load[kSteps];
  LK_INLINE auto lanes(int step) const { return load[step].unpack(); }
};

template <class T> struct EveryStep {
  Lanes<T> values;
  template <class Walk> LK_INLINE EveryStep fetch(const Walk&, const Route&) const { return *this; }
  LK_INLINE Lanes<T> lanes(int) const { return values; }
};
template <class T> EveryStep(Lanes<T>) -> EveryStep<T>;

// Short: how many inner levels roll over more often than once a vector.
// Spans: whether the level after those can roll over inside a vector, which it does once at most.
template <class T, class Data, int Rank, Access Mode, int Short, bool Spans> struct Array {
  Data data;
  const Map<Rank>& map;

  LK_INLINE decltype(auto) at(Index flat) const { return data[as_offset(map(flat))]; }

  LK_INLINE auto load(Index flat, Index ahead) const {
    const Index here = map(flat), shift = ahead * map.advance;
    Index there = here, split = kLanes;
    if constexpr (Spans) {
      split = map.level[Short + 1].extent.value - map.level[Short + 1].extent.remainder(flat);
      there += map.template jumps<Short + 1>(flat + kLanes - 1) - map.template jumps<Short + 1>(flat);
    }
    if constexpr (Mode == vector) {
      return Packed<T>{words_at<sizeof(Lanes<T>)>(data + as_offset(here + shift))};
    } else if constexpr (Mode == splat && Short == 0) {
      return TwoRows{in_register(data[as_offset(here + shift)]), in_register(data[as_offset(there + shift)]), split};
    } else if constexpr (Mode == shifted) {
      if (split >= kLanes) return Shifted<T>::from(data + as_offset(here + shift));
      Shifted<T> across_rows{};
      const Lanes<T> values = by_lane(flat, here, there, split, shift);
      memcpy(across_rows.word, &values, sizeof(values));
      return across_rows;
    } else if constexpr (Mode == strided && Short == 0) {
      Loose<T> loose;
      Data address = data + as_offset(here + shift);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        if (i) address = address + as_offset(map.level[0].step + (i == split ? there - here : 0));
        loose.values.lane[i] = address[0];
      }
      return loose;
    } else {
      return Loose<T>{by_lane(flat, here, there, split, shift)};
    }
  }

  LK_INLINE Lanes<T> by_lane(Index flat, Index here, Index there, Index split, Index shift) const {
    Lanes<T> values;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      Index offset = i == 0 || i < split ? here : there;
#pragma unroll
      for (int k = 1; k <= Short; ++k) {
        const auto& level = map.level[k];
        if (i) offset += (uint32(level.extent.remainder(flat) + i) * uint32(level.reciprocal) >> 16) * level.step;
      }
      if constexpr (Mode == strided) offset += i * map.level[0].step;
      values.lane[i] = data[as_offset(offset + shift) + (Mode == run || Mode == shifted ? i : 0)];
    }
    return values;
  }

  // In a long strip each step would wait for its own miss.
  // A warp's threads mostly share their splat, so each asks ahead for one step's.
  LK_INLINE Array preload(const Route& route) const {
#ifndef LABKIT_HOST
    if constexpr (Mode == splat && same<Data, const T*>) {
      if (const Index step = threadIdx.x % 32; step < route.count)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(data + as_offset(map(route.flat[0]) + step * map.advance)));
    }
#endif
    return *this;
  }

  template <class Walk> LK_INLINE auto fetch(const Walk&, const Route& route) const {
    EachStep<decltype(load(0, 0))> fetched;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) fetched.load[step] = load(route.flat[step], route.ahead[step]);
    return fetched;
  }

  template <class From> LK_INLINE void set(Index flat, From value) const { at(flat) = convert<T>(value); }

  template <class From> LK_INLINE void write(Index flat, Index ahead, const Lanes<From>& results) const {
    const Index shift = ahead * map.advance;
    if constexpr (Mode == vector) {
      store_rounded(data + as_offset(map(flat) + shift), results);
    } else {
      const Lanes<T> values = rounded<T>(results);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) data[as_offset(map(flat + i) + shift)] = values[i];
    }
  }
};

// Several results, or the arrays that they go to. The second may be another Both.
template <class First, class Second> struct Both {
  First first;
  Second second;

  template <class Values> LK_INLINE void set(Index flat, const Values& values) const {
    first.set(flat, values.first);
    second.set(flat, values.second);
  }

  template <class Values> LK_INLINE void write(Index flat, Index ahead, const Lanes<Values>& values) const {
    first.write(flat, ahead, each<kLanes>([&](int i) { return values[i].first; }));
    second.write(flat, ahead, each<kLanes>([&](int i) { return values[i].second; }));
  }
};
template <class First, class Second> Both(First, Second) -> Both<First, Second>;

// A splat whose vectors may span two rows pays a select a lane, and can be read without where they do not.
template <class In> constexpr bool may_select = false;
template <class T, class Data, int Rank> constexpr bool may_select<Array<T, Data, Rank, splat, 0, true>> = true;

template <class In> LK_INLINE bool selects(const In& in, Index flat) {
  if constexpr (may_select<In>) return in.map.level[1].extent.remainder(flat) + kLanes > in.map.level[1].extent.value;
  else return false;
}

template <class In> LK_INLINE const In& within_row(const In& in) { return in; }
template <class T, class Data, int Rank> LK_INLINE auto within_row(const Array<T, Data, Rank, splat, 0, true>& in) {
  return Array<T, Data, Rank, splat, 0, false>{in.data, in.map};
}

// An array that has the same values at all of a thread's steps.
template <class Source> struct Held : Source {
  LK_INLINE auto preload(const Route& route) const { return EveryStep{this->load(route.flat[0], 0).unpack()}; }
};

template <class T> struct Scalar {
  T value;

  LK_INLINE T at(Index) const { return value; }
  LK_INLINE EveryStep<T> preload(const Route&) const { return {TwoRows<T>{value, value, kLanes}.unpack()}; }
};

}  // namespace lk
