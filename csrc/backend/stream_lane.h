// Compressed calls over NCCL. The calling thread enqueues every stage on a side stream, so all
// ranks launch in one order, also among the group's other collectives. The host never waits.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backend/device_context.h"

namespace cgx {

// `nccl` is the group's own backend: a second communicator in use at once could deadlock with it.
std::unique_ptr<Lane> make_stream_lane(c10::intrusive_ptr<c10d::Backend> nccl, KernelLoader loader);

}  // namespace cgx
