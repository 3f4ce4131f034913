// Runs a job's pipeline, and shows its parts by name in torch.profiler.
#pragma once

#include "backend/lane.h"
#include "collective/pipeline.h"

namespace cgx {

// `runs` and `scratch` are on the device of the job's tensor. Returns the nanoseconds that this
// thread spent in the coder.
int64_t run_observed(const Job& job, const Run* runs, uint8_t* scratch, Coder& coder,
                     const Links& links);

}  // namespace cgx
