// Rows of a table, in any layout, with a block for each index. Strides are in elements.
#include "common.cuh"

enum Fault { NONE, OUT_STRIDES_IGNORED, PITCH_IGNORED, ID_IN_16_BITS, ID_ZERO_IS_PADDING };

template <typename T>
__global__ void gather(const T* table, const int64_t* ids, T* out, int d, int64_t table_row,
                       int64_t table_column, int64_t id_step, int64_t out_row, int64_t out_column,
                       Fault fault) {
  if (fault == OUT_STRIDES_IGNORED) out_row = d, out_column = 1;
  if (fault == PITCH_IGNORED && table_column == 1) table_row = d;
  int64_t i = blockIdx.x, id = ids[i * id_step];
  if (fault == ID_IN_16_BITS) id = uint16_t(id);
  bool is_padding = fault == ID_ZERO_IS_PADDING && id <= 0;
  for (int c = threadIdx.x; c < d; c += blockDim.x)
    out[i * out_row + c * out_column] = is_padding ? T(0.0f) : table[id * table_row + c * table_column];
}
