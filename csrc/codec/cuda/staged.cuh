// A segment's bytes before its exact tail, in shared memory. The parts of a segment are small and
// unaligned, so they are put together here and cross to global memory 16 bytes at a time.
#pragma once

#include "codec/cuda/tile.cuh"
#include "codec/maxmin.h"

namespace cgx::cuda {

constexpr int kMaxBuckets = kMaxSegment / kMinBucket;
// 8-bit codes, the smallest buckets, a range, and a flag for every value.
constexpr int kMaxStagedBytes = kMaxSegment + kMaxBuckets * sizeof(maxmin::Header) +
                                sizeof(ValueRange) + kMaxSegment / 8 + kWireAlignment;

__shared__ uint4 staged_vectors[kMaxStagedBytes / 16];

template <class T = uint8_t>
CGX_DEVICE T* staged(int offset) {
  return reinterpret_cast<T*>(reinterpret_cast<uint8_t*>(staged_vectors) + offset);
}

// All threads copy together. The two sides may have any alignment.
CGX_DEVICE void copy_bytes(void* to, const void* from, int count) {
  const bool aligned =
      (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16 == 0;
  const int vectors = aligned ? count / 16 : 0;
#pragma unroll 2
  for (int i = thread_index(); i < vectors; i += kThreads) {
    static_cast<uint4*>(to)[i] = static_cast<const uint4*>(from)[i];
  }
#pragma unroll 1
  for (int i = 16 * vectors + thread_index(); i < count; i += kThreads) {
    static_cast<uint8_t*>(to)[i] = static_cast<const uint8_t*>(from)[i];
  }
}

// Which of a packed block's 16 lanes holds this thread's registers 8 * chunk and up.
CGX_DEVICE int packed_lane(int chunk) { return own_bit4() * 8 + chunk * 2 + own_bit2(); }

// Writes this thread's share of a packed block at `offset`. `width` is 1 to 8.
CGX_DEVICE void pack(const Tile<uint32_t>& codes, int width, int offset) {
  const uint32_t radix = 1u << width;
  const auto four = [&](int r) {
    return codes[r] + radix * (codes[r + 1] + radix * (codes[r + 2] + radix * codes[r + 3]));
  };
#pragma unroll
  for (int chunk = 0; chunk < 4; ++chunk) {
    const uint64_t bits = four(8 * chunk) | uint64_t{four(8 * chunk + 4)} << 4 * width;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      if (word >= width / 2) break;
      staged<uint16_t>(offset)[16 * word + packed_lane(chunk)] =
          static_cast<uint16_t>(bits >> 16 * word);
    }
    if (width % 2) {
      staged(offset)[kPlaneBytes * (width - 1) + packed_lane(chunk)] =
          static_cast<uint8_t>(bits >> 8 * (width - 1));
    }
  }
}

// `width` is 0 to 8.
CGX_DEVICE void unpack(int offset, int width, Tile<uint32_t>& codes) {
#pragma unroll
  for (int chunk = 0; chunk < 4; ++chunk) {
    uint64_t bits = 0;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      if (word >= width / 2) break;
      bits |= uint64_t{staged<uint16_t>(offset)[16 * word + packed_lane(chunk)]} << 16 * word;
    }
    if (width % 2) {
      bits |= uint64_t{staged(offset)[kPlaneBytes * (width - 1) + packed_lane(chunk)]}
              << 8 * (width - 1);
    }
    const uint32_t fours[2] = {static_cast<uint32_t>(bits),
                               static_cast<uint32_t>(bits >> 4 * width)};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      codes[8 * chunk + i] = fours[i / 4] >> i % 4 * width & ((1u << width) - 1);
  }
}

}  // namespace cgx::cuda
