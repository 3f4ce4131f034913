// The hadamard codec between a tile and the staged bytes.
//
// Integers are unsigned here so that they may wrap: a block that gets no codes still takes part in
// its warp's shuffles, with whatever it holds.
#pragma once

#include "codec/cuda/staged.cuh"
#include "codec/hadamard.h"
#include "codec/random.h"

namespace cgx::cuda {

__shared__ int block_levels[kMaxBlocks];

// Adding this to a float under 2^22 rounds it, and leaves the integer in the low bits. That and its
// reverse run at the full rate, which the conversion instructions do not.
constexpr float kRounder = 0x1.8p23f;
constexpr uint32_t kRounderBits = 0x4b400000;

CGX_DEVICE void transform(Tile<uint32_t>& v) {
#pragma unroll
  for (int distance = 1; distance < kTile; distance *= 2) {
#pragma unroll
    for (int r = 0; r < kTile; ++r) {
      if (r & distance) continue;
      const uint32_t a = v[r], b = v[r + distance];
      v[r] = a + b;
      v[r + distance] = a - b;
    }
  }
#pragma unroll
  for (int distance = 1; distance < kQuad; distance *= 2) {
    const uint32_t sign = thread_index() & distance ? ~0u : 1u;
#pragma unroll
    for (int r = 0; r < kTile; ++r) v[r] = from_lane_xor(v[r], distance) + sign * v[r];
  }
}

// This thread's random signs: see `signs` in tests/codec/reference.py.
struct Signs {
  uint32_t words[2];
};

CGX_DEVICE Signs draw_signs(uint32_t key) {
  const int first = 4 * own_block() + 2 * own_bit2();
  return {{random_word(key, first) << own_bit4(), random_word(key, first + 1) << own_bit4()}};
}

CGX_DEVICE float with_sign(float x, const Signs& signs, int r) {
  const int bit = r % 4 * 8 + 7 - r / 8 * 2;
  return bit_cast<float>(bit_cast<uint32_t>(x) ^
                         (signs.words[r / 4 % 2] << (31 - bit) & 0x80000000u));
}

// The halving sum, from bit 6 of the index down to bit 0.
CGX_DEVICE float block_energy(const Tile<float>& x) {
  float sums[8];
#pragma unroll
  for (int r = 0; r < 8; ++r) {
    const auto square = [&](int chunk) { return x[8 * chunk + r] * x[8 * chunk + r]; };
    sums[r] = (square(0) + square(2)) + (square(1) + square(3));
    sums[r] += from_lane_xor(sums[r], 2);
  }
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    sums[r] += sums[r + 4];
    sums[r] += from_lane_xor(sums[r], 1);
  }
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

// The widths of blocks 2 * lane and 2 * lane + 1. Every warp works out all 64, which saves a
// barrier.
struct WidthPair {
  int even, odd;
};

CGX_DEVICE WidthPair choose_widths(int budget) {
  const int even = block_levels[2 * lane_index()], odd = block_levels[2 * lane_index() + 1];
  const auto at = [&](int threshold) {
    return WidthPair{hadamard::width_at(even, threshold), hadamard::width_at(odd, threshold)};
  };
  const auto both = [](WidthPair pair) { return pair.even + pair.odd; };
  int threshold = 0;
#pragma unroll 1
  for (int step = hadamard::kLevelLimit / 2; step > 0; step /= 2) {
    if (warp_sum(both(at(threshold + step - 1))) > budget) threshold += step;
  }
  const WidthPair narrow = at(threshold), wide = at(threshold - 1);
  const int spare = budget - warp_sum(both(narrow)) - sum_before(both(wide) - both(narrow));
  return {spare > 0 ? wide.even : narrow.even,
          spare > wide.even - narrow.even ? wide.odd : narrow.odd};
}

// Where this thread's block lies among the codes.
struct Placement {
  int width, offset;
};

CGX_DEVICE Placement place_own_block(WidthPair widths) {
  const int all = sum_before(widths.even + widths.odd) << 8 | widths.odd << 4 | widths.even;
  const int pair = __shfl_sync(kAllLanes, all, own_block() / 2);
  const int even = pair & 15, odd = pair >> 4 & 15, before = pair >> 8;
  return own_block() % 2 ? Placement{odd, (before + even) * kPlaneBytes}
                         : Placement{even, before * kPlaneBytes};
}

// Has a barrier. Overwrites `x`.
CGX_DEVICE void encode_hadamard(const Layout& layout, uint32_t key, Tile<float>& x) {
  float energy = block_energy(x);
  const int direction = hadamard::rescue_direction(energy);
  if (__any_sync(kAllLanes, direction != 0)) {
#pragma unroll
    for (int r = 0; r < kTile; ++r) x[r] *= hadamard::rescue_factor(direction);
    energy = block_energy(x);
  }
  if (leads_block()) block_levels[own_block()] = hadamard::energy_level(energy, direction);

  const float gain = hadamard::gain_for(energy);
  const Signs signs = draw_signs(key);
  Tile<uint32_t> v;
#pragma unroll
  for (int r = 0; r < kTile; ++r) {
    v[r] = bit_cast<uint32_t>(x[r] * with_sign(gain, signs, r) + kRounder) - kRounderBits;
  }
  const uint32_t first = v[0];
  transform(v);

  __syncthreads();
  const int blocks = ceil_div(layout.coded, kBlock), headers = layout.headers_at;
  const WidthPair widths = choose_widths(blocks * layout.coding.bits);
  const Placement place = place_own_block(widths);
  uint32_t dot = 0;
  if (place.width != 0) {
    const uint32_t multiplier = hadamard::step_multiplier(place.width),
                   half = 0x8000u << place.width;
#pragma unroll
    for (int r = 0; r < kTile; ++r) {
      const int code =
          clamp(static_cast<int>(v[r] * multiplier + half) >> 16, 0, (1 << place.width) - 1);
      dot += code * v[r];
      v[r] = code;
    }
    pack(v, place.width, place.offset);
  }
  dot = combine_lanes<kQuad>(dot, [](uint32_t a, uint32_t b) { return a + b; });
  if (leads_block() && own_block() < blocks) {
    const int centered = static_cast<int>(dot - hadamard::center_of(place.width) * first);
    staged<uint16_t>(headers)[own_block()] = hadamard::block_scale(energy, direction, centered);
  }
  if (thread_index() < ceil_div(blocks, 2)) {
    staged(headers + 2 * blocks)[thread_index()] =
        static_cast<uint8_t>(widths.even | widths.odd << 4);
  }
  const int used = warp_sum(widths.even + widths.odd);
  for (int plane = used + thread_index(); plane < headers / kPlaneBytes; plane += kThreads) {
    staged_vectors[plane] = uint4{0, 0, 0, 0};
  }
}

CGX_DEVICE void decode_hadamard(const Layout& layout, uint32_t key, Tile<float>& x) {
  const int blocks = ceil_div(layout.coded, kBlock), headers = layout.headers_at;
  const int pair =
      lane_index() < ceil_div(blocks, 2) ? staged(headers + 2 * blocks)[lane_index()] : 0;
  const Placement place = place_own_block({pair & 15, pair >> 4});
  const bool exists = own_block() < blocks;
  const float scale = exists ? hadamard::unpack_scale(staged<uint16_t>(headers)[own_block()]) : 0.f;
  // Widths that no encoder writes give NaN rather than a read outside the segment.
  const bool has_codes = place.width >= 1 && place.width <= kMaxBits &&
                         place.offset + place.width * kPlaneBytes <= headers;

  Tile<uint32_t> v;
  unpack(has_codes ? place.offset : 0, has_codes ? place.width : 0, v);
  transform(v);
  if (leads_block()) v[0] -= hadamard::center_of(place.width);
  const Signs signs = draw_signs(key);
#pragma unroll
  for (int r = 0; r < kTile; ++r) {
    // The sign comes between the two halves of the conversion, so that no zero turns into -0.
    const float biased = bit_cast<float>(v[r] + kRounderBits);
    x[r] = (with_sign(biased, signs, r) - with_sign(kRounder, signs, r)) * scale;
  }
  if (!has_codes || scale * hadamard::kLargestDecoded > kFloatMax) {
    const float fill = place.width == 0 && scale == 0.f ? 0.f : quiet_nan();
#pragma unroll
    for (int r = 0; r < kTile; ++r) x[r] = has_codes ? clamp(x[r], -kFloatMax, kFloatMax) : fill;
  }
}

}  // namespace cgx::cuda
