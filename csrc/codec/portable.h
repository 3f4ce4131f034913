// What lets one piece of arithmetic compile for every instruction set and device.
#pragma once

#include <stdint.h>
#include <string.h>

// Internal linkage matters: kernels are compiled once per instruction set, and the linker must
// never pick the AVX-512 copy of a shared function for everyone.
#ifdef __CUDACC__
#define CGX_INLINE static __host__ __device__ __forceinline__
#else
#define CGX_INLINE static inline __attribute__((always_inline))
#endif

namespace cgx {

template <class To, class From>
CGX_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// These return `b` when either is NaN.
template <class T>
CGX_INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
CGX_INLINE T greater(T a, T b) {
  return a > b ? a : b;
}

// Lets NaN through.
template <class T>
CGX_INLINE T clamp(T value, T low, T high) {
  return lesser(high, greater(low, value));
}

template <class T>
CGX_INLINE T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace cgx
