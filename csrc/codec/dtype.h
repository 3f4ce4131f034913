// The three tensor types, and conversions that give the same bits on every machine.
#pragma once

#include "codec/portable.h"

namespace cgx {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16 };

constexpr float kFloatMax = 0x1.fffffep127f;
// The smallest magnitude that rounds to infinity in fp16.
constexpr float kFloat16Overflow = 65520.f;

CGX_INLINE int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

CGX_INLINE float largest_value(DType dtype) {
  return dtype == DType::kFloat32 ? kFloatMax : dtype == DType::kFloat16 ? 65504.f : 0x1.fep127f;
}

CGX_INLINE float infinity() { return bit_cast<float>(0x7f800000u); }

// Processors disagree on the sign and payload of the NaNs that they produce, so only this one is
// ever written.
CGX_INLINE float quiet_nan() { return bit_cast<float>(0x7fc00000u); }
CGX_INLINE float canonical(float x) { return x == x ? x : quiet_nan(); }

CGX_INLINE float from_bfloat16(uint16_t x) { return bit_cast<float>(uint32_t{x} << 16); }

// `x` must be canonical.
CGX_INLINE uint16_t to_bfloat16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

CGX_INLINE float from_float16(uint16_t x) {
  const uint32_t magnitude = x & 0x7fffu;
  const uint32_t rebiased = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224u : 112u) << 23);
  const float subnormal = static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24f;
  const uint32_t bits = magnitude < 0x400 ? bit_cast<uint32_t>(subnormal) : rebiased;
  return bit_cast<float>(bits | (x & 0x8000u) << 16);
}

// `x` must be canonical.
CGX_INLINE uint16_t to_float16(float x) {
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000;
  const uint32_t bits = bit_cast<uint32_t>(x) & 0x7fffffff;
  const float magnitude = bit_cast<float>(bits);
  // Floats next to 0.5 are as far apart as fp16's subnormals, so the addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const uint32_t finite = magnitude < 0x1p-14f ? subnormal : lesser(normal, 0x7c00u);
  return static_cast<uint16_t>(sign | (x == x ? finite : 0x7e00));
}

}  // namespace cgx
