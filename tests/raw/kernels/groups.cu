#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

namespace cg = cooperative_groups;

__device__ int first_of(cg::thread_group group, int* cells, int value) {
  if (group.thread_rank() == 0) *cells = value;
  group.sync();
  return *cells + group.size();
}

__global__ void groups(int* out) {
  __shared__ int cells[17];
  cg::thread_block block = cg::this_thread_block();
  cg::thread_block_tile<32> warp = cg::tiled_partition<32>(block);
  auto eight = cg::tiled_partition<8>(warp);
  int t = block.thread_rank();
  int* row = out + 14 * t;
  row[0] = 1000 * block.num_threads() + 100 * block.thread_index().y + block.group_index().x;
  row[1] = 1000 * warp.meta_group_size() + 100 * warp.meta_group_rank() + warp.thread_rank();
  row[2] = 1000 * eight.meta_group_size() + 100 * eight.meta_group_rank() + eight.size();
  row[3] = eight.shfl(t, 3);
  row[4] = eight.shfl_up(double(t), 2);
  row[5] = eight.shfl_down(make_int3(0, 0, t), 1).z;
  row[6] = warp.shfl_xor(t, 17);
  row[7] = eight.ballot(t % 4 == 0) + 1000 * eight.any(t == 9) + 2000 * eight.all(t < 12);
  row[8] = cg::reduce(warp, float(t), cg::plus<float>());
  row[9] = cg::reduce(eight, t, cg::greater<int>());
  row[10] = cg::reduce(eight, t, cg::less<int>());
  row[11] = cg::reduce(warp, make_int2(t, 1), [](int2 a, int2 b) { return make_int2(a.x + b.x, a.y + b.y); }).y;
  row[12] = first_of(block, cells + 16, t + 5);
  cg::sync(block);
  row[13] = first_of(cg::tiled_partition(block, 4), cells + t / 4, t);
}
