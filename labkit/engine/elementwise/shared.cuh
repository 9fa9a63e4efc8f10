// Operands that are transposed in shared memory.

namespace lk {

// One tile of a transposed operand. It is read down the columns in 16-byte chunks, and then along the rows.
template <class T, class Walk, int Id> struct ChunkTile {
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

  LK_INLINE void to_shared() const {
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
  LK_INLINE Staged preload(const Route&) const { return *this; }

  template <class Walk> LK_INLINE auto fetch(const Walk& walk, const Route& route) const {
    ChunkTile<T, Walk, Id> tile;
#pragma unroll
    for (int load = 0; load < tile.kLoads; ++load) {
      const Index row = walk.top(route.block) + tile.row_of(load), column = walk.left(route.block) + tile.column_of(load);
      const bool inside = row < walk.rows && column < walk.columns;  // ragged tiles read a chunk that nobody uses
      tile.chunk[load] = words_at<16>(&this->at(inside ? walk.row_start(row) + column : 0));
    }
    return tile;
  }
};

// The same for any alignment. Threads that are neighbours down a column load a lane each, then write along rows.
template <class T, class Walk, int Id> struct LaneTile {
  // Rows an odd number of words apart start in different banks.
  static constexpr int kPitch = Walk::kAcross * kLanes + (sizeof(T) < 4 ? 4 / sizeof(T) : 1);
  // An access costs the same whatever its width, so narrow lanes move as words.
  static constexpr bool kByWord = sizeof(T) < 4 && sizeof(Lanes<T>) >= 4 && sizeof(Lanes<T>) <= 16;
  Lanes<T> loaded[kSteps];
  uint32 early[kSteps];  // lanes that belong to the vector before: the array's last one is read from further back
  uint32 skew[kSteps];   // how far into its row this thread's first whole vector starts

  // A warp's load of bytes asks L2 for too little. So in a tall tile a thread's steps take neighbouring rows: the
  // first asks for them all, and the others find theirs in L1.
  static constexpr int kTogether = sizeof(T) > 1 || Walk::kRows < 64 || kSteps % 2 ? 1 : Walk::kRows < 128 || kSteps % 4 ? 2 : 4;
  LK_INLINE static uint32 cell_of(int step) { return (step / kTogether * kThreads + threadIdx.x) * kTogether + step % kTogether; }
  LK_INLINE static uint32 row_of(int step) { return cell_of(step) % Walk::kRows; }
  LK_INLINE static uint32 column_of(int step) { return cell_of(step) / Walk::kRows * kLanes; }

  LK_INLINE static T* row(uint32 number) {
    __shared__ Words<16> tile[(Walk::kRows * kPitch * sizeof(T) + 15) / 16];
    return (T*)tile + number * kPitch;
  }

  LK_INLINE void to_shared() const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      T* cells = row(row_of(step)) + column_of(step);
      if constexpr (kByWord) {
        unsigned __int128 bits = 0;
        memcpy(&bits, &loaded[step], sizeof(Lanes<T>));
        bits >>= early[step] % kLanes * 8 * sizeof(T);
#pragma unroll
        for (int i = 0; i < sizeof(Lanes<T>) / 4; ++i) words_at<4>((uint32*)cells + i).word[0] = bits >> 32 * i;
      } else {
#pragma unroll
        for (int i = 0; i < kLanes; ++i)
          if (i >= early[step]) cells[i - early[step]] = loaded[step][i];
      }
    }
  }

  LK_INLINE Lanes<T> lanes(int step) const {
    const T* cells = row(step * Walk::kDown + Walk::y()) + Walk::x() * kLanes;
    if constexpr (kByWord) {
      constexpr int kPerWord = Shifted<T>::kPerWord;
      const T* aligned = cells + skew[step] / kPerWord * kPerWord;
      Shifted<T> shifted{{}, skew[step] % kPerWord};
#pragma unroll
      for (int i = 0; i < Shifted<T>::kWords; ++i) shifted.word[i] = words_at<4>(aligned + i * kPerWord).word[0];
      if (Walk::kHalo) memcpy(shifted.rest, &words_at<4>(aligned + kLanes), 4);
      return shifted.unpack();
    } else {
      Lanes<T> values;
#pragma unroll
      for (int i = 0; i < kLanes; ++i) values.lane[i] = cells[skew[step] + i];
      return values;
    }
  }
};

template <class T, class Source, int Id> struct Transposed : Source {
  LK_INLINE Transposed preload(const Route&) const { return *this; }

  template <class Walk> LK_INLINE auto fetch(const Walk& walk, const Route& route) const {
    LaneTile<T, Walk, Id> tile;
    const Index top = walk.top(route.block), left = walk.left(route.block), last = walk.segments.length - kLanes;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Index row = top + tile.row_of(step), column = left + tile.column_of(step);
      const bool inside = row < walk.rows && column < walk.columns + (Walk::kHalo ? 2 * kLanes : 0);
      const Index flat = inside ? walk.row_start(row) + column : 0, from = Walk::kHalo ? min(flat, last) : flat;
      tile.loaded[step] = this->load(from, 0).unpack();
      tile.early[step] = flat - from;
      const Index start = walk.row_start(top + step * Walk::kDown + Walk::y());
      tile.skew[step] = Walk::kHalo && route.live[step] ? walk.segments.align(start) - start : 0;
    }
    return tile;
  }
};

template <class Fetched> constexpr bool is_shared = false;
template <class T, class Walk, int Id> constexpr bool is_shared<ChunkTile<T, Walk, Id>> = true;
template <class T, class Walk, int Id> constexpr bool is_shared<LaneTile<T, Walk, Id>> = true;

}  // namespace lk
