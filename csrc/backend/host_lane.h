// Compressed calls over gloo: a background thread codes, and gloo's own thread moves bytes. A
// device's tensors are coded on the device, and only their messages pass through host memory.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backend/device_context.h"

namespace cgx {

// `gloo` must be used for nothing else.
std::unique_ptr<Lane> make_host_lane(c10::intrusive_ptr<c10d::Backend> gloo, int threads,
                                     KernelLoader loader);

}  // namespace cgx
