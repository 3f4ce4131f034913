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

struct Quantizer {
  Header header;
  float steps_per_unit;  // 0: every code is 0
  int top;               // the largest code
  // The dither of the bucket's value i is the high half of dither + i * dither_stride. With both
  // random, any two values are rounded independently, which is all that the variance depends on.
  uint32_t dither, dither_stride;
};

CGX_INLINE Quantizer make_quantizer(float low, float high, bool has_nan, int bits, bool stochastic,
                                    uint32_t key, int bucket) {
  Quantizer q{};
  q.top = (1 << bits) - 1;
  const float range = high - low;
  if (has_nan || !(range <= kFloatMax)) {
    q.header.low = quiet_nan();
    return q;
  }
  q.header.low = low + 0.f;  // whether the minimum is -0 or +0 depends on the order of search
  if (range < 0x1p-119f) return q;  // the reciprocal would overflow
  q.header.step = range / static_cast<float>(q.top);
  q.steps_per_unit = static_cast<float>(q.top) / range;
  q.dither = stochastic ? random_word(key, 2 * bucket) : 0x80000000u;
  q.dither_stride = stochastic ? random_word(key, 2 * bucket + 1) : 0;
  return q;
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
