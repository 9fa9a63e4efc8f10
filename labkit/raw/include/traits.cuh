// Stands in for the common part of <type_traits>, on both back ends.
#pragma once

namespace std {

template <class T, T Value>
struct integral_constant {
  using value_type = T;
  using type = integral_constant;
  static constexpr T value = Value;
  __device__ constexpr operator T() const { return Value; }
  __device__ constexpr T operator()() const { return Value; }
};
template <bool Value>
using bool_constant = integral_constant<bool, Value>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <class...>
using void_t = void;

template <class T>
__device__ T&& declval() noexcept;

template <class T>
struct type_identity {
  using type = T;
};
template <class T>
using type_identity_t = typename type_identity<T>::type;

// Helpers have reserved names, so that `using namespace std` clashes with none of a user's.
template <class T, class... Listed>
struct _IsAmong : false_type {};
template <class T, class... Rest>
struct _IsAmong<T, T, Rest...> : true_type {};
template <class T, class First, class... Rest>
struct _IsAmong<T, First, Rest...> : _IsAmong<T, Rest...> {};

// Choices.

template <bool Condition, class T = void>
struct enable_if {};
template <class T>
struct enable_if<true, T> : type_identity<T> {};
template <bool Condition, class T = void>
using enable_if_t = typename enable_if<Condition, T>::type;

template <bool Condition, class Then, class Else>
struct conditional : type_identity<Then> {};
template <class Then, class Else>
struct conditional<false, Then, Else> : type_identity<Else> {};
template <bool Condition, class Then, class Else>
using conditional_t = typename conditional<Condition, Then, Else>::type;

// From one type to another.

#define LABKIT_CHANGE(name, ...)               \
  template <class T>                           \
  struct name : type_identity<__VA_ARGS__> {}; \
  template <class T>                           \
  using name##_t = typename name<T>::type;
#define LABKIT_CASE(name, pattern, ...) \
  template <class T>                    \
  struct name<pattern> : type_identity<__VA_ARGS__> {};

LABKIT_CHANGE(remove_const, T)
LABKIT_CASE(remove_const, const T, T)
LABKIT_CHANGE(remove_volatile, T)
LABKIT_CASE(remove_volatile, volatile T, T)
LABKIT_CHANGE(remove_cv, remove_const_t<remove_volatile_t<T>>)
LABKIT_CHANGE(remove_reference, T)
LABKIT_CASE(remove_reference, T&, T)
LABKIT_CASE(remove_reference, T&&, T)
LABKIT_CHANGE(remove_cvref, remove_cv_t<remove_reference_t<T>>)
LABKIT_CHANGE(remove_pointer, T)
LABKIT_CASE(remove_pointer, T*, T)
LABKIT_CASE(remove_pointer, T* const, T)
LABKIT_CASE(remove_pointer, T* volatile, T)
LABKIT_CASE(remove_pointer, T* const volatile, T)
LABKIT_CASE(remove_pointer, T* __restrict__, T)
LABKIT_CASE(remove_pointer, T* const __restrict__, T)
LABKIT_CHANGE(remove_extent, T)
LABKIT_CASE(remove_extent, T[], T)
template <class T, size_t N>
struct remove_extent<T[N]> : type_identity<T> {};
LABKIT_CHANGE(add_const, const T)
LABKIT_CHANGE(add_pointer, remove_reference_t<T>*)
LABKIT_CHANGE(underlying_type, __underlying_type(T))

// Questions.

#define LABKIT_QUESTION(name, ...)               \
  template <class T>                             \
  struct name : bool_constant<(__VA_ARGS__)> {}; \
  template <class T>                             \
  constexpr bool name##_v = name<T>::value;
#define LABKIT_RELATION(name, ...)               \
  template <class A, class B>                    \
  struct name : bool_constant<(__VA_ARGS__)> {}; \
  template <class A, class B>                    \
  constexpr bool name##_v = name<A, B>::value;
#define LABKIT_AMONG(...) _IsAmong<remove_cv_t<T>, __VA_ARGS__>::value

LABKIT_RELATION(is_same, _IsAmong<A, B>::value)
LABKIT_RELATION(is_base_of, __is_base_of(A, B))
LABKIT_QUESTION(is_void, LABKIT_AMONG(void))
LABKIT_QUESTION(is_floating_point, LABKIT_AMONG(float, double, long double))
LABKIT_QUESTION(is_integral, LABKIT_AMONG(bool, char, signed char, unsigned char, wchar_t, char16_t, char32_t, short,
                                          unsigned short, int, unsigned, long, unsigned long, long long,
                                          unsigned long long))
LABKIT_QUESTION(is_arithmetic, is_integral_v<T> || is_floating_point_v<T>)
LABKIT_QUESTION(is_signed, conditional_t<is_arithmetic_v<T>, T, bool>(-1) < conditional_t<is_arithmetic_v<T>, T, bool>(0))
LABKIT_QUESTION(is_unsigned, is_arithmetic_v<T> && !is_signed_v<T>)
LABKIT_QUESTION(is_const, !is_same_v<T, remove_const_t<T>>)
LABKIT_QUESTION(is_volatile, !is_same_v<T, remove_volatile_t<T>>)
LABKIT_QUESTION(is_pointer, !is_same_v<T, remove_pointer_t<T>>)
LABKIT_QUESTION(is_reference, !is_same_v<T, remove_reference_t<T>>)
LABKIT_QUESTION(is_array, !is_same_v<T, remove_extent_t<T>>)
LABKIT_QUESTION(is_function, !is_const_v<const T> && !is_reference_v<T>)  // nothing else ignores a const
LABKIT_QUESTION(is_enum, __is_enum(T))
LABKIT_QUESTION(is_class, __is_class(T))
LABKIT_QUESTION(is_empty, __is_empty(T))
LABKIT_QUESTION(is_trivially_copyable, __is_trivially_copyable(T))
LABKIT_QUESTION(negation, !bool(T::value))

template <class... T>
struct conjunction : true_type {};
template <class First, class... Rest>
struct conjunction<First, Rest...> : conditional_t<bool(First::value), conjunction<Rest...>, First> {};
template <class... T>
constexpr bool conjunction_v = conjunction<T...>::value;

template <class... T>
struct disjunction : false_type {};
template <class First, class... Rest>
struct disjunction<First, Rest...> : conditional_t<bool(First::value), First, disjunction<Rest...>> {};
template <class... T>
constexpr bool disjunction_v = disjunction<T...>::value;

// Those that are built on the others.

template <class To>
__device__ void _Accept(To);

template <class From, class To, class = void>
struct _Converts : bool_constant<is_void_v<From> && is_void_v<To>> {};
template <class From, class To>
struct _Converts<From, To, decltype(_Accept<To>(declval<From>()))> : true_type {};

// The integer among these that is as wide as T, with T's const. Of long and long long, each keeps to its kind.
template <class T, class Char, class Short, class Int, class Long, class LongLong>
struct _AsWide {
  static_assert(is_integral_v<T> || is_enum_v<T>, "only an integer has a signed and an unsigned form");
  using Wide = conditional_t<_IsAmong<remove_cv_t<T>, long long, unsigned long long>::value, LongLong, Long>;
  using Narrow = conditional_t<sizeof(T) == 1, Char, conditional_t<sizeof(T) == 2, Short, Int>>;
  using Plain = conditional_t<sizeof(T) == 8, Wide, Narrow>;
  using type = conditional_t<is_const_v<T>, const Plain, Plain>;
};

template <class T>
using _Decayed = conditional_t<is_array_v<T> || is_function_v<T>, remove_extent_t<T>*, remove_cv_t<T>>;

LABKIT_RELATION(is_convertible, _Converts<A, B>::value)
LABKIT_CHANGE(decay, _Decayed<remove_reference_t<T>>)
LABKIT_CHANGE(make_signed, typename _AsWide<T, signed char, short, int, long, long long>::type)
LABKIT_CHANGE(make_unsigned, typename _AsWide<T, unsigned char, unsigned short, unsigned, unsigned long,
                                              unsigned long long>::type)

template <class First, class... Rest>
struct common_type : decay<First> {};
template <class A, class B, class... Rest>
struct common_type<A, B, Rest...> : common_type<decltype(true ? declval<A>() : declval<B>()), Rest...> {};
template <class... T>
using common_type_t = typename common_type<T...>::type;

template <class Function, class... Arguments>
struct invoke_result : type_identity<decltype(declval<Function>()(declval<Arguments>()...))> {};
template <class Function, class... Arguments>
using invoke_result_t = decltype(declval<Function>()(declval<Arguments>()...));

#undef LABKIT_CHANGE
#undef LABKIT_CASE
#undef LABKIT_QUESTION
#undef LABKIT_RELATION
#undef LABKIT_AMONG

}  // namespace std
