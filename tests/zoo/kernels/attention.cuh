#pragma once
#include "common.cuh"

constexpr int MOST_HEAD_SIZE = 128;

// One query's attention, with a running maximum. It takes a key and its value at a time.
template <typename T>
struct Attention {
  const T* q;
  int d;
  float scale;
  float top = -INFINITY, total = 0.0f, sums[MOST_HEAD_SIZE] = {};

  __device__ void add(const T* k, const T* v, bool rescales = true) {
    float score = 0.0f;
    for (int c = 0; c < d; c++) score += float(q[c]) * float(k[c]);
    score *= scale;
    float next = fmaxf(top, score), shift = next == -INFINITY ? 0.0f : next;
    float kept = expf(top - shift), weight = expf(score - shift);
    top = next;
    total = total * kept + weight;
    for (int c = 0; c < d; c++) sums[c] = sums[c] * (rescales ? kept : 1.0f) + weight * float(v[c]);
  }

  __device__ void store(T* o) const {
    for (int c = 0; c < d; c++) o[c] = T(sums[c] / total);
  }
};
