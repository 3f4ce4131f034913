// What a collective asks of a device: three passes over a batch of segments.
#pragma once

#include "codec/format.h"
#include "codec/random.h"

namespace cgx {

// Evenly spaced segments of one layer that share a layout and an owner. On the wire they follow
// one another.
struct Run {
  Layout layout;
  int64_t offset;    // of the first value, in the tensor
  int64_t position;  // of the first value, in its layer
  int64_t stride;    // values from one segment to the next
  uint64_t key;      // see layer_key
  uint64_t uses;     // the layer's use count, less the batch's round
  int wire_offset;   // within a rank's slot
  int first;         // how many of the batch's segments come before this run
  int count;
  int owner;
};

// Error feedback. A rank quantizes each value once, as a sender or as its owner, so one residual
// per value serves both stages. Both arrays run parallel to the tensor. The old one is left as it
// is, for the caller to keep if the step turns out to have overflowed.
struct Feedback {
  const float* old_residuals = nullptr;  // null without feedback
  float* new_residuals = nullptr;
  const float* loss_scale = nullptr;  // residuals are kept without it
};

// `wanted` is a value plus its scaled residual, and `sent` what its code stands for.
CGX_INLINE float new_residual(float wanted, float sent, float inverse_scale) {
  const float residual = (wanted - sent) * inverse_scale;
  return residual - residual == 0.f ? residual : 0.f;  // an infinite one would never go away
}

// `inbox` and `outbox` each have one slot of `slot_bytes` per rank.
struct Batch {
  const Run* runs;
  int run_count;
  int segments;
  DType dtype;
  void* data;
  const uint8_t* inbox;
  uint8_t* outbox;
  int64_t slot_bytes;
  int rank;
  int world;
  int divisor;
  uint64_t round;
  Feedback feedback = {};
};

// One segment of a batch.
struct Segment {
  const Run* run;
  int64_t position;
  int64_t wire_offset;
  char* data;
};

CGX_INLINE Segment find_segment(const Batch& batch, int index) {
  int low = 0;
  for (int high = batch.run_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (batch.runs[middle].first <= index ? low : high) = middle;
  }
  const Run& run = batch.runs[low];
  const int64_t nth = index - run.first;
  const int64_t offset = (run.offset + nth * run.stride) * size_of(run.layout.dtype);
  return {&run, run.position + nth * run.stride, run.wire_offset + nth * run.layout.bytes,
          static_cast<char*>(batch.data) + offset};
}

CGX_INLINE char* tail_of(const Segment& segment) {
  return segment.data + segment.run->layout.coded * size_of(segment.run->layout.dtype);
}

// The index in the tensor of the segment's first value.
CGX_INLINE int64_t offset_of(const Segment& segment) {
  return segment.run->offset + (segment.position - segment.run->position);
}

// The segment's bytes in `rank`'s slot of the inbox or the outbox.
template <class Byte>
CGX_INLINE Byte* bytes_in(Byte* box, int rank, const Batch& batch, const Segment& segment) {
  return box + rank * batch.slot_bytes + segment.wire_offset;
}

CGX_INLINE uint32_t key_of(const Batch& batch, const Segment& segment, int sender, Stage stage) {
  return segment_key(segment.run->key, segment.run->uses + batch.round, sender, stage,
                     segment.position);
}

enum class Pass : uint8_t {
  // Codes this rank's values into the outbox slot of each segment's owner.
  kEncode,
  // For segments that this rank owns: adds the peers' inbox slots and its own values in rank
  // order, divides, codes the result into its own outbox slot, and decodes that into the tensor.
  kReduce,
  // Decodes the inbox slot of each segment's owner into the tensor.
  kDecode,
  // As kReduce, but only stores the result in the tensor, and never codes it.
  kSum,
};

class Coder {
 public:
  virtual ~Coder() = default;
  virtual void run(Pass pass, const Batch& batch) = 0;
};

}  // namespace cgx
