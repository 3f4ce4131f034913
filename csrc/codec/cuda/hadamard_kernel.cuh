// The hadamard codec between a tile and the staged bytes.
//
// Integers are unsigned here so that they may wrap: a block that gets no codes still takes part in
// its warp's shuffles, with whatever it holds.
#pragma once

#include "codec/cuda/rows.cuh"
#include "codec/hadamard.h"
#include "codec/random.h"

namespace cgx::cuda {

// Where a block lies among the codes.
struct Placement {
  int width, offset;
};

__shared__ int block_levels[kMaxBlocks];
__shared__ Placement block_places[kMaxBlocks];

// Six of the transform's seven stages; the one between the halves of a pair is left to weigh().
// A pair comes as the number low + high * 2^16, so one addition serves both, and leaves as two
// signed halves.
CGX_DEVICE void transform(Pairs& v) {
  // The first value is added to every result. This keeps their low halves from borrowing.
  constexpr uint32_t kBias = 0x8000;
  if (leads_block()) v[0] += kBias;
#pragma unroll
  for (int distance = 1; distance < kPairs; distance *= 2) {
#pragma unroll
    for (int p = 0; p < kPairs; ++p) {
      if (p & distance) continue;
      const uint32_t a = v[p], b = v[p + distance];
      v[p] = a + b;
      v[p + distance] = a - b;
    }
  }
#pragma unroll
  for (int distance = 1; distance < kQuad; distance *= 2) {
    const uint32_t sign = thread_index() & distance ? ~0u : 1u;
#pragma unroll
    for (int p = 0; p < kPairs; ++p) v[p] = from_lane_xor(v[p], distance) + sign * v[p];
  }
#pragma unroll
  for (int p = 0; p < kPairs; ++p) v[p] ^= kBias;
}

// `start` plus the pair's halves times two signed bytes: the low (0) or high (1) two of `weights`.
CGX_DEVICE int weigh(uint32_t pair, uint32_t weights, int which, int start) {
  const int halves = static_cast<int>(pair), bytes = static_cast<int>(weights);
  return which == 0 ? __dp2a_lo(halves, bytes, start) : __dp2a_hi(halves, bytes, start);
}

// Weights for the last stage: 1 and 1, then 1 and -1.
constexpr uint32_t kSumThenDifference = 0xff010101;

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

// The signs of registers `first` to `first` + 3, as bytes of 1 or -1.
CGX_DEVICE uint32_t sign_bytes(const Signs& signs, int first) {
  return (signs.words[first / 4 % 2] >> (7 - first / 8 * 2) & 0x01010101u) * 0xfe + 0x01010101u;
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

// The widths of blocks 2 * lane and 2 * lane + 1.
struct WidthPair {
  int even, odd;
};

CGX_DEVICE WidthPair choose_widths(int budget) {
  const int even = block_levels[2 * lane_index()], odd = block_levels[2 * lane_index() + 1];
  const auto at = [&](int threshold) {
    return WidthPair{hadamard::width_at(even, threshold), hadamard::width_at(odd, threshold)};
  };
  const auto both = [](WidthPair pair) { return pair.even + pair.odd; };
  // The other warps are waiting, so search only where widths change: all are 8 at the start of
  // this range, and 1 at its end.
  const auto if_coded = [](int level) { return level == 0 ? hadamard::kLevelLimit : level; };
  int threshold =
      warp_min(lesser(if_coded(even), if_coded(odd))) - kMaxBits * hadamard::kLevelsPerBit;
  int fits = -warp_min(-greater(even, odd));
#pragma unroll 1
  while (threshold < fits) {
    const int middle = (threshold + fits) >> 1;
    if (warp_sum(both(at(middle))) > budget) {
      threshold = middle + 1;
    } else {
      fits = middle;
    }
  }
  const WidthPair narrow = at(threshold), wide = at(threshold - 1);
  const int spare = budget - warp_sum(both(narrow)) - sum_before(both(wide) - both(narrow));
  return {spare > 0 ? wide.even : narrow.even,
          spare > wide.even - narrow.even ? wide.odd : narrow.odd};
}

// One warp's work for the whole segment: turns block_levels into block_places, and stages the
// widths and the planes that no block takes.
CGX_DEVICE void place_blocks(const Layout& layout) {
  const int blocks = ceil_div(layout.coded, kBlock), headers = layout.headers_at;
  const WidthPair widths = choose_widths(blocks * layout.coding.bits);
  const int before = sum_before(widths.even + widths.odd);
  block_places[2 * lane_index()] = {widths.even, before * kPlaneBytes};
  block_places[2 * lane_index() + 1] = {widths.odd, (before + widths.even) * kPlaneBytes};
  if (2 * lane_index() < blocks)
    staged(headers + 2 * blocks)[lane_index()] =
        static_cast<uint8_t>(widths.even | widths.odd << 4);
  const int used = warp_sum(widths.even + widths.odd);
#pragma unroll 1
  for (int plane = used + lane_index(); plane * kPlaneBytes < headers; plane += kWarp)
    staged_vectors[plane] = uint4{0, 0, 0, 0};
}

// From the staged widths.
CGX_DEVICE Placement find_own_block(const uint8_t* widths, int blocks) {
  const int pair = 2 * lane_index() < blocks ? widths[lane_index()] : 0;
  const int all = sum_before((pair & 15) + (pair >> 4)) << 8 | pair;
  const int own = __shfl_sync(kAllLanes, all, own_block() / 2);
  const int even = own & 15, odd = own >> 4 & 15, before = own >> 8;
  return own_block() % 2 ? Placement{odd, (before + even) * kPlaneBytes}
                         : Placement{even, before * kPlaneBytes};
}

// Scales, flips signs and rounds.
CGX_DEVICE void round_to_pairs(const Tile<float>& x, float gain, const Signs& signs, Pairs& v) {
  const auto rounded = [&](int r) {
    return bit_cast<uint32_t>(x[r] * with_sign(gain, signs, r) + kRounder);
  };
#pragma unroll
  for (int p = 0; p < kPairs; ++p)
    v[p] = rounded(register_of(p, 0)) + (rounded(register_of(p, 1)) << 16) - kRounderBits;
}

// Ends the transform and stages the codes. Returns their inner product with the coefficients.
CGX_DEVICE uint32_t quantize(const Pairs& v, Placement place) {
  const int multiplier = hadamard::step_multiplier(place.width), middle = 0x8000 << place.width;
  uint32_t dot = 0;
  const Lanes lanes = pack(place.width, [&](int r) {
    const int y = weigh(v[pair_of(r)], kSumThenDifference, half_of(r), 0);
    const uint32_t code = __vimin_s32_relu((y * multiplier + middle) >> 16, (1 << place.width) - 1);
    dot += code * y;
    return code;
  });
  stage_lanes(lanes, place.width, place.offset);
  return dot;
}

// Has barriers. Overwrites `x`.
CGX_DEVICE void encode_hadamard(const Layout& layout, uint32_t key, Tile<float>& x) {
  float energy = block_energy(x);
  const int direction = hadamard::rescue_direction(energy);
  if (__any_sync(kAllLanes, direction != 0)) {
#pragma unroll
    for (int r = 0; r < kTile; ++r) x[r] *= hadamard::rescue_factor(direction);
    energy = block_energy(x);
  }
  if (leads_block()) block_levels[own_block()] = hadamard::energy_level(energy, direction);
  __syncthreads();
  if (is_chosen_warp()) place_blocks(layout);

  Pairs v;
  round_to_pairs(x, hadamard::gain_for(energy), draw_signs(key), v);
  const int first = static_cast<int16_t>(v[0]);
  transform(v);
  __syncthreads();

  const Placement place = block_places[own_block()];
  const uint32_t dot = combine_lanes<kQuad>(place.width == 0 ? 0 : quantize(v, place),
                                            [](uint32_t a, uint32_t b) { return a + b; });
  if (leads_block() && own_block() * kBlock < layout.coded) {
    const int centered = static_cast<int>(dot - hadamard::center_of(place.width) * first);
    const float factor = layout.coding.contracts ? hadamard::contraction(place.width) : 1.f;
    staged<uint16_t>(layout.headers_at)[own_block()] =
        hadamard::block_scale(energy, direction, centered, factor);
  }
}

// Ends the transform for register `r`, and flips its sign. That comes while it is an integer, so
// that no zero turns into -0.
CGX_DEVICE float signed_value(const Pairs& v, const Signs& signs, int r) {
  const uint32_t of_low = sign_bytes(signs, r - r % 4);
  const uint32_t of_high = half_of(r) == 0 ? of_low : of_low ^ 0xfefefefe;
  const uint32_t weights = __byte_perm(of_low, of_high, r & 2 ? 0x7362 : 0x5140);
  return bit_cast<float>(weigh(v[pair_of(r)], weights, r % 2, kRounderBits)) - kRounder;
}

// Each half of the first pair is a sum of 64 codes, and so holds half of hadamard::center_of.
CGX_DEVICE uint32_t center_first(uint32_t pair, int width) {
  const uint32_t share = hadamard::center_of(width) / 2;
  return __byte_perm(pair - share, pair - (share << 16), 0x7610);
}

// See decode_staged.
template <class Take>
CGX_DEVICE float decode_hadamard(const Layout& layout, uint32_t key, uint32_t zeros, Take take) {
  const int blocks = ceil_div(layout.coded, kBlock), headers = layout.headers_at;
  const Placement place = find_own_block(staged(headers + 2 * blocks), blocks);
  const bool exists = own_block() < blocks;
  const float scale = exists ? hadamard::unpack_scale(staged<uint16_t>(headers)[own_block()]) : 0.f;
  // Widths that no encoder writes give NaN rather than a read outside the segment.
  const bool has_codes = place.width >= 1 && place.width <= kMaxBits &&
                         place.offset + place.width * kPlaneBytes <= headers;
  const int width = has_codes ? place.width : 0;

  Pairs v;
  unpack(has_codes ? place.offset : 0, width, v);
  transform(v);
  if (leads_block()) v[0] = center_first(v[0], width);
  const bool is_zero = place.width == 0 && scale == 0.f;
  const float factor = has_codes || is_zero ? scale : quiet_nan();
  const float bound = factor * hadamard::kLargestDecoded;
  const Signs signs = draw_signs(key);
  const auto value = [&](int r) { return signed_value(v, signs, r) * factor; };
  if (__any_sync(kAllLanes, zeros != 0 || bound > kFloatMax)) {
    hand_over(zeros, [&](int r) { return clamp(value(r), -kFloatMax, kFloatMax); }, take);
  } else {
    hand_over(0, value, take);
  }
  return bound;
}

}  // namespace cgx::cuda
