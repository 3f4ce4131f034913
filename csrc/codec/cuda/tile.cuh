// A segment in the registers of one thread block, and its way from and to the tensor.
//
// Four threads share a block of 128 values. Of the bits 6 to 0 of a value's index there, 4 and 2
// choose the thread and the others its register. So a thread holds whole lanes of the packed form
// (bits 3, 1 and 0), five of the transform's seven stages need no shuffle, and neighbours' 16-byte
// accesses fill whole 32-byte sectors.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "codec/cuda/warp.cuh"
#include "codec/format.h"

namespace cgx::cuda {

constexpr int kTile = 32;
constexpr int kQuad = kBlock / kTile;
constexpr int kThreads = kMaxSegment / kTile;

template <class T>
using Tile = T[kTile];

// A tile of 16-bit integers, which halves the work on them. Bit 3 of the index chooses the half.
constexpr int kPairs = kTile / 2;
using Pairs = uint32_t[kPairs];

// The tile's register for the low (0) or high (1) half of a pair.
CGX_DEVICE int register_of(int pair, int half) { return pair / 4 * 8 + half * 4 + pair % 4; }
CGX_DEVICE int pair_of(int r) { return r / 8 * 4 + r % 4; }
CGX_DEVICE int half_of(int r) { return r / 4 % 2; }

// Adding this to a float under 2^22 rounds it, and leaves the integer in the low bits. That and its
// reverse run at the full rate, which the conversion instructions do not.
constexpr float kRounder = 0x1.8p23f;
constexpr uint32_t kRounderBits = 0x4b400000;

CGX_DEVICE int own_block() { return static_cast<int>(threadIdx.x / kQuad); }
CGX_DEVICE int quad_lane() { return static_cast<int>(threadIdx.x % kQuad); }
CGX_DEVICE int own_bit2() { return thread_index() & 1; }
CGX_DEVICE int own_bit4() { return thread_index() >> 1 & 1; }
CGX_DEVICE bool leads_block() { return quad_lane() == 0; }

// For work that one warp does for all. It changes with the segment, so that the work does not
// always fall to the same scheduler.
CGX_DEVICE bool is_chosen_warp() { return threadIdx.x / kWarp == blockIdx.x % (kThreads / kWarp); }

// How far the value in register `r` lies past the one in register 0.
CGX_DEVICE int distance_of(int r) { return r / 8 * 32 + (r & 4) * 2 + r % 4; }

// The index in the segment of this thread's register `r`.
CGX_DEVICE int index_of(int r) {
  return own_block() * kBlock + own_bit4() * 16 + own_bit2() * 4 + distance_of(r);
}

// In this form, the compiler is not tempted to keep 32 indices in registers.
CGX_DEVICE bool is_before(int r, int count) { return distance_of(r) < count - index_of(0); }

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
  return own_block() * kBlock + chunk * 32 + quad_lane() * 8;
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

// Gives `take` each register's number and value, which is zero past `count`.
//
// Decoding hands its values over in the same way, so that a sum needs no second tile of registers.
template <DType kType, class Take>
CGX_DEVICE void load_tile(const char* data, int count, Take take) {
  const bool vectors = moves_as_vectors(data, count);
  if constexpr (kType == DType::kFloat32) {
    const float* values = reinterpret_cast<const float*>(data) + index_of(0);
    if (vectors) {
#pragma unroll
      for (int r = 0; r < kTile; r += 4) {
        const float4 v = *reinterpret_cast<const float4*>(values + distance_of(r));
        take(r, v.x), take(r + 1, v.y), take(r + 2, v.z), take(r + 3, v.w);
      }
    } else {
#pragma unroll
      for (int r = 0; r < kTile; ++r) take(r, is_before(r, count) ? values[distance_of(r)] : 0.f);
    }
  } else {
    const uint16_t* values = reinterpret_cast<const uint16_t*>(data) + chunk_index(0);
    const int left = count - chunk_index(0);
    const auto two = [&](int i) {
      return (i < left ? values[i] : 0u) | (i + 1 < left ? values[i + 1] : 0u) << 16;
    };
    uint4 chunks[4];
    if (vectors) {
#pragma unroll
      for (int c = 0; c < 4; ++c) chunks[c] = *reinterpret_cast<const uint4*>(values + 32 * c);
    } else {
#pragma unroll
      for (int c = 0; c < 4; ++c)
        chunks[c] = {two(32 * c), two(32 * c + 2), two(32 * c + 4), two(32 * c + 6)};
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const uint4 v = trade_with_neighbour(chunks[c]);
      const uint32_t twos[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) take(8 * c + i, widen(kType, twos[i / 2] >> i % 2 * 16));
    }
  }
}

// The `take` that just fills a tile.
struct Into {
  Tile<float>& x;
  __device__ void operator()(int r, float value) const { x[r] = value; }
};

// Two values that need no clamping, as one word of a 16-bit type.
template <DType kType>
CGX_DEVICE uint32_t round_two(float low, float high) {
  if constexpr (kType == DType::kFloat16) {
    const __half2_raw two = __floats2half2_rn(low, high);
    return two.x | uint32_t{two.y} << 16;
  } else {
    const __nv_bfloat162_raw two = __floats2bfloat162_rn(low, high);
    return two.x | uint32_t{two.y} << 16;
  }
}

CGX_DEVICE void store_floats(const Tile<float>& x, int count, char* data) {
  float* values = reinterpret_cast<float*>(data) + index_of(0);
  if (moves_as_vectors(data, count)) {
#pragma unroll
    for (int r = 0; r < kTile; r += 4) {
      *reinterpret_cast<float4*>(values + distance_of(r)) =
          float4{x[r], x[r + 1], x[r + 2], x[r + 3]};
    }
  } else {
#pragma unroll
    for (int r = 0; r < kTile; ++r) {
      if (is_before(r, count)) values[distance_of(r)] = x[r];
    }
  }
}

// Word i holds registers 2 * i and 2 * i + 1.
CGX_DEVICE void store_16_bits(const uint32_t (&words)[kTile / 2], int count, char* data) {
  uint16_t* values = reinterpret_cast<uint16_t*>(data);
  uint4 chunks[4];
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const uint32_t* own = words + 4 * c;
    chunks[c] = trade_with_neighbour(uint4{own[0], own[1], own[2], own[3]});
  }
  if (moves_as_vectors(data, count)) {
#pragma unroll
    for (int c = 0; c < 4; ++c) *reinterpret_cast<uint4*>(values + chunk_index(c)) = chunks[c];
    return;
  }
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const uint32_t twos[4] = {chunks[c].x, chunks[c].y, chunks[c].z, chunks[c].w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (chunk_index(c) + i < count)
        values[chunk_index(c) + i] = static_cast<uint16_t>(twos[i / 2] >> i % 2 * 16);
    }
  }
}

// Stores the registers before `count`, clamped to the type's largest value. `bound` is NaN or at
// least their magnitudes, and mostly shows that none needs a look. Overwrites `x`.
template <DType kType>
CGX_DEVICE void store_tile(Tile<float>& x, float bound, int count, char* data) {
  const bool in_range = bound <= largest_value(kType);
  const auto clamped = [&](int r) { return narrow(kType, x[r], largest_value(kType)); };
  if constexpr (kType == DType::kFloat32) {
    if (!in_range) {
#pragma unroll
      for (int r = 0; r < kTile; ++r) x[r] = bit_cast<float>(clamped(r));
    }
    store_floats(x, count, data);
  } else {
    uint32_t words[kTile / 2];
    if (in_range) {
#pragma unroll
      for (int r = 0; r < kTile; r += 2) words[r / 2] = round_two<kType>(x[r], x[r + 1]);
    } else {
#pragma unroll
      for (int r = 0; r < kTile; r += 2) words[r / 2] = clamped(r) | clamped(r + 1) << 16;
    }
    store_16_bits(words, count, data);
  }
}

}  // namespace cgx::cuda
