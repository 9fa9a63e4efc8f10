#pragma once

#define MACROS "macros.h"
#include MACROS

#ifdef ENABLE_BF16
#include <cuda_bf16.h>
typedef __nv_bfloat16 floatX;
#else
typedef float floatX;
#endif
