// A segment in the registers of one thread block, and its way from and to the tensor.
//
// Four threads share a block of 128 values. Of the bits 6 to 0 of a value's index there, 4 and 2
// choose the thread and the others its register. So a thread holds whole lanes of the packed form
// (bits 3, 1 and 0), five of the transform's seven stages need no shuffle, and neighbours' 16-byte
// accesses fill whole 32-byte sectors.
#pragma once

#include <cuda_fp16.h>

#include "codec/cuda/warp.cuh"
#include "codec/format.h"

namespace cgx::cuda {

constexpr int kTile = 32;
constexpr int kQuad = kBlock / kTile;
constexpr int kThreads = kMaxSegment / kTile;

template <class T>
using Tile = T[kTile];

CGX_DEVICE int own_block() { return thread_index() / kQuad; }
CGX_DEVICE int own_bit2() { return thread_index() & 1; }
CGX_DEVICE int own_bit4() { return thread_index() >> 1 & 1; }
CGX_DEVICE bool leads_block() { return thread_index() % kQuad == 0; }

// The index in the segment of this thread's register `r`.
CGX_DEVICE int index_of(int r) {
  return own_block() * kBlock + own_bit4() * 16 + own_bit2() * 4 +
         (r / 8 * 32 + (r & 4) * 2 + r % 4);
}

// Whether this thread's block is whole and can be moved 16 bytes at a time.
CGX_DEVICE bool moves_as_vectors(const void* data, int count) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 && (own_block() + 1) * kBlock <= count;
}

// A 16-byte access to 16-bit values covers both values of bit 2, so there the thread's bit selects
// bit 3. This trades one for the other, in either direction.
CGX_DEVICE uint4 trade_with_neighbour(uint4 v) {
  const bool odd = own_bit2();
  const uint32_t a = from_lane_xor(odd ? v.x : v.z, 1), b = from_lane_xor(odd ? v.y : v.w, 1);
  return odd ? uint4{a, b, v.z, v.w} : uint4{v.x, v.y, a, b};
}

// Where the 16-bit values that are traded for registers 8 * chunk and up begin.
CGX_DEVICE int chunk_index(int chunk) {
  return own_block() * kBlock + chunk * 32 + thread_index() % kQuad * 8;
}

CGX_DEVICE float widen(DType dtype, uint32_t bits) {
  const auto low = static_cast<uint16_t>(bits);
  if (dtype == DType::kFloat32) return bit_cast<float>(bits);
  return dtype == DType::kFloat16 ? __half2float(__ushort_as_half(low)) : from_bfloat16(low);
}

// Clamps to ±limit and rounds to nearest. NaN is chosen as an integer, because a GPU replaces the
// payload of any NaN that passes through arithmetic.
CGX_DEVICE uint32_t narrow(DType dtype, float x, float limit) {
  const float clamped = fminf(fmaxf(x, -limit), limit);
  if (dtype == DType::kFloat32) return x == x ? bit_cast<uint32_t>(clamped) : 0x7fc00000u;
  if (dtype == DType::kFloat16)
    return x == x ? __half_as_ushort(__float2half_rn(clamped)) : 0x7e00u;
  return x == x ? to_bfloat16(clamped) : 0x7fc0u;
}

// Registers past `count` become zero.
template <DType kType>
CGX_DEVICE void load_tile(const char* data, int count, Tile<float>& x) {
  const bool vectors = moves_as_vectors(data, count);
  if constexpr (kType == DType::kFloat32) {
    const float* values = reinterpret_cast<const float*>(data);
    if (vectors) {
#pragma unroll
      for (int r = 0; r < kTile; r += 4) {
        const float4 v = *reinterpret_cast<const float4*>(values + index_of(r));
        x[r] = v.x, x[r + 1] = v.y, x[r + 2] = v.z, x[r + 3] = v.w;
      }
    } else {
#pragma unroll
      for (int r = 0; r < kTile; ++r) x[r] = index_of(r) < count ? values[index_of(r)] : 0.f;
    }
  } else {
    const uint16_t* values = reinterpret_cast<const uint16_t*>(data);
    const auto pair = [&](int i) {
      return (i < count ? values[i] : 0u) | (i + 1 < count ? values[i + 1] : 0u) << 16;
    };
    uint4 chunks[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const int i = chunk_index(c);
      chunks[c] = vectors ? *reinterpret_cast<const uint4*>(values + i)
                          : uint4{pair(i), pair(i + 2), pair(i + 4), pair(i + 6)};
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const uint4 v = trade_with_neighbour(chunks[c]);
      const uint32_t pairs[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) x[8 * c + i] = widen(kType, pairs[i / 2] >> i % 2 * 16);
    }
  }
}

// Stores the registers before `count`, clamped to the type's largest value.
template <DType kType>
CGX_DEVICE void store_tile(const Tile<float>& x, int count, char* data) {
  const bool vectors = moves_as_vectors(data, count);
  const auto bits = [&](int r) { return narrow(kType, x[r], largest_value(kType)); };
  if constexpr (kType == DType::kFloat32) {
    uint32_t* values = reinterpret_cast<uint32_t*>(data);
    if (vectors) {
#pragma unroll
      for (int r = 0; r < kTile; r += 4) {
        *reinterpret_cast<uint4*>(values + index_of(r)) =
            uint4{bits(r), bits(r + 1), bits(r + 2), bits(r + 3)};
      }
    } else {
#pragma unroll
      for (int r = 0; r < kTile; ++r) {
        if (index_of(r) < count) values[index_of(r)] = bits(r);
      }
    }
  } else {
    uint16_t* values = reinterpret_cast<uint16_t*>(data);
    const auto pair = [&](int r) { return bits(r) | bits(r + 1) << 16; };
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const int r = 8 * c, start = chunk_index(c);
      const uint4 v = trade_with_neighbour(uint4{pair(r), pair(r + 2), pair(r + 4), pair(r + 6)});
      if (vectors) {
        *reinterpret_cast<uint4*>(values + start) = v;
        continue;
      }
      const uint32_t pairs[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (start + i < count)
          values[start + i] = static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16);
      }
    }
  }
}

}  // namespace cgx::cuda
