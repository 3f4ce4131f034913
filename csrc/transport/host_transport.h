// A transport for host memory, whose waits block the thread.
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>

#include "transport/transport.h"

namespace cgx {

class HostTransport : public Transport {
 public:
  // Messages are offsets into `scratch`, a CPU tensor of bytes. `timeout` is for each wait.
  void use(at::Tensor scratch, std::chrono::milliseconds timeout) {
    scratch_ = std::move(scratch), timeout_ = timeout;
  }

  // Makes the current and all later waits throw. Any thread may call it.
  virtual void interrupt() = 0;
  // Needs all transfers destroyed. `failed` says whether the group has.
  virtual void close(bool failed) = 0;

 protected:
  at::Tensor scratch_;
  std::chrono::milliseconds timeout_{0};
};

}  // namespace cgx
