#include <type_traits>

__device__ float sq(float x) { return x * x; }

template <class T>
struct Twice {
  __device__ T operator()(T x) const { return 2 * x; }
};

template <float (*F)(float), float G(float), float (&H)(float), auto A, template <class> class Op, int... Ns>
__global__ void callables(float* x) {
  x[0] = F(x[0]), x[1] = G(x[1]), x[2] = H(x[2]), x[3] = A(x[3]);
  x[4] = Op<float>()(x[4]) + (Ns + ... + 0);
}

namespace inner {
__device__ float negate(float x) { return -x; }

template <typename T, int N = 8, bool SMALL = N < 16 && N != 3, int HALF = (N >> 1), int ADD = 0,
          float (*F)(float) = negate, typename = std::enable_if_t<sizeof(T) < 8>>
__global__ void defaults(T* x) { *x = F(100 * SMALL + HALF + ADD); }
}  // namespace inner

template <typename T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
__global__ void overloaded(T* x) { *x = 1; }

template <typename T, typename std::enable_if<std::is_floating_point<T>::value>::type* = nullptr>
__global__ void overloaded(T* x) { *x = 2; }

enum class Small : short {};
struct Derived : Twice<int> {};
using namespace std;
static_assert(is_same_v<decay_t<const int&>, int> && is_same_v<decay_t<const int[2]>, const int*>);
static_assert(is_same_v<decay_t<int(int)>, int (*)(int)> && is_same_v<remove_cvref_t<volatile int&&>, int>);
static_assert(is_same_v<remove_pointer_t<const int* const>, const int> && is_same_v<add_pointer_t<int&>, int*>);
static_assert(is_same_v<make_unsigned_t<const long long>, const unsigned long long>);
static_assert(is_same_v<make_signed_t<unsigned char>, signed char> && is_same_v<underlying_type_t<Small>, short>);
static_assert(is_same_v<common_type_t<char, int, float>, float> && is_same_v<invoke_result_t<Twice<int>, char>, int>);
static_assert(is_signed_v<float> && !is_signed_v<Derived> && is_unsigned_v<bool> && !is_unsigned_v<int*>);
static_assert(is_pointer_v<int* const> && !is_const_v<const int*> && is_array_v<int[]> && is_void_v<const void>);
static_assert(is_convertible_v<int, float> && !is_convertible_v<Small, int> && is_base_of_v<Twice<int>, Derived>);
static_assert(is_enum_v<Small> && is_class_v<Derived> && is_empty_v<Derived> && is_trivially_copyable_v<Derived>);
static_assert(conjunction_v<true_type, negation<false_type>> && !disjunction_v<false_type, is_arithmetic<Small>>);
