// Counter-based random bits. Nothing here has state, so any thread can produce any word.
#pragma once

#include "codec/portable.h"

namespace cgx {

enum class Stage : uint8_t { kScatter, kGather };

// SplitMix64's output function over `key` and `value`.
CGX_INLINE uint64_t fold(uint64_t key, uint64_t value) {
  uint64_t x = key + (value + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

CGX_INLINE uint64_t layer_key(uint64_t seed, uint64_t number) {
  return fold(fold(0, seed), number);
}

// `position` is that of the segment's first value within its layer.
CGX_INLINE uint32_t segment_key(uint64_t layer, uint64_t use, int rank, Stage stage,
                                int64_t position) {
  const uint64_t sender = static_cast<uint64_t>(rank) * 2 + static_cast<uint64_t>(stage);
  return static_cast<uint32_t>(
      fold(fold(fold(layer, use), sender), static_cast<uint64_t>(position)));
}

// MurmurHash3's finalizer over `key` and `index`.
CGX_INLINE uint32_t random_word(uint32_t key, int index) {
  uint32_t x = key + static_cast<uint32_t>(index) * 0x9e3779b9u;
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

}  // namespace cgx
