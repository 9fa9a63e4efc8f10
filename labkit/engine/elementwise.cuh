// The kernel. The function knows nothing of memory, and the operands nothing of each other.

namespace lk {

template <class Function, class... Values> LK_INLINE auto apply(Function function, const Values&... values) {
  Lanes<decltype(function(values[0]...))> results;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) results.lane[i] = function(values[i]...);
  return results;
}

template <class Fetched> LK_INLINE void publish(const Fetched& fetched) {
  if constexpr (is_shared<Fetched>) fetched.publish();
}

template <class Function, class Out, class... Fetched>
LK_INLINE void finish(const Route& route, Function function, const Out& out, const Fetched&... fetched) {
  if constexpr ((is_shared<Fetched> || ...)) {
    (publish(fetched), ...);
    __syncthreads();
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const auto results = apply(function, fetched.lanes(step)...);
    if (route.live[step]) out.write(route.flat[step], results);
  }
}

template <class Walk, class Function, class Out, class... In>
LK_INLINE void elementwise(const Walk& walk, Function function, const Out& out, const In&... in) {
  follow_previous_kernel();
  const Index block = blockIdx.x;
  if (block < walk.segments.edge_blocks) {
    Index flat;
    if (walk.segments.find_edge(block * kThreads + threadIdx.x, flat)) out.at(flat) = function(in.at(flat)...);
    return;
  }
  const Route route = walk.route(block - walk.segments.edge_blocks);
  finish(route, function, out, in.fetch(walk, route)...);
}

}  // namespace lk
