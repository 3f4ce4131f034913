// The hadamard codec on one segment of fp32 values.
#pragma once

#include "codec/cpu/block.h"
#include "codec/hadamard.h"
#include "codec/random.h"

namespace cgx::cpu::CGX_ISA {

// Butterflies on the lowest kStages bits of the row's number.
template <int kStages>
CGX_INLINE void butterflies(Block& block) {
  CGX_UNROLL
  for (int stage = 0; stage < kStages; ++stage) {
    for_each_register(block, [&](Shorts& v, int row, int part) CGX_LAMBDA {
      if (row >> stage & 1) return;
      const Shorts a = v, b = block.rows[row + (1 << stage)][part];
      v = a + b;
      block.rows[row + (1 << stage)][part] = a - b;
    });
  }
}

// The unnormalized Walsh-Hadamard transform, from the order of fill to the order of pack. It comes
// in two parts because two loops with short dependency chains run 7% faster than one long one.
CGX_INLINE void begin_transform(Block& block) {
  butterflies<3>(block);
  swap_halves(block);
  butterflies<1>(block);
}

CGX_INLINE void finish_transform(Block& block) {
  transpose(block);
  butterflies<3>(block);
}

CGX_INLINE void transform_back(Block& block) {
  butterflies<3>(block);
  transpose(block);
  butterflies<1>(block);
  swap_halves(block);
  butterflies<3>(block);
}

// One byte per lane of each block, whose highest bit is for row 0.
struct alignas(64) Signs {
  uint32_t words[4 * kMaxBlocks];
};

CGX_INLINE void draw_signs(uint32_t key, int blocks, Signs& signs) {
  for (int i = 0; i < 4 * blocks; ++i) signs.words[i] = random_word(key, i);
}

CGX_INLINE void flip_signs(Block& block, const Signs& signs, int index) {
  const uint8_t* bytes = reinterpret_cast<const uint8_t*>(signs.words + 4 * index);
  for_each_register(block, [&](Shorts& v, int row, int part) CGX_LAMBDA {
    const UShorts bits = load_bytes(bytes + part * kShortLanes) << 8 | 1;
    v = apply_sign(v, (Shorts)(bits << row));
  });
}

// The lanes of the halving sum whose vectors start at x, x + kStride, and so on.
template <int kStride = kFloatLanes>
CGX_INLINE Floats sum_squares(const float* x) {
  if constexpr (kStride == kBlock) {
    return load<Floats>(x) * load<Floats>(x);
  } else {
    return sum_squares<2 * kStride>(x) + sum_squares<2 * kStride>(x + kStride);
  }
}

// A segment's blocks with their energies, after any rescue.
struct alignas(64) Measured {
  float energies[kMaxBlocks];
  int directions[kMaxBlocks];
  uint64_t irregular;  // a bit for each block that is partial or rescued
};

// Copies a block, rescued and padded with zeros.
CGX_INLINE const float* regularize(const float* x, int count, int block, int direction,
                                   float (&spare)[kBlock]) {
  const int valid = lesser(count - block * kBlock, kBlock);
  const float factor = hadamard::rescue_factor(direction);
  for (int i = 0; i < valid; ++i) spare[i] = x[block * kBlock + i] * factor;
  for (int i = valid; i < kBlock; ++i) spare[i] = 0.f;
  return spare;
}

CGX_INLINE void measure(const float* x, int count, Lookahead ahead, Measured& out) {
  const int whole = count / kBlock, blocks = ceil_div(count, kBlock);
  alignas(64) float spare[kBlock];
  alignas(64) float partials[kMaxBlocks][4];
  for (int b = 0; b < whole; ++b) {
    prefetch(ahead, b * kBlock / 8, kBlock / 8);
    begin_sum<float, kFloatLanes>(sum_squares(x + b * kBlock), partials[b]);
  }
  for (int b = whole; b < kMaxBlocks; ++b) store(partials[b], Vector<float, 4>{});
  out.irregular = 0;
  if (whole < blocks) {
    out.irregular = uint64_t{1} << whole;
    const float* padded = regularize(x, count, whole, 0, spare);
    begin_sum<float, kFloatLanes>(sum_squares(padded), partials[whole]);
  }
  finish_sums(partials, out.energies);
  int rescues = 0;
  for (int b = 0; b < kMaxBlocks; ++b) {
    out.directions[b] = hadamard::rescue_direction(out.energies[b]);
    rescues |= out.directions[b];
  }
  for (int b = 0; rescues != 0 && b < blocks; ++b) {
    if (out.directions[b] == 0) continue;
    out.irregular |= uint64_t{1} << b;
    const float* rescued = regularize(x, count, b, out.directions[b], spare);
    out.energies[b] = sum_lanes<float, kFloatLanes>(sum_squares(rescued));
  }
}

// hadamard::width_at for each lane.
CGX_INLINE Shorts widths_at(Shorts levels, int threshold) {
  const Shorts widths = (levels - splat_short(threshold)) >> 3;
  return clamp(widths, splat_short(1), splat_short(kMaxBits)) & (levels != 0);
}

CGX_INLINE int total_width(const int16_t (&levels)[kMaxBlocks], int threshold) {
  Shorts total{};
  CGX_UNROLL
  for (int i = 0; i < kMaxBlocks; i += kShortLanes)
    total += widths_at(load<Shorts>(levels + i), threshold);
  return sum_lanes<int32_t, kShortLanes / 2>(multiply_pairs(total, splat_short(1)));
}

// A bisection for the threshold of hadamard::width_at. Each step waits for the one before, so the
// encoder spreads them among other work.
struct Search {
  int threshold;
  int step;
};

CGX_INLINE Search begin_search(const int16_t (&levels)[kMaxBlocks]) {
  // 8 bits' worth below `low` every block gets 8 bits, and from `high` up each gets 1.
  int16_t low = INT16_MAX, high = 0;
  for (const int16_t level : levels) {
    low = lesser<int16_t>(low, level == 0 ? INT16_MAX : level);
    high = greater(high, level);
  }
  const int lowest = lesser(low, high) - kMaxBits * hadamard::kLevelsPerBit;
  return {lowest, 1 << (31 - __builtin_clz(high - lowest))};
}

CGX_INLINE void advance(Search& search, const int16_t (&levels)[kMaxBlocks], int budget) {
  const bool too_wide = total_width(levels, search.threshold + search.step - 1) > budget;
  search.threshold += search.step & -int{too_wide};
  search.step /= 2;
}

CGX_INLINE void choose_widths(Search search, const int16_t (&levels)[kMaxBlocks], int budget,
                              uint8_t (&widths)[kMaxBlocks]) {
  while (search.step > 0) advance(search, levels, budget);
  const auto fill_widths = [&](int threshold, uint8_t* out) CGX_LAMBDA {
    for (int i = 0; i < kMaxBlocks; i += kShortLanes) {
      store_bytes(out + i, (UShorts)widths_at(load<Shorts>(levels + i), threshold));
    }
  };
  uint8_t wider[kMaxBlocks];
  fill_widths(search.threshold, widths);
  fill_widths(search.threshold - 1, wider);
  int spare = budget - total_width(levels, search.threshold);
  for (int i = 0; i < kMaxBlocks && spare > 0; ++i) {
    spare -= wider[i] - widths[i];
    widths[i] = wider[i];
  }
}

// The encoder's notes on each block.
struct alignas(64) Encoding {
  Block started[kMaxBlocks];  // after begin_transform
  Signs signs;
  Measured measured;
  alignas(64) float gains[kMaxBlocks];
  int offsets[kMaxBlocks];
  int32_t partial_dots[kMaxBlocks][4];  // of codes times coefficients
  int firsts[kMaxBlocks];               // the first integer, which is the mean of the coefficients
  uint64_t of_width[kMaxBits + 1];
};

CGX_INLINE void start_block(const float* x, int count, int b, Encoding& e) {
  alignas(64) float spare[kBlock];
  const float* values = x + b * kBlock;
  if (__builtin_expect(e.measured.irregular >> b & 1, 0)) {
    values = regularize(x, count, b, e.measured.directions[b], spare);
  }
  const float gain = e.gains[b];
  Block block;
  fill(block, [&](int i) CGX_LAMBDA { return round_to_int(load<Floats>(values + i) * gain); });
  flip_signs(block, e.signs, b);
  e.firsts[b] = block.rows[0][0][0];
  begin_transform(block);
  copy(block, e.started[b]);
}

// Takes the blocks width by width, which makes the branches predictable and the constants known.
template <int kWidth = 1>
CGX_INLINE void finish_blocks(Lookahead ahead, int done, Encoding& e, uint8_t* out) {
  const Shorts multiplier = splat_short(hadamard::step_multiplier(kWidth));
  for (uint64_t left = e.of_width[kWidth]; left != 0; left &= left - 1) {
    const int b = __builtin_ctzll(left);
    prefetch(ahead, (kMaxSegment + done++ * kBlock) / 2, kBlock / 2);
    Block block;
    copy(e.started[b], block);
    finish_transform(block);
    PairSums dot{};
    for_each_register(block, [&](Shorts& v, int, int) CGX_LAMBDA {
      const Shorts code = center_and_clamp<kWidth>(multiply_high(v, multiplier));
      dot += multiply_pairs(code, v);
      v = code;
    });
    begin_sum<int32_t, kShortLanes / 2>(dot, e.partial_dots[b]);
    pack<kWidth>(block, out + e.offsets[b]);
  }
  if constexpr (kWidth < kMaxBits) finish_blocks<kWidth + 1>(ahead, done, e, out);
}

// Its three loops over the blocks prefetch 1/8, 3/8 and 4/8 of the next segment.
static void encode_hadamard(const Layout& layout, uint32_t key, const float* x, uint8_t* out,
                            Lookahead ahead) {
  const int count = layout.coded, blocks = ceil_div(count, kBlock);
  Encoding e;
  const Measured& measured = e.measured;
  measure(x, count, ahead, e.measured);
  alignas(64) int16_t levels[kMaxBlocks];
  for (int b = 0; b < kMaxBlocks; ++b) {
    const float energy = measured.energies[b];
    levels[b] = static_cast<int16_t>(hadamard::energy_level(energy, measured.directions[b]));
    e.gains[b] = hadamard::gain_for(energy);
  }
  draw_signs(key, blocks, e.signs);

  const int bits = layout.coding.bits, budget = blocks * bits;
  Search search = begin_search(levels);
  for (int b = 0; b < blocks; ++b) {
    prefetch(ahead, (kMaxSegment + 3 * b * kBlock) / 8, 3 * kBlock / 8);
    __builtin_prefetch(out + b * bits * kPlaneBytes, 1);
    if (bits > 4) __builtin_prefetch(out + b * bits * kPlaneBytes + 64, 1);
    if (search.step > 0) advance(search, levels, budget);
    if (levels[b] != 0) start_block(x, count, b, e);
  }
  alignas(64) uint8_t widths[kMaxBlocks];
  choose_widths(search, levels, budget, widths);

  memset(e.of_width, 0, sizeof e.of_width);
  int used = 0;
  for (int b = 0; b < kMaxBlocks; ++b) {
    e.of_width[widths[b]] |= uint64_t{1} << b;
    e.offsets[b] = used;
    used += widths[b] * kPlaneBytes;
  }
  for (uint64_t left = e.of_width[0]; left != 0; left &= left - 1) {
    store(e.partial_dots[__builtin_ctzll(left)], Vector<int32_t, 4>{});
    e.firsts[__builtin_ctzll(left)] = 0;
  }
  finish_blocks(ahead, 0, e, out);
  memset(out + used, 0, static_cast<size_t>(layout.headers_at - used));

  alignas(64) int32_t dots[kMaxBlocks];
  finish_sums(e.partial_dots, dots);
  uint8_t* headers = out + layout.headers_at;
  alignas(64) float factors[kMaxBlocks];
  for (float& factor : factors) factor = 1.f;
  for (int b = 0; layout.coding.contracts && b < blocks; ++b) {
    factors[b] = hadamard::contraction(widths[b]);
  }
  for (int b = 0; b < blocks; ++b) {
    const int dot = dots[b] - hadamard::center_of(widths[b]) * e.firsts[b];
    store(headers + 2 * b,
          hadamard::block_scale(measured.energies[b], measured.directions[b], dot, factors[b]));
  }
  for (int i = 0; i < ceil_div(blocks, 2); ++i) {
    headers[2 * blocks + i] = static_cast<uint8_t>(widths[2 * i] | widths[2 * i + 1] << 4);
  }
}

CGX_INLINE void decode_block(const uint8_t* in, int width, float scale, const Signs& signs,
                             int index, float* out) {
  Block block;
  unpack(in, width, block);
  transform_back(block);
  block.rows[0][0] -= Shorts{static_cast<int16_t>(hadamard::center_of(width))};
  flip_signs(block, signs, index);
  drain(block, [&](int i, Floats x) CGX_LAMBDA { store(out + i, x * scale); });
  if (__builtin_expect(scale * hadamard::kLargestDecoded > kFloatMax, 0)) {
    for (int i = 0; i < kBlock; ++i) out[i] = clamp(out[i], -kFloatMax, kFloatMax);
  }
}

static void decode_hadamard(const Layout& layout, uint32_t key, const uint8_t* in, float* out,
                            Lookahead ahead) {
  const int count = layout.coded, blocks = ceil_div(count, kBlock);
  const uint8_t* headers = in + layout.headers_at;
  alignas(64) float spare[kBlock];
  Signs signs;
  draw_signs(key, blocks, signs);
  int offset = 0;
  for (int b = 0; b < blocks; ++b) {
    prefetch(ahead, b * kBlock, kBlock);
    const int valid = lesser(count - b * kBlock, kBlock);
    float* values = valid == kBlock ? out + b * kBlock : spare;
    const float scale = hadamard::unpack_scale(load<uint16_t>(headers + 2 * b));
    const int width = headers[2 * blocks + b / 2] >> 4 * (b % 2) & 15;
    const int end = offset + width * kPlaneBytes;
    // Widths that no encoder writes give NaN rather than a read outside the segment.
    if (width >= 1 && width <= kMaxBits && end <= layout.headers_at) {
      decode_block(in + offset, width, scale, signs, b, values);
    } else {
      const float fill = width == 0 && scale == 0.f ? 0.f : quiet_nan();
      for (int i = 0; i < kBlock; ++i) values[i] = fill;
    }
    if (values == spare) memcpy(out + b * kBlock, spare, sizeof(float) * valid);
    offset = end;
  }
}

}  // namespace cgx::cpu::CGX_ISA
