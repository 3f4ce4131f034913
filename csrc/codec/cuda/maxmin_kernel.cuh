// The maxmin codec between a tile and the staged bytes. When buckets are made of whole blocks, all
// of a thread's values share one. Any other size takes the slower way, value by value.
#pragma once

#include "codec/cuda/staged.cuh"

namespace cgx::cuda {

// The extremes of each bucket, as order keys.
__shared__ int bucket_lows[kMaxBuckets];
__shared__ int bucket_highs[kMaxBuckets];

// Maps a float's bits to an integer that sorts like it, and back.
CGX_DEVICE int flip_negative(int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }
CGX_DEVICE int order_key(float x) { return flip_negative(bit_cast<int>(x)); }
CGX_DEVICE float from_order_key(int key) { return bit_cast<float>(flip_negative(key)); }

struct Buckets {
  int size;
  uint32_t reciprocal;  // dividing by it is exact for indices within a segment
  bool of_whole_blocks;
};

CGX_DEVICE Buckets buckets_of(const Layout& layout) {
  const int size = layout.coding.bucket_size;
  return {size, 0xffffffffu / size + 1, size % kBlock == 0 && layout.coded % kBlock == 0};
}

CGX_DEVICE int bucket_of(const Buckets& buckets, int index) {
  return static_cast<int>(static_cast<uint64_t>(index) * buckets.reciprocal >> 32);
}

// A NaN counts as an infinite maximum, which makes the bucket non-finite just the same.
CGX_DEVICE void note_extremes(int bucket, float low, float high, bool has_nan) {
  atomicMin(&bucket_lows[bucket], order_key(low));
  atomicMax(&bucket_highs[bucket], order_key(has_nan ? infinity() : high));
}

// Has barriers.
CGX_DEVICE void find_extremes(const Buckets& buckets, int count, const Tile<float>& x) {
  for (int bucket = thread_index(); bucket * buckets.size < count; bucket += kThreads) {
    bucket_lows[bucket] = order_key(infinity());
    bucket_highs[bucket] = order_key(-infinity());
  }
  __syncthreads();
  if (buckets.of_whole_blocks) {
    float low = x[0], high = x[0];
    bool has_nan = false;
#pragma unroll
    for (int r = 0; r < kTile; ++r) {
      low = fminf(low, x[r]);
      high = fmaxf(high, x[r]);
      has_nan |= x[r] != x[r];
    }
    low = combine_lanes<kQuad>(low, [](float a, float b) { return fminf(a, b); });
    high = combine_lanes<kQuad>(has_nan ? infinity() : high,
                                [](float a, float b) { return fmaxf(a, b); });
    if (leads_block() && index_of(0) < count)
      note_extremes(bucket_of(buckets, index_of(0)), low, high, false);
  } else {
#pragma unroll
    for (int r = 0; r < kTile; ++r) {
      if (index_of(r) < count)
        note_extremes(bucket_of(buckets, index_of(r)), x[r], x[r], x[r] != x[r]);
    }
  }
  __syncthreads();
}

// Has barriers.
CGX_DEVICE void encode_maxmin(const Layout& layout, uint32_t key, const Tile<float>& x) {
  const Coding coding = layout.coding;
  const int count = layout.coded;
  const Buckets buckets = buckets_of(layout);
  maxmin::Header* const headers = staged<maxmin::Header>(layout.headers_at);
  find_extremes(buckets, count, x);
  // From here on bucket_highs holds each bucket's steps per unit.
  for (int bucket = thread_index(); bucket * buckets.size < count; bucket += kThreads) {
    const maxmin::Grid grid =
        maxmin::make_grid(from_order_key(bucket_lows[bucket]), from_order_key(bucket_highs[bucket]),
                          false, coding.bits);
    headers[bucket] = grid.header;
    bucket_highs[bucket] = bit_cast<int>(grid.steps_per_unit);
  }
  __syncthreads();
  if (own_block() * kBlock >= count) return;

  const auto quantizer = [&](int bucket) {
    const maxmin::Grid grid{headers[bucket], bit_cast<float>(bucket_highs[bucket])};
    return maxmin::make_quantizer(grid, coding.bits, coding.stochastic, key, bucket);
  };
  const auto code = [&](const maxmin::Quantizer& q, int bucket, int r) {
    return q.steps_per_unit == 0.f ? 0
                                   : maxmin::quantize(q, x[r], index_of(r) - bucket * buckets.size);
  };
  Tile<uint32_t> codes;
  if (buckets.of_whole_blocks) {
    const int bucket = bucket_of(buckets, index_of(0));
    const maxmin::Quantizer q = quantizer(bucket);
#pragma unroll
    for (int r = 0; r < kTile; ++r) codes[r] = code(q, bucket, r);
  } else {
#pragma unroll
    for (int r = 0; r < kTile; ++r) {
      const int bucket = bucket_of(buckets, index_of(r));
      codes[r] = index_of(r) < count ? code(quantizer(bucket), bucket, r) : 0;
    }
  }
  pack(codes, coding.bits, own_block() * kPlaneBytes * coding.bits);
}

CGX_DEVICE void decode_maxmin(const Layout& layout, Tile<float>& x) {
  const Buckets buckets = buckets_of(layout);
  const int bits = layout.coding.bits, last = layout.coded - 1;
  Tile<uint32_t> codes;
  unpack(own_block() * kPlaneBytes * bits, own_block() * kBlock <= last ? bits : 0, codes);
  const auto header_at = [&](int r) {
    return staged<maxmin::Header>(layout.headers_at)[bucket_of(buckets, lesser(index_of(r), last))];
  };
  const auto value = [&](maxmin::Header header, int r) {
    return maxmin::dequantize(header, static_cast<float>(codes[r]));
  };
  if (buckets.of_whole_blocks) {
    const maxmin::Header header = header_at(0);
#pragma unroll
    for (int r = 0; r < kTile; ++r) x[r] = value(header, r);
  } else {
#pragma unroll
    for (int r = 0; r < kTile; ++r) x[r] = value(header_at(r), r);
  }
}

}  // namespace cgx::cuda
