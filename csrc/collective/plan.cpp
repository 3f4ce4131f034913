#include "collective/plan.h"

#include <algorithm>
#include <climits>
#include <deque>
#include <set>
#include <stdexcept>
#include <string>

namespace cgx {
namespace {

// Each owner's runs, in buffer order.
using Shares = std::vector<std::deque<Run>>;

// Appends a span to the buffer.
void deal(const Span& span, Plan& plan, Shares& shares) {
  if (span.length < 0) {
    throw std::invalid_argument("a span cannot have " + std::to_string(span.length) + " values");
  }
  if (span.owner >= plan.world) {
    throw std::invalid_argument("the group has no rank " + std::to_string(span.owner));
  }
  const int64_t owners = span.owner < 0 ? plan.world : 1;
  const int64_t length = segment_length(span.coding);
  const int64_t whole = span.length / length;
  const auto add = [&](int64_t first, int64_t count, int64_t values) {
    Run run{};
    run.layout = make_layout(span.coding, plan.dtype, static_cast<int>(values), span.row_width);
    run.position = first * length;
    run.offset = plan.length + run.position;
    run.stride = length * owners;
    run.key = layer_key(span.seed, span.number);
    run.uses = span.uses;
    run.count = static_cast<int>(count);
    run.owner = std::max(span.owner, 0) + static_cast<int>((span.number % owners + first) % owners);
    shares[run.owner].push_back(run);

    const int gathers = plan.collective == Collective::kAllReduce ? plan.world - 1 : 0;
    const int64_t copies = run.owner == plan.rank ? gathers : 1;
    plan.span_bytes.back() += count * run.layout.bytes;
    plan.bytes_sent += copies * count * run.layout.bytes;
    plan.bytes_uncompressed += copies * count * values * size_of(plan.dtype);
  };
  plan.span_bytes.push_back(0);
  for (int64_t first = 0; first < std::min(whole, owners); ++first) {
    add(first, ceil_div(whole - first, owners), length);
  }
  if (span.length % length != 0) add(whole, 1, span.length % length);
  plan.length += span.length;
}

std::string describe(const Coding& coding) {
  if (coding.codec == Codec::kExact) return "exact";
  const std::string bits = " at " + std::to_string(coding.bits) + " bits";
  if (coding.codec == Codec::kHadamard) return "hadamard" + bits;
  return (coding.stochastic ? "stochastic maxmin" : "maxmin") + bits + " in buckets of " +
         std::to_string(coding.bucket_size);
}

void summarize(const std::vector<Span>& spans, Plan& plan) {
  std::set<std::string> codings;
  for (const Span& span : spans) {
    const Coding& c = span.coding;
    const int64_t flags = c.stochastic + 2 * c.exact_tail + 4 * c.contracts + 8 * int(c.codec);
    for (const int64_t value : std::initializer_list<int64_t>{
             span.length, span.row_width, span.owner, flags, c.bits, c.bucket_size}) {
      plan.digest = fold(plan.digest, static_cast<uint64_t>(value));
    }
    plan.digest = fold(fold(fold(plan.digest, span.seed), span.number), span.uses);
    codings.insert(describe(c));
  }
  if (codings.size() > 1) codings.erase("exact");
  for (const std::string& coding : codings) plan.summary += coding + ", ";
  if (!spans.empty()) plan.summary += "seed " + std::to_string(spans[0].seed);
}

// Sets the lag and returns the most bytes that an owner's share of a piece may have.
int64_t fit_pipeline(const Shares& shares, const Topology& topology, Plan& plan) {
  int64_t largest = 0;
  for (const auto& share : shares) {
    for (const Run& run : share) largest = std::max<int64_t>(largest, run.layout.bytes);
  }
  const int64_t slots_per_piece = int64_t{Plan::kAreas} * plan.world;
  for (plan.lag = topology.pipelining.lag; plan.lag >= 0; --plan.lag) {
    const int64_t room = topology.scratch_cap / ((plan.lag + 1) * slots_per_piece);
    if (room >= largest) return std::clamp(topology.pipelining.message_bytes, largest, room);
  }
  throw std::invalid_argument(
      "CGX_FUSION_BUFFER_SIZE_MB=" + std::to_string(topology.scratch_cap >> 20) +
      " is too little scratch memory for " + std::to_string(plan.world) +
      " ranks: set it to at least " +
      std::to_string(ceil_div<int64_t>(largest * slots_per_piece, 1 << 20)));
}

// Moves up to `room` bytes of segments from the front of `share` to the plan. Returns their size.
int take(std::deque<Run>& share, int64_t room, Plan& plan, RunRange& range) {
  int bytes = 0;
  while (!share.empty() && share.front().layout.bytes <= room - bytes) {
    Run& rest = share.front();
    Run run = rest;
    run.count = static_cast<int>(std::min<int64_t>(rest.count, (room - bytes) / rest.layout.bytes));
    run.wire_offset = bytes;
    run.first = range.segments;
    plan.runs.push_back(run);
    ++range.count;
    range.segments += run.count;
    bytes += run.count * run.layout.bytes;

    rest.offset += run.count * rest.stride;
    rest.position += run.count * rest.stride;
    rest.count -= run.count;
    if (rest.count == 0) share.pop_front();
  }
  return bytes;
}

}  // namespace

Plan make_plan(const std::vector<Span>& spans, DType dtype, const Topology& topology,
               Collective collective) {
  Plan plan{};
  plan.collective = collective;
  plan.dtype = dtype;
  plan.rank = topology.rank;
  plan.world = topology.world;
  Shares shares(plan.world);
  for (const Span& span : spans) deal(span, plan, shares);
  if (plan.world == 1) return plan;
  summarize(spans, plan);

  const int64_t room = fit_pipeline(shares, topology, plan);
  while (std::any_of(shares.begin(), shares.end(), [](auto& share) { return !share.empty(); })) {
    Piece& piece = plan.pieces.emplace_back();
    piece.bytes.resize(plan.world);
    piece.own.begin = static_cast<int>(plan.runs.size());
    piece.bytes[plan.rank] = take(shares[plan.rank], room, plan, piece.own);
    piece.others.begin = static_cast<int>(plan.runs.size());
    for (int owner = 0; owner < plan.world; ++owner) {
      if (owner != plan.rank) piece.bytes[owner] = take(shares[owner], room, plan, piece.others);
      plan.slot_bytes = std::max<int64_t>(plan.slot_bytes, piece.bytes[owner]);
    }
  }
  plan.lag = std::clamp(static_cast<int>(plan.pieces.size()) - 1, 0, plan.lag);
  return plan;
}

Plan make_single_owner_plan(const Span& span, DType dtype, int rank, int world, int owner) {
  Plan plan{};
  plan.dtype = dtype;
  plan.world = 1;
  Shares shares(1);
  deal(span, plan, shares);
  Piece& piece = plan.pieces.emplace_back();
  plan.slot_bytes = take(shares[0], INT_MAX, plan, piece.own);
  if (!shares[0].empty()) throw std::invalid_argument("one piece holds at most 2 GiB");
  for (Run& run : plan.runs) run.owner = owner;
  plan.rank = rank;
  plan.world = world;
  return plan;
}

}  // namespace cgx
