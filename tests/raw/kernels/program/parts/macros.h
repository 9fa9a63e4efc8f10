#pragma once

#define PROJECT project
#define STORE(name, value) \
  __global__ void name(int* out) { *out = value; }

STORE(in_header, 8)
