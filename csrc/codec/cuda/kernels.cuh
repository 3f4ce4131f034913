// The passes, with one thread block per segment and one trip through memory.
// There is no launch syntax here, so that the tests can run this same source on a CPU.
#pragma once

#include <type_traits>

#include "codec/cuda/feedback.cuh"
#include "codec/cuda/hadamard_kernel.cuh"
#include "codec/cuda/maxmin_kernel.cuh"
#include "codec/cuda/rows.cuh"

namespace cgx::cuda {

__shared__ ValueRange warp_ranges[kThreads / kWarp];

CGX_DEVICE ValueRange no_range() { return {infinity(), -infinity()}; }

// The extremes of the first `count` values, without NaN. Has a barrier.
CGX_DEVICE ValueRange find_range(const Tile<float>& x, int count) {
  ValueRange range = no_range();
#pragma unroll
  for (int r = 0; r < kTile; ++r) {
    if (is_before(r, count)) range = join(range, {x[r], x[r]});
  }
  range = join_lanes<kWarp>(range);
  if (lane_index() == 0) warp_ranges[thread_index() / kWarp] = range;
  __syncthreads();
  for (const ValueRange& other : warp_ranges) range = join(range, other);
  return {range.low + 0.f, range.high + 0.f};
}

// Stages a tile whose registers past the coded values are zero, and writes the bytes to `out`.
// No thread may still be reading the staged bytes. Overwrites `x`.
template <DType kType, bool kFeedback>
CGX_DEVICE void encode_tile(const Batch& batch, const Segment& segment, uint32_t key,
                            Tile<float>& x, uint8_t* out) {
  const Layout& layout = segment.run->layout;
  if (layout.row_width != 0) note_nonzero(x);
  if constexpr (kFeedback) {
    __syncthreads();
    write_flags(segment);
    __syncthreads();
    add_residuals(batch, segment, x);
  }
  if constexpr (kType == DType::kFloat16) {
    const ValueRange range = find_range(x, layout.coded);
    if (thread_index() == 0) memcpy(staged(layout.range_at), &range, sizeof range);
  }
  if (layout.coding.codec == Codec::kHadamard) {
    encode_hadamard(layout, key, x);
  } else {
    encode_maxmin(layout, key, x);
  }
  if constexpr (!kFeedback) write_flags(segment);
  __syncthreads();
  copy_bytes(out, staged_vectors, layout.tail_at);
}

// Gives `take` each register's number and value, which can be anything past the coded values.
// Returns a bound for store_tile.
template <class Take>
CGX_DEVICE float decode_staged(const Segment& segment, uint32_t key, Take take) {
  const Layout& layout = segment.run->layout;
  const uint32_t zeros = read_flags(segment);
  return layout.coding.codec == Codec::kHadamard ? decode_hadamard(layout, key, zeros, take)
                                                 : decode_maxmin(layout, zeros, take);
}

// No thread may still be reading the staged bytes.
CGX_DEVICE void stage(const Layout& layout, const uint8_t* in) {
  copy_bytes(staged_vectors, in, ceil_div(layout.tail_at, 16) * 16);
  __syncthreads();
}

CGX_DEVICE bool has_tail(const Layout& layout) { return layout.coded < layout.length; }

CGX_DEVICE void write_padding(const Layout& layout, uint8_t* out) {
  if (layout.padding_at + thread_index() < layout.bytes)
    out[layout.padding_at + thread_index()] = 0;
}

// A value of the exact tail, which can lie at any address.
template <DType kType>
CGX_DEVICE float load_exact(const void* tail, int index) {
  using Bits = std::conditional_t<kType == DType::kFloat32, uint32_t, uint16_t>;
  const char* at = static_cast<const char*>(tail) + index * sizeof(Bits);
  Bits bits;
  if (reinterpret_cast<uintptr_t>(at) % sizeof(Bits) == 0) {
    bits = *reinterpret_cast<const Bits*>(at);
  } else {
    memcpy(&bits, at, sizeof bits);
  }
  return widen(kType, bits);
}

template <DType kType>
CGX_DEVICE void store_exact(void* tail, int index, float x) {
  using Bits = std::conditional_t<kType == DType::kFloat32, uint32_t, uint16_t>;
  char* at = static_cast<char*>(tail) + index * sizeof(Bits);
  const Bits bits = static_cast<Bits>(narrow(kType, x, infinity()));
  if (reinterpret_cast<uintptr_t>(at) % sizeof(Bits) == 0) {
    *reinterpret_cast<Bits*>(at) = bits;
  } else {
    memcpy(at, &bits, sizeof bits);
  }
}

template <DType kType>
CGX_DEVICE float weighted(float term, int rank, const Batch& batch) {
  return kType == DType::kFloat16 && rank == 0 ? term * batch.sum.first_weight : term;
}

// `out` may be null.
template <DType kType>
CGX_DEVICE void reduce_tail(const Batch& batch, const Segment& segment, uint8_t* out) {
  const Layout& layout = segment.run->layout;
#pragma unroll 1
  for (int i = thread_index(); i < layout.length - layout.coded; i += kThreads) {
    float sum = -0.f;  // changes no value, not even a zero's sign
    for (int rank = 0; rank < batch.world; ++rank) {
      const void* peer = bytes_from(rank, batch, segment) + layout.tail_at;
      const float term = load_exact<kType>(rank == batch.rank ? tail_of(segment) : peer, i);
      sum += weighted<kType>(term, rank, batch);
    }
    sum /= batch.sum.divisor;
    if (out) store_exact<kType>(out + layout.tail_at, i, sum);
    store_exact<kType>(tail_of(segment), i, sum);
  }
}

// What `rank` sent as the range of its fp16 values. One warp finds this rank's own by itself.
CGX_DEVICE ValueRange range_of(int rank, const Batch& batch, const Segment& segment) {
  const Layout& layout = segment.run->layout;
  ValueRange range = no_range();
  if (rank != batch.rank) {
    memcpy(&range, bytes_from(rank, batch, segment) + layout.range_at, sizeof range);
    return range;
  }
#pragma unroll 4
  for (int i = lane_index(); i < layout.coded; i += kWarp) {
    const float x = widen(DType::kFloat16, reinterpret_cast<const uint16_t*>(segment.data)[i]);
    range = join(range, {x, x});
  }
  return join_lanes<kWarp>(range);
}

CGX_DEVICE ValueRange find_bound(const Batch& batch, const Segment& segment) {
  ValueRange bound{0.f, 0.f};
#pragma unroll 1
  for (int rank = 0; rank < batch.world; ++rank) {
    const ValueRange range = range_of(rank, batch, segment);
    bound = {bound.low + weighted<DType::kFloat16>(range.low, rank, batch),
             bound.high + weighted<DType::kFloat16>(range.high, rank, batch)};
  }
  return bound;
}

CGX_DEVICE void clamp_to_bound(const Batch& batch, const Segment& segment, Tile<float>& sum) {
  const ValueRange bound = find_bound(batch, segment);
  const ValueRange limits{bound.low / batch.sum.divisor, bound.high / batch.sum.divisor};
#pragma unroll
  for (int r = 0; r < kTile; ++r) sum[r] = clamp_to(sum[r], limits);
}

// See overflow_limits. Sums this large are rare, so the ranges are gathered only once one shows.
CGX_DEVICE void mark_overflows(const Batch& batch, const Segment& segment, Tile<float>& sum) {
  float largest = 0.f;
#pragma unroll
  for (int r = 0; r < kTile; ++r) largest = fmaxf(largest, fabsf(sum[r]));
  if (!__any_sync(kAllLanes, largest >= kFloat16Overflow)) return;
  const ValueRange limits = overflow_limits(find_bound(batch, segment), batch.sum.divisor);
#pragma unroll
  for (int r = 0; r < kTile; ++r) sum[r] = mark_overflow(sum[r], limits);
}

// Adds the ranks' values in their order. Has barriers.
template <DType kType>
CGX_DEVICE void sum_ranks(const Batch& batch, const Segment& segment, Tile<float>& sum) {
  const Layout& layout = segment.run->layout;
  // The first two terms commute, so ranks 0 and 1 both start with their own values. Those loads are
  // then in flight while a peer's bytes are decoded.
  const bool own_first = batch.rank < 2;
  if (own_first) {
    load_tile<kType>(segment.data, layout.coded, Into{sum});
  } else {
#pragma unroll
    for (int r = 0; r < kTile; ++r) sum[r] = -0.f;
  }
#pragma unroll 1
  for (int rank = 0; rank < batch.world; ++rank) {
    const auto add = [&](int r, float term) { sum[r] += weighted<kType>(term, rank, batch); };
    if (rank != batch.rank) {
      stage(layout, bytes_from(rank, batch, segment));
      decode_staged(segment, scatter_key(batch, segment, rank), add);
      __syncthreads();
    } else if (!own_first) {
      load_tile<kType>(segment.data, layout.coded, add);
    }
  }
}

// Turns the sum into what encode_tile takes.
template <DType kType>
CGX_DEVICE void finish_sum(const Batch& batch, const Segment& segment, Tile<float>& sum) {
  const Layout& layout = segment.run->layout;
  const float divisor = batch.sum.divisor, inverse = 1.f / divisor;
  if (is_power_of_two(divisor)) {
#pragma unroll
    for (int r = 0; r < kTile; ++r) sum[r] *= inverse;
  } else {
#pragma unroll
    for (int r = 0; r < kTile; ++r) sum[r] /= divisor;
  }
  if ((own_block() + 1) * kBlock > layout.coded) {
#pragma unroll
    for (int r = 0; r < kTile; ++r) sum[r] = is_before(r, layout.coded) ? sum[r] : 0.f;
  }
  if (kType == DType::kFloat16 && batch.sum.overflow == Overflow::kMark)
    mark_overflows(batch, segment, sum);
}

// The second bound is blocks per multiprocessor: the most that leave enough registers.
template <DType kType, bool kFeedback>
__global__ void __launch_bounds__(kThreads, kFeedback ? 2 : 4) encode(const Batch batch) {
  const Segment segment = find_segment(batch, static_cast<int>(blockIdx.x));
  const Layout& layout = segment.run->layout;
  uint8_t* out = batch.outbox + segment.wire_offset;
  if (layout.coded > 0) {
    Tile<float> x;
    load_tile<kType>(segment.data, layout.coded, Into{x});
    const uint32_t key = scatter_key(batch, segment, batch.rank);
    encode_tile<kType, kFeedback>(batch, segment, key, x, out);
    if constexpr (kFeedback) {
      decode_staged(segment, key, Into{x});
      keep_residuals(batch, segment, x);
    }
  }
  if constexpr (kFeedback) clear_tail_residuals(batch, segment);
  if (has_tail(layout))
    copy_bytes(out + layout.tail_at, tail_of(segment), layout.padding_at - layout.tail_at);
  write_padding(layout, out);
}

template <DType kType, bool kFeedback>
__global__ void __launch_bounds__(kThreads, kFeedback ? 2 : 3) reduce(const Batch batch) {
  const Segment segment = find_segment(batch, static_cast<int>(blockIdx.x));
  const Layout& layout = segment.run->layout;
  uint8_t* out = batch.outbox + segment.wire_offset;
  if (layout.coded > 0) {
    Tile<float> x;
    sum_ranks<kType>(batch, segment, x);
    finish_sum<kType>(batch, segment, x);
    const uint32_t key = gather_key(batch, segment);
    encode_tile<kType, kFeedback>(batch, segment, key, x, out);
    const float bound = decode_staged(segment, key, Into{x});
    if constexpr (kFeedback) keep_residuals(batch, segment, x);
    store_tile<kType>(x, bound, layout.coded, segment.data);
  }
  if constexpr (kFeedback) clear_tail_residuals(batch, segment);
  if (has_tail(layout)) reduce_tail<kType>(batch, segment, out);
  write_padding(layout, out);
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 2) sum(const Batch batch) {
  const Segment segment = find_segment(batch, static_cast<int>(blockIdx.x));
  const Layout& layout = segment.run->layout;
  if (layout.coded > 0) {
    Tile<float> x;
    sum_ranks<kType>(batch, segment, x);
    finish_sum<kType>(batch, segment, x);
    if constexpr (kType == DType::kFloat16) {
      if (batch.sum.overflow == Overflow::kClamp) clamp_to_bound(batch, segment, x);
      __syncthreads();  // range_of reads the whole segment
    }
#pragma unroll
    for (int r = 0; r < kTile; ++r) x[r] = finite_or_nan(x[r]);
    store_tile<kType>(x, infinity(), layout.coded, segment.data);
  }
  if (has_tail(layout)) reduce_tail<kType>(batch, segment, nullptr);
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 4) decode(const Batch batch) {
  const Segment segment = find_segment(batch, static_cast<int>(blockIdx.x));
  const Layout& layout = segment.run->layout;
  const uint8_t* in = batch.inbox + segment.wire_offset;
  if (layout.coded > 0) {
    Tile<float> x;
    stage(layout, in);
    const uint32_t key = gather_key(batch, segment);
    const float bound = decode_staged(segment, key, Into{x});
    store_tile<kType>(x, bound, layout.coded, segment.data);
  }
  if (has_tail(layout))
    copy_bytes(tail_of(segment), in + layout.tail_at, layout.padding_at - layout.tail_at);
}

using Kernel = void(Batch);

template <DType kType>
Kernel* kernel_for(Pass pass, bool feedback) {
  if (pass == Pass::kEncode) return feedback ? encode<kType, true> : encode<kType, false>;
  if (pass == Pass::kReduce) return feedback ? reduce<kType, true> : reduce<kType, false>;
  return pass == Pass::kSum ? sum<kType> : decode<kType>;
}

inline Kernel* kernel_for(Pass pass, DType dtype, bool feedback) {
  if (dtype == DType::kFloat32) return kernel_for<DType::kFloat32>(pass, feedback);
  if (dtype == DType::kFloat16) return kernel_for<DType::kFloat16>(pass, feedback);
  return kernel_for<DType::kBFloat16>(pass, feedback);
}

inline Kernel* kernel_for(Pass pass, const Batch& batch) {
  return kernel_for(pass, batch.dtype, batch.feedback.old_residuals != nullptr);
}

}  // namespace cgx::cuda
