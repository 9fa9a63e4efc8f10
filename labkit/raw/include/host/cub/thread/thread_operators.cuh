// CUB's functors, and the pair that ArgMax and ArgMin take.
#pragma once

#include <cuda/functional>

namespace cub {

using Sum = ::cuda::std::plus<>;
using Max = ::cuda::maximum<>;
using Min = ::cuda::minimum<>;

template <class K, class V>
struct KeyValuePair {
  using Key = K;
  using Value = V;

  Key key;
  Value value;

  KeyValuePair() = default;
  KeyValuePair(const Key& key, const Value& value) : key(key), value(value) {}
};

// Of equal values, the lesser key wins.

struct ArgMax {
  template <class K, class V>
  KeyValuePair<K, V> operator()(const KeyValuePair<K, V>& a, const KeyValuePair<K, V>& b) const {
    if (a.value == b.value) return b.key < a.key ? b : a;
    return b.value > a.value ? b : a;
  }
};

struct ArgMin {
  template <class K, class V>
  KeyValuePair<K, V> operator()(const KeyValuePair<K, V>& a, const KeyValuePair<K, V>& b) const {
    if (a.value == b.value) return b.key < a.key ? b : a;
    return b.value < a.value ? b : a;
  }
};

}  // namespace cub
