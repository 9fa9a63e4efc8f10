// A team of threads takes a row, and makes passes over it. In the `columns` walk a vector's lanes are kLanes
// neighbouring rows, so a thread has that many of every total. In the others they lie along one row.
// In `columns` and `interleaved`, neighbouring threads take neighbouring rows.

namespace lk {

// One vector or edge, as a pass sees it.
template <int N> struct Step {
  static constexpr int kWidth = N;
  Index position;
  uint32 place;  // among the thread's edges and vectors
  bool live;

  // Each of `terms` gives a lane's value.
  template <class Reducer, class... Terms> LK_INLINE void add(Totals<Reducer>& totals, Terms... terms) const {
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      Reducer next = totals.row[k];
      next.add(each<N / kRows>([&](int i) { return terms(k + i); })...);
      if (live) totals.row[k] = next;
    }
  }

  template <class Sums, class Values> LK_INLINE void add_to(const Sums& sums, const Values& values) const {
    if (live) sums.template add<N>(place, values);
  }

  template <class Out, class Values> LK_INLINE void store(const Out& out, const Values& values) const {
    if (live) out.write(position, each<N>([&](int i) { return values[i]; }));
  }
};

template <int Rank> struct Walk {
  Index rows, length;
  Index rows_a_block;
  Divisor tiles;
  Index ahead;          // rows from one that is read to the one that is prefetched
  Index mailboxes;      // where a cluster's start in shared memory
  Divisor team, slots;  // a block has `slots` teams
  Divisor parts;        // the blocks that share a row: those of a cluster, times the splits
  Index side;           // rows that lie side by side, if they are ragged,
  Divisor padded_side;  // and as `rows` counts them: rounded up to whole vectors
  Map<Rank> head;       // modulo kLanes, a row's elements before its first aligned vector

  // Blocks that start together read neighbouring memory: parts of one row, or tiles that lie side by side.
  LK_INLINE Index part() const {
    if (!kAreInterleaved) return kWalk == short_rows ? 0 : parts.remainder(blockIdx.x);
    return tiles.quotient(blockIdx.x / LK_CLUSTER) * LK_CLUSTER + blockIdx.x % LK_CLUSTER;
  }

  LK_INLINE Index tile_number() const {
    return kAreInterleaved ? tiles.remainder(blockIdx.x / LK_CLUSTER) : parts.quotient(blockIdx.x);
  }

  // A tile's rows lie kHop apart, and the next tiles' between them.
  LK_INLINE Tile tile() const {
    const Index first = tile_number() / kHop * kHop * rows_a_block + tile_number() % kHop;
    return {first, min(rows_a_block, (rows + kHop - 1 - first) / kHop), length};
  }

  // The last vector of a ragged side steps back to fit, and so repeats rows of the one before.
  LK_INLINE Rows unpadded(Rows own) const {
    const Index place = padded_side.remainder(own.first);
    own.repeated = place + kLanes > side ? place + kLanes - side : 0;
    own.first = padded_side.quotient(own.first) * side + place - own.repeated;
    return own;
  }
};

struct Thread {
  uint32 team, slots, slot, mailboxes, turn;
  uint32 cell;  // of its first vector in shared memory
  Rows own_rows;
  bool has_row;  // if not, it follows the tile's first row and writes nothing, since its team's barriers need it
  bool is_first;  // of its team in this block
  Index member, members;  // over all the blocks that share the row
  Index length, head, vectors;

  template <class Walk>
  LK_INLINE Thread(const Walk& walk, const Tile& tile, Index turn, bool is_interleaved = kAreInterleaved)
      : team(kTeam ? kTeam : walk.team.value), slots(kIsBlock ? 1 : walk.slots.value), mailboxes(walk.mailboxes), turn(turn),
        length(walk.length) {
    Index own = 0;
    slot = threadIdx.x;
    if constexpr (kIsBlock) {
      slot = 0;
      own = threadIdx.x;
    } else if constexpr (kTeam != 1) {  // a row of two or three would take longer to find than to reduce
      const uint32 number = kTeam ? threadIdx.x / team : walk.team.quotient(threadIdx.x);
      slot = is_interleaved ? walk.slots.remainder(threadIdx.x) : number;
      own = is_interleaved ? walk.slots.quotient(threadIdx.x) : threadIdx.x - slot * team;
    }
    // The rotation keeps neighbours in different banks, whether they are one team's or not.
    cell = kWalk == interleaved ? own * slots + walk.slots.remainder(slot + own) : threadIdx.x;
    const Index part = walk.part();
    const Index local = turn * slots + (kIsSpread ? slot : slot * kRows);
    has_row = local < tile.count;
    is_first = own == 0;
    const Index count = !kIsSpread ? 1 : has_row ? walk.slots.quotient(tile.count - local - 1) + 1 : 0;
    own_rows = {tile.first + (has_row ? local * kHop : 0), slots, count, part / LK_CLUSTER};
    if constexpr (kIsRagged) own_rows = walk.unpadded(own_rows);
    member = part * team + own;
    members = kWalk == short_rows ? team : walk.parts.value * team;
    head = kEdges && kWalk == rows ? walk.head(own_rows.first) % kLanes : 0;
    vectors = (length - head) / (kLanes / kRows);
  }

  // From this thread's vector `first` on.
  LK_INLINE Route<false> route(uint32 first) const {
    Route<false> route;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Index vector = member + (first + step) * members;
      route.live[step] = vector < vectors;
      route.position[step] = head + (route.live[step] ? vector : 0) * (kLanes / kRows);
      route.number[step] = route.live[step] ? first + step : first;
    }
    return route;
  }

  LK_INLINE Route<true> edges() const {
    Route<true> route{};
#pragma unroll
    for (int step = 0; step < kEdges; ++step) {
      const Index edge = member + step * members, position = edge < head ? edge : edge + vectors * kLanes;
      route.live[step] = position < length;
      route.position[step] = route.live[step] ? position : 0;
    }
    return route;
  }

  LK_INLINE bool has_vector(uint32 number) const { return member + number * members < vectors; }

  template <class Array> LK_INLINE auto line(const Array& array) const { return array.line(own_rows); }

  // An operand that is the same all along the row.
  template <class Array> LK_INLINE auto row_value(const Array& array) const {
    return line(array).template load<kRows>(0).unpack();
  }

  template <class Array> LK_INLINE auto in_registers(const Array& array) const {
    const auto own = line(array);
    InRegisters<decltype(own)> held;
    held.vectors = own.fetch(route(0));
    if constexpr (kEdges) held.edges = own.fetch(edges());
    return held;
  }

  // `finish_copies` must follow. An array that lies along interleaved rows is transposed on its way: the `loader` is
  // this thread as it would be in a team of neighbours, and a barrier must follow too.
  template <class Array> LK_INLINE auto in_shared(const Array& array, const Thread& loader) const {
    const auto own = line(array);
    using Vector = Lanes<typename decltype(own)::Element>;
    Vector* const cells = lk::in_shared<Vector>(array.maps.shared);
    InShared<decltype(own)> held{cells + cell};
    if constexpr (kEdges) held.edges = own.fetch(edges());
    loader.copy_vectors(array, cells);
    return held;
  }

  template <class Array, class Vector> LK_INLINE void copy_vectors(const Array& array, Vector* cells) const {
    const auto own = line(array);
    const InShared<decltype(own)> held{cells + cell};
    if constexpr (own.kIsAligned && sizeof(Vector) >= 4) {
      Vector* to = held.vector(0);
#pragma unroll 2
      for (Index vector = member; vector < vectors; vector += members, to += blockDim.x)
        start_copy<sizeof(Vector)>(to, own.at(head + vector * (kLanes / kRows)));
    } else {
      for (uint32 first = 0; has_vector(first); first += kSteps) {
        const Route<false> next = route(first);
        const auto fetched = own.fetch(next);
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          if (next.live[step]) store(held.vector(first + step)->lane, fetched.lanes(step));
      }
    }
  }

  // A later row, into L2. The memory then stays busy while all the blocks that run are computing.
  template <class Array, class Walk> LK_INLINE void prefetch(const Array& array, const Walk& walk, Index end) const {
    Rows later = own_rows;
    later.first += walk.ahead;
    if (later.first + kRows > end) return;
    const auto own = array.line(later);
    if constexpr (kWalk == columns) {
      const Route<false> next = route(0);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) prefetch_to_l2(own.at(next.position[step]));
    } else {
      constexpr uint32 kLine = 128 / sizeof(typename decltype(own)::Element);
#pragma unroll 1
      for (Index position = member * kLine; position < length; position += members * kLine)
        prefetch_to_l2(own.at(position));
    }
  }

  // A row in registers is computed without branches, so that a later pass can reuse an earlier one's values.
  template <class Body, bool Edges, class... Fetched>
  LK_INLINE void visit(Body body, const Route<Edges>& route, const Fetched&... fetched) const {
#pragma unroll
    for (int step = 0; step < route.kCount; ++step) {
      const bool live = route.live[step] && has_row;
      const uint32 place = Edges ? step : kEdges + route.number[step];
      if (kInRegisters || live)
        body(Step<Route<Edges>::kWidth>{route.position[step], place, !kInRegisters || live}, fetched.lanes(step)...);
    }
  }

  template <class Body, class... In> LK_INLINE void visit_vectors(Body body, const In&... in) const {
    uint32 first = 0;
#pragma unroll 1
    do {
      if (!kInRegisters && !has_vector(first)) return;
      const Route<false> next = route(first);
      visit(body, next, in.fetch(next)...);
      first += kSteps;
    } while (!kInRegisters);
  }

  template <class Body, class... In> LK_INLINE void pass(Body body, const In&... in) const {
    if constexpr (kEdges) {
      const Route<true> ends = edges();
      const auto with_edges_in_flight = [&](const auto&... fetched) {
        visit_vectors(body, in...);
        visit(body, ends, fetched...);
      };
      with_edges_in_flight(in.fetch(ends)...);
    } else {
      visit_vectors(body, in...);
    }
  }

  // It is number `number` of a row's `count` merges.
  template <class Total> LK_INLINE void merge(int number, int count, Total& total) const {
    if constexpr (kAreInterleaved) {
      if (team > 1) merge_down_columns(total, team, slots, slot);
    } else if constexpr (kIsBlock) {
      merge_in_block(total, turn * count + number);
    } else {
      merge_in_warp(total, team);
    }
    merge_in_cluster(total, turn * count + number, {mailboxes, slots, slot, is_first});
  }

  template <class First, class Second, class... Others>
  LK_INLINE void merge(int number, int count, First& first, Second& second, Others&... others) const {
    Together<First, Second> both{first, second};
    merge(number, count, both, others...);
    first = both.first;
    second = both.second;
  }

  template <class Array, class Values> LK_INLINE void store_row(const Array& out, const Values& values) const {
    if (has_row && is_first && blockIdx.x % LK_CLUSTER == 0) line(out).write(0, values);
  }
};

template <class Walk, class Row, class... Staged>
LK_INLINE void for_each_row(const Walk& walk, const Tile& tile, Row row, const Staged&... staged) {
  open_mailboxes(walk.mailboxes);
  follow_previous_kernel();
  if constexpr (kWalk == short_rows) {
    ((Staged::kIsWritten ? void() : staged.copy()), ...);
    finish_copies();
    __syncthreads();
#pragma unroll 1
    for (Index turn = 0; turn * walk.slots.value < tile.count; ++turn) row(Thread(walk, tile, turn));
    if constexpr ((Staged::kIsWritten || ...)) __syncthreads();
    ((Staged::kIsWritten ? staged.copy() : void()), ...);
  } else {
    row(Thread(walk, tile, 0));
  }
}

}  // namespace lk
