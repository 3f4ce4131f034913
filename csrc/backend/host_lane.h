// Compressed calls on CPU tensors: a background thread codes, and gloo's own thread moves bytes.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backend/lane.h"

namespace cgx {

// `gloo` must be used for nothing else.
std::unique_ptr<Lane> make_host_lane(c10::intrusive_ptr<c10d::Backend> gloo, int threads);

}  // namespace cgx
