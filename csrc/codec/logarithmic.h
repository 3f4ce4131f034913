// The code of a hadamard segment whose small values the transform would drown.
//
// The transform spreads a block's error evenly. Side information evens out rows and columns, but no
// other pattern. So a segment that still has many values far under their block's size is coded
// value by value, as a sign and a level. Level 0 is zero, and the others are nearly geometric, so
// the noise follows each value's own size. Every block has the coding's width, and there is no side
// information. That has ten times the squared error, which is why the test is strict.
#pragma once

#include "codec/hadamard.h"
#include "codec/random.h"
#include "codec/side_info.h"

namespace cgx::logarithmic {

// In place of the side information's.
constexpr int kDescriptor = 0xffff;

// Two bits leave a single level beside zero, which helps no small value.
CGX_INLINE bool is_possible(const Coding& coding) { return coding.bits >= 3; }

CGX_INLINE bool is_used(const Coding& coding, int descriptor) {
  return descriptor == kDescriptor && is_possible(coding);
}

// The test, on the values as the transform would get them: boosted and rescued. A value is small
// under this limit, 1/103 of its block's root mean square. That holds for 0.8% of Gaussian values.
constexpr float kSmallShareOfNorm = 0x1.cp-11f;
CGX_INLINE float small_limit(float energy) { return sqrtf(energy) * kSmallShareOfNorm; }

// No small value is rounded to a larger integer than this.
constexpr int kLargestSmall = 2;
static_assert(hadamard::kNorm * kSmallShareOfNorm < kLargestSmall + 0.49f);

// Of a segment's values other than zero. A tiny one is under an eighth of the limit.
struct Census {
  int values, small, tiny;
};

CGX_INLINE Census counting(Census census, float x, float limit) {
  const bool counts = x != 0.f;
  return {census.values + counts, census.small + (counts & (fabsf(x) < limit)),
          census.tiny + (counts & (fabsf(x) < limit * 0.125f))};
}

// Only over 0 can a segment be drowned. That also holds if zeros count as small, which is quicker.
CGX_INLINE int excess(int small, int values) { return 32 * small - values; }

// Its lines have so few values that boosts follow chance, and hide some of the small ones.
CGX_INLINE bool is_thin(const Layout& layout) {
  constexpr int kFewest = side_info::kRowGroups;
  return is_tile(layout) &&
         (layout.row_width < kFewest || layout.coded < kFewest * layout.row_width);
}

// Real gradients seldom get there. More is at stake where a few blocks have most of the energy,
// since the transform would give them more bits. `blocks_over(level)` counts those whose
// hadamard::energy_level is higher. A segment in which a block's energy overflows is never drowned.
template <class BlocksOver>
CGX_INLINE bool is_drowned(const Layout& layout, const Census& census, int highest_level,
                           BlocksOver blocks_over) {
  constexpr int kByChance = 4;
  const int coded = blocks_over(0);
  const int strong = blocks_over(highest_level - 2 * hadamard::kLevelsPerBit);
  const int not_weak = blocks_over(highest_level - 4 * hadamard::kLevelsPerBit);
  if (4 * not_weak < coded) return false;
  const int values = census.values << (4 * strong < coded) >> is_thin(layout);
  return excess(census.small, census.values) > 0 &&
         (census.small > values / 16 + kByChance || census.tiny > values / 64 + kByChance);
}

// From here on, values are neither boosted nor rescued, and sizes are side_info::magnitude.
using side_info::kOctave;

// A block's highest level, which is above all of its values, and fits in 11 bits.
CGX_INLINE int top_above(int largest) { return (largest | 15) + 1; }

// The values with such a gap to the top decide how far down the levels reach. Smaller ones are
// beyond help, and would only spread the levels.
constexpr int kNarrowestGap = 8 * kOctave, kWidestGap = 28 * kOctave;
CGX_INLINE int deciding_gap(int top, int magnitude) {
  const int gap = top - magnitude;
  return ((magnitude > 0) & (gap > kNarrowestGap) & (gap < kWidestGap)) ? gap : 0;
}

// Of a block's deciding gaps.
struct Gaps {
  int count, sum, widest;
};

// Between the lowest level above zero and the highest.
CGX_INLINE int steps_for(int bits) { return (1 << (bits - 1)) - 2; }

// A block's 16 bits: the top, and in the low 5 bits the octaves from there to the lowest level.
// That lies at the mean of the gaps, or within 5 octaves of the widest. No step is over 5 octaves.
CGX_INLINE uint16_t header_for(int top, Gaps gaps, int bits) {
  const int mean = gaps.count > 0 ? gaps.sum / gaps.count : kNarrowestGap;
  const int octaves = greater(mean + kOctave / 2, gaps.widest - 5 * kOctave) / kOctave;
  return static_cast<uint16_t>(top << 1 | lesser(octaves, 5 * steps_for(bits)));
}

// Level n, from 1 to `highest`, has the magnitude top - (highest - n) * step.
struct Levels {
  int top, step, highest;
};

// Any header gives finite levels.
CGX_INLINE Levels levels_of(int header, int bits) {
  const int steps = steps_for(bits);
  return {lesser(header >> 5 << 4, 0x7f70), (header & 31) * kOctave / steps, steps + 1};
}

CGX_INLINE uint32_t bits_of_level(const Levels& levels, int level) {
  const int magnitude = greater(levels.top - (levels.highest - level) * levels.step, 0);
  return level == 0 ? 0 : static_cast<uint32_t>(magnitude) << 16;
}

// A code's highest bit is the sign.
CGX_INLINE float dequantize(const Levels& levels, int code) {
  const uint32_t sign = code > levels.highest ? 0x80000000u : 0;
  return bit_cast<float>(bits_of_level(levels, code & levels.highest) | sign);
}

struct Quantizer {
  Levels levels;
  int reciprocal;  // of the step, in units of 2^-23, which divides any gap within the levels
                   // exactly
  uint32_t key;
  // The bits of a threshold from 1 to 2: those of a random word that it takes, and the others.
  uint32_t random_bits, fixed_bits;
};

// Rounding is unbiased. With `contracts` it is to nearest, or the residuals could grow.
CGX_INLINE Quantizer make_quantizer(int header, const Coding& coding, uint32_t key) {
  const Levels levels = levels_of(header, coding.bits);
  return {levels, (1 << 23) / levels.step + 1, key, coding.contracts ? 0u : 0x7fffffu,
          coding.contracts ? bit_cast<uint32_t>(1.5f) : bit_cast<uint32_t>(1.f)};
}

// `index` is the value's place in its segment.
CGX_INLINE int quantize(const Quantizer& q, float x, int index) {
  const Levels& levels = q.levels;
  const int gap = levels.top - 1 - side_info::magnitude(x);
  const int above =
      levels.highest - (lesser(gap, (levels.highest - 1) * levels.step) * q.reciprocal >> 23);
  const float high = bit_cast<float>(bits_of_level(levels, above));
  const float low = bit_cast<float>(bits_of_level(levels, above - 1));
  const float threshold =
      bit_cast<float>((random_word(q.key, index) & q.random_bits) | q.fixed_bits) - 1.f;
  const int level = fabsf(x) - low > threshold * (high - low) ? above : above - 1;
  return ((level != 0) & (x < 0.f)) ? level + levels.highest + 1 : level;
}

}  // namespace cgx::logarithmic
