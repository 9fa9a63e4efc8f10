// The kernel. The function knows nothing of memory, and the operands nothing of each other.

namespace lk {

// Comparisons are bound by instructions. One predicated add a lane is half of what packing bytes costs.
LK_INLINE void add_if(bool condition, uint32& word, uint32 amount) {
#ifdef LABKIT_HOST
  word += condition ? amount : 0;
#else
  asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p add.u32 %0, %0, %2; }" : "+r"(word) : "r"(uint32(condition)), "r"(amount));
#endif
}

template <class Function, class... Values> LK_INLINE auto apply(Function function, const Values&... values) {
  using Results = Lanes<decltype(function(values[0]...))>;
  if constexpr (same<Results, Lanes<boolean>> && kLanes >= 4) {
    Words<sizeof(Results)> words{};
#pragma unroll
    for (int i = 0; i < kLanes; ++i) add_if(widen(function(values[i]...)), words.word[i / 4], 1u << i % 4 * 8);
    return bit_cast<Results>(words);
  } else {
    Results results;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) results.lane[i] = function(values[i]...);
    return results;
  }
}

template <class Fetched> LK_INLINE void to_shared(const Fetched& fetched) {
  if constexpr (is_shared<Fetched>) fetched.to_shared();
}

template <class Function, class Out, class... Fetched>
LK_INLINE void compute_and_store(const Route& route, Function function, const Out& out, const Fetched&... fetched) {
  if constexpr ((is_shared<Fetched> || ...)) {
    (to_shared(fetched), ...);
    __syncthreads();
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const auto results = apply(function, fetched.lanes(step)...);
    if (route.live[step]) out.write(route.flat[step], route.ahead[step], results);
  }
}

template <class Walk, class Function, class Out, class... In>
LK_INLINE void loop(const Walk& walk, Route route, Function function, const Out& out, const In&... in) {
#pragma unroll 1
  do compute_and_store(route, function, out, in.fetch(walk, route)...);
  while (walk.advance(route));
}

LK_INLINE bool any_in_warp(bool condition) {
#ifdef LABKIT_HOST
  return condition;
#else
  return __any_sync(__activemask(), condition);
#endif
}

// A strip keeps its place in the row. So a warp none of whose vectors spans two rows takes a loop with no selects.
template <class Walk, class Function, class Out, class... In>
LK_INLINE void choose_loop(const Walk& walk, const Route& route, Function function, const Out& out, const In&... in) {
  if constexpr (same<Walk, Strips> && kSteps == 1 && (may_select<In> || ...)) {
    if (!any_in_warp((selects(in, route.flat[0]) || ...))) return loop(walk, route, function, out, within_row(in)...);
  }
  loop(walk, route, function, out, in...);
}

template <class Walk, class Function, class Out, class... In>
LK_INLINE void elementwise(const Walk& walk, Function function, const Out& out, const In&... in) {
  follow_previous_kernel();
  const Index block = blockIdx.x;
  if (block < walk.segments.edge_blocks) {
    Index flat;
    if (walk.segments.find_edge(block * kThreads + threadIdx.x, flat)) out.set(flat, function(in.at(flat)...));
    return;
  }
  const Route route = walk.route(block - walk.segments.edge_blocks);
  if (Walk::kInOrder && !route.live[0]) return;
  choose_loop(walk, route, function, out, in.preload(route)...);
}

}  // namespace lk
