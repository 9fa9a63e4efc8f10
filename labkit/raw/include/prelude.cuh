// Precedes a hand-written kernel on both back ends: what nvcc takes from the C headers, which NVRTC lacks.
#pragma once

#ifdef LABKIT_HOST
#include "faults.h"
#include "intrinsics.h"
#include "vectors.h"
#include "warp.h"
#endif

// The same types as libcu++ declares under NVRTC, so that the two can meet.
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long long uint64_t;
typedef int64_t intptr_t;
typedef uint64_t uintptr_t;
typedef unsigned short ushort;
typedef unsigned uint;

#if defined(LABKIT_HOST)
#define INFINITY __builtin_huge_valf()
#elif __CUDACC_VER_MAJOR__ >= 13
#define INFINITY __builtin_bit_cast(float, 0x7F800000)
#else
#define INFINITY __int_as_float(0x7F800000)
#endif
#define NAN __int_as_float(0x7FFFFFFF)
#define M_E 2.71828182845904523536
#define M_LOG2E 1.44269504088896340736
#define M_LN2 0.69314718055994530942
#define M_PI 3.14159265358979323846
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440
