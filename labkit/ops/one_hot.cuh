// one_hot along the last axis. The engine would compare every lane with its index; this starts from 16 bytes
// of off_value and visits only the rows that they touch, which is what 1-byte outputs need to reach the limit.
// `Element` (unsigned, as wide as the output's dtype), `Label`, kRows, kSteps, kThreads and kWrap come first.

namespace lk {

constexpr int kLanes = 16 / sizeof(Element);

struct Rows {
  Divisor depth;
  Index size, last_row;
};

// The column to set, or one that no row has.
LK_INLINE Index column_of(Label label, Index depth) {
  const uint64 column = kWrap && label < 0 ? uint64(label) + depth : uint64(label);
  return column < depth ? Index(column) : depth;
}

// Flips `lane` from off to on, if the vector has it. Indexing the registers would send them to memory.
LK_INLINE void flip(Words<16>& vector, Index lane, Element difference) {
  const uint32 byte = lane < kLanes ? uint32(lane * sizeof(Element)) : 16;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    vector.word[i] ^= byte / 4 == i ? uint32(difference) << byte % 4 * 8 : 0;
}

extern "C" __global__ void __launch_bounds__(kThreads)
labkit_one_hot(Element* out, const Label* labels, Element on, Element off, const Rows rows) {
  follow_previous_kernel();
  const Index depth = rows.depth.value;
  Index flat[kSteps], row[kSteps];
  Label label[kSteps][kRows];  // kRows: the most that a vector can touch
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    flat[step] = ((Index(blockIdx.x) * kSteps + step) * kThreads + threadIdx.x) * kLanes;
    row[step] = rows.depth.quotient(flat[step]);
#pragma unroll
    for (int k = 0; k < kRows; ++k) label[step][k] = labels[min(row[step] + k, rows.last_row)];
  }

  Pack<Element, kLanes> background;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) background.lane[i] = off;

#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    auto vector = bit_cast<Words<16>>(background);
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const Index column = column_of(label[step][k], depth);
      flip(vector, column < depth ? (row[step] + k) * depth + column - flat[step] : kLanes, on ^ off);
    }
    if (flat[step] + kLanes <= rows.size) words_at<16>(out + flat[step]) = vector;
  }

  if (blockIdx.x == 0 && threadIdx.x < rows.size % kLanes) {
    const Index tail = rows.size - 1 - threadIdx.x;
    out[tail] = column_of(labels[rows.depth.quotient(tail)], depth) == rows.depth.remainder(tail) ? on : off;
  }
}

}  // namespace lk
