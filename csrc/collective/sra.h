// Scatter-reduce-allgather: an all-reduce that quantizes a value at most twice at any world size.
#pragma once

#include "collective/plan.h"
#include "transport/transport.h"

namespace cgx {

// The pointers are in the memory that the coder works on.
struct Call {
  void* data;
  const Run* runs;   // the plan's
  uint8_t* scratch;  // at least plan.scratch_bytes()
  int divisor;
  uint64_t round;
  Feedback feedback;
};

// Collective. Leaves the sum over ranks, divided by `divisor`, in `data`: the same bits on all.
// A plan for a reduce-scatter ends after the sum.
void scatter_reduce_allgather(const Plan& plan, const Call& call, Coder& coder,
                              Transport& transport);

}  // namespace cgx
