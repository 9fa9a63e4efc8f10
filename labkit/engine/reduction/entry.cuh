// The text that source.py fills in for each kernel.

namespace lk {

$steps

struct Geometry {
  $geometry
};

extern "C" __global__ void LK_CLUSTER_DIMS __launch_bounds__(kMostThreads, kLeastBlocks)
labkit_reduction($parameters, const Geometry geometry) {
  const Tile tile = geometry.walk.tile();
  $arrays

  const auto row = [&](const Thread& thread) {
    $body
  };
  $loop(geometry.walk, tile, row$in_shared);
}

}  // namespace lk
