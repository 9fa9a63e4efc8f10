// The text that source.py fills in for each kernel.

namespace lk {

$steps

struct Geometry {
  $geometry
};

extern "C" __global__ void LK_CLUSTER_DIMS __launch_bounds__(kMostThreads)
labkit_reduction($parameters, const Geometry geometry) {
  const Tile tile = geometry.walk.tile();
  $arrays

  const auto row = [&](const Thread& thread) {
    $body
  };
  for_each_row(geometry.walk, tile, row$staged);
}

}  // namespace lk
