// The arithmetic of the maxmin codec: a minimum and a step per bucket.
#pragma once

#include "codec/dtype.h"
#include "codec/random.h"

namespace cgx::maxmin {

struct Header {
  float low, step;
};

// A value's distance from the minimum is taken in steps, with this many fractional bits. Adding a
// dither and dropping them rounds it.
constexpr int kFractionBits = 16;

struct Grid {
  Header header;
  float steps_per_unit;  // 0: every code is 0
};

CGX_INLINE Grid make_grid(float low, float high, bool has_nan, int bits) {
  const float range = high - low, top = static_cast<float>((1 << bits) - 1);
  if (has_nan || !(range <= kFloatMax)) return {{quiet_nan(), 0.f}, 0.f};
  low += 0.f;  // whether the minimum is -0 or +0 depends on the order of search
  if (range < 0x1p-119f) return {{low, 0.f}, 0.f};  // the reciprocal would overflow
  return {{low, range / top}, top / range};
}

struct Quantizer : Grid {
  int top;  // the largest code
  // The dither of the bucket's value i is the high half of dither + i * dither_stride. With both
  // random, any two values are rounded independently, which is all that the variance depends on.
  uint32_t dither, dither_stride;
};

CGX_INLINE Quantizer make_quantizer(Grid grid, int bits, bool stochastic, uint32_t key,
                                    int bucket) {
  const int top = (1 << bits) - 1;
  if (!stochastic) return {grid, top, 0x80000000u, 0};
  return {grid, top, random_word(key, 2 * bucket), random_word(key, 2 * bucket + 1)};
}

// `Floats` is float or a vector of them. Needs steps_per_unit != 0.
template <class Floats>
CGX_INLINE Floats fixed_point_steps(const Quantizer& q, Floats x) {
  return (x - q.header.low) * q.steps_per_unit * static_cast<float>(1 << kFractionBits);
}

CGX_INLINE int quantize(const Quantizer& q, float x, int index) {
  const uint32_t dither = (q.dither + static_cast<uint32_t>(index) * q.dither_stride) >> 16;
  const int steps = static_cast<int>(fixed_point_steps(q, x));
  return lesser((steps + static_cast<int>(dither)) >> kFractionBits, q.top);
}

CGX_INLINE float dequantize(const Header& header, float code) {
  return lesser(kFloatMax, header.low + code * header.step);
}

}  // namespace cgx::maxmin
