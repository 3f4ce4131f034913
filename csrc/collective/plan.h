// How one buffer is cut into segments, dealt to owners and grouped into pipeline pieces.
#pragma once

#include <string>
#include <vector>

#include "codec/coder.h"

namespace cgx {

// One layer of a flat buffer. Spans follow one another without gaps.
//
// A segment's owner and random bits depend on its layer and its position there, never on where
// the layer lies in the buffer. So results stay the same when DDP rebuilds its buckets.
struct Span {
  int64_t length = 0;
  int64_t row_width = 0;  // rows that are zero on every rank stay zero; 0 for no rows
  Coding coding;
  uint64_t seed = 0;
  uint64_t number = 0;  // its first segment belongs to rank number % world
  uint64_t uses = 0;    // how often it was reduced before, less the call's round
  int owner = -1;       // the rank that owns all of it, or -1 to deal its segments
};

enum class Collective {
  kAllReduce,
  // Each owner gets its own segments' result, after one quantization. The rest is left as it was.
  kReduceScatter,
};

// What a transport does best with, where the scratch cap allows it.
struct Pipelining {
  int64_t message_bytes;
  int lag;  // see Plan
};

struct Topology {
  int rank;
  int world;
  int64_t scratch_cap;
  Pipelining pipelining;
};

struct RunRange {
  int begin = 0;
  int count = 0;
  int segments = 0;
};

struct Piece {
  RunRange own, others;
  std::vector<int> bytes;  // of each owner's share
};

// Every rank derives the same pieces from the same spans, so no size is ever negotiated.
struct Plan {
  Collective collective = Collective::kAllReduce;
  DType dtype;
  int64_t length = 0;
  int rank;
  int world;
  std::vector<Run> runs;
  std::vector<Piece> pieces;
  int64_t slot_bytes = 0;  // the largest share
  int lag = 0;             // how many pieces each stage of the pipeline trails the one before

  // For comparing ranks' plans: a hash of the spans, and their codings in words.
  uint64_t digest = 0;
  std::string summary;

  std::vector<int64_t> span_bytes;  // each span's size on the wire
  int64_t bytes_sent = 0;           // by this rank, in one call
  int64_t bytes_uncompressed = 0;   // the same, had it sent the values as they are

  // Each piece in flight has three areas of one slot per rank.
  static constexpr int kAreas = 3;
  int64_t area_bytes() const { return world * slot_bytes; }
  int64_t scratch_bytes() const { return (lag + 1) * kAreas * area_bytes(); }
};

// Throws std::invalid_argument for a bad span, or a cap too small for this many ranks.
Plan make_plan(const std::vector<Span>& spans, DType dtype, const Topology& topology,
               Collective collective = Collective::kAllReduce);

// One layer as a single piece that `owner` reduces alone.
Plan make_single_owner_plan(const Span& span, DType dtype, int rank, int world, int owner);

}  // namespace cgx
