// Vector accesses, division by multiply and shift, and the order between kernels.
// `Index`, the unsigned type of positions, is defined before this file.

namespace lk {

template <class T, int N> struct Pack {
  T lane[N];
  LK_INLINE T operator[](int i) const { return lane[N == 1 ? 0 : i]; }  // one lane is broadcast
};

// Whole registers, so that a pack moves in the widest instructions whatever its lanes are.
template <int Bytes> struct alignas(Bytes < 16 ? Bytes : 16) Words { uint32 word[Bytes / 4]; };
template <> struct Words<2> { uint16 word; };
template <> struct Words<1> { uint8 word; };

template <class To, class From> LK_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <int Bytes> LK_INLINE Words<Bytes>& words_at(const void* address) {
#ifdef LABKIT_HOST
  labkit_require_aligned(address, alignof(Words<Bytes>));  // a GPU faults here; a CPU would not
#endif
  return *(Words<Bytes>*)address;
}

template <class T, int N> LK_INLINE void store(T* address, const Pack<T, N>& pack) {
  words_at<sizeof(pack)>(address) = bit_cast<Words<sizeof(pack)>>(pack);
}

// Exact while the top bit of the dividend is clear, which the planner sees to.
struct Divisor {
  Index value, magic, shift;

  LK_INLINE Index quotient(Index n) const {
    if constexpr (sizeof(Index) == 4) return __umulhi(2 * n, magic) >> shift;
    else return __umul64hi(2 * n, magic) >> shift;
  }
  LK_INLINE Index remainder(Index n) const { return n - quotient(n) * value; }
};

// Index arithmetic wraps, so a negative stride needs no care until it meets a pointer.
LK_INLINE int64 as_offset(Index index) { return sizeof(Index) == 4 ? int32(index) : int64(index); }

// With programmatic dependent launch, a kernel's blocks start while the one before is still running.
// Nothing may touch memory before this call. Under a plain launch it does nothing.
LK_INLINE void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace lk
