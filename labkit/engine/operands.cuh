// How an operand is read. `fetch` only starts loads and `lanes` uses them, so that all of a thread's
// loads are in flight together. `at` reads one element.

namespace lk {

enum Access {
  vector,   // one aligned load
  splat,    // stride 0: one value a row
  run,      // stride 1 but not aligned: a load a lane, at constant offsets
  strided,  // any other stride: a load a lane
};

template <class T> using Lanes = Pack<T, kLanes>;

// What one step's load leaves in registers.
template <class T> struct Packed {
  Words<sizeof(Lanes<T>)> words;
  LK_INLINE Lanes<T> unpack() const { return bit_cast<Lanes<T>>(words); }
};

template <class T> struct Loose {
  Lanes<T> values;
  LK_INLINE Lanes<T> unpack() const { return values; }
};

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
  LK_INLINE Lanes<T> lanes(int) const { return values; }
};
template <class T> EveryStep(Lanes<T>) -> EveryStep<T>;

// Stands in for a pointer where the operand is a coordinate: each element is its own offset.
template <class T> struct Counting {
  LK_INLINE T operator[](int64 offset) const { return T(offset); }
};

// Short: how many inner levels roll over more often than once a vector.
// Spans: whether the level after those can roll over inside a vector, which it does once at most.
template <class T, class Data, int Rank, Access Mode, int Short, bool Spans> struct Array {
  Data data;
  const Map<Rank>& map;

  LK_INLINE decltype(auto) at(Index flat) const { return data[as_offset(map(flat))]; }

  LK_INLINE auto load(Index flat) const {
    const Index here = map(flat);
    Index there = here, split = kLanes;
    if constexpr (Spans) {
      there += map.template jumps<Short + 1>(flat + kLanes - 1) - map.template jumps<Short + 1>(flat);
      split = map.level[Short + 1].extent.value - map.level[Short + 1].extent.remainder(flat);
    }
    if constexpr (Mode == vector) {
      return Packed<T>{words_at<sizeof(Lanes<T>)>(data + as_offset(here))};
    } else if constexpr (Mode == splat && Short == 0) {
      return TwoRows{in_register(data[as_offset(here)]), in_register(data[as_offset(there)]), split};
    } else {
      Loose<T> loose;
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        Index offset = i == 0 || i < split ? here : there;
#pragma unroll
        for (int k = 1; k <= Short; ++k) {
          const auto& level = map.level[k];
          if (i) offset += (uint32(level.extent.remainder(flat) + i) * uint32(level.reciprocal) >> 16) * level.step;
        }
        if constexpr (Mode == strided) offset += i * map.level[0].step;
        loose.values.lane[i] = data[as_offset(offset) + (Mode == run ? i : 0)];
      }
      return loose;
    }
  }

  template <class Walk> LK_INLINE auto fetch(const Walk&, const Route& route) const {
    EachStep<decltype(load(0))> fetched;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) fetched.load[step] = load(route.flat[step]);
    return fetched;
  }

  LK_INLINE void write(Index flat, const Lanes<T>& values) const {
    if constexpr (Mode == vector) {
      store(&at(flat), values);
    } else {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) at(flat + i) = values[i];
    }
  }
};

// An array that has the same values at all of a thread's steps.
template <class Source> struct Held : Source {
  template <class Walk> LK_INLINE auto fetch(const Walk&, const Route& route) const {
    return EveryStep{this->load(route.flat[0]).unpack()};
  }
};

template <class T> struct Scalar {
  T value;

  LK_INLINE T at(Index) const { return value; }
  template <class Walk> LK_INLINE EveryStep<T> fetch(const Walk&, const Route&) const {
    return {TwoRows<T>{value, value, kLanes}.unpack()};
  }
};

// One tile of a transposed operand. It is read down the columns in 16-byte chunks and turned in shared memory.
template <class T, class Walk, int Id> struct SharedTile {
  static constexpr int kChunk = 16 / sizeof(T), kChunks = Walk::kRows / kChunk;  // chunks in a column
  static constexpr int kLoads = Walk::kColumns * kChunks / kThreads;
  Words<16> chunk[kLoads];

  LK_INLINE static uint32 column_of(int load) { return (load * kThreads + threadIdx.x) / kChunks; }
  LK_INLINE static uint32 row_of(int load) { return (load * kThreads + threadIdx.x) % kChunks * kChunk; }

  // The XOR sends neighbouring threads' columns to different banks. Padding would misalign the chunks.
  LK_INLINE static T* cell(uint32 column, uint32 row) {
    __shared__ Words<16> tile[Walk::kColumns][kChunks];
    return (T*)&tile[column][(row / kChunk ^ column / kLanes) % kChunks] + row % kChunk;
  }

  LK_INLINE void publish() const {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) words_at<16>(cell(column_of(load), row_of(load))) = chunk[load];
  }

  LK_INLINE Lanes<T> lanes(int step) const {
    const T* first = cell(Walk::x() * kLanes, step * Walk::kDown + Walk::y());
    Lanes<T> values;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) values.lane[i] = first[i * Walk::kRows];
    return values;
  }
};

template <class T, class Source, int Id> struct Staged : Source {
  template <class Walk> LK_INLINE auto fetch(const Walk& walk, const Route& route) const {
    SharedTile<T, Walk, Id> tile;
#pragma unroll
    for (int load = 0; load < tile.kLoads; ++load) {
      const Index row = walk.top(route.block) + tile.row_of(load), column = walk.left(route.block) + tile.column_of(load);
      const bool inside = row < walk.rows && column < walk.columns;  // ragged tiles read a chunk that nobody uses
      tile.chunk[load] = words_at<16>(&this->at(inside ? walk.row_start(row) + column : 0));
    }
    return tile;
  }
};

template <class Fetched> constexpr bool is_shared = false;
template <class T, class Walk, int Id> constexpr bool is_shared<SharedTile<T, Walk, Id>> = true;

}  // namespace lk
