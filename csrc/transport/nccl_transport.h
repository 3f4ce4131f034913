// Exchanges as all-to-alls on a ProcessGroupNCCL, or any backend with its stream semantics:
// an asynchronous call starts on the backend's own stream after all that the current stream has
// been given, and wait() makes the current stream wait for it without blocking the host.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/transport.h"

namespace cgx {

class NcclTransport final : public Transport {
 public:
  NcclTransport(c10d::Backend& nccl, at::Tensor scratch)
      : nccl_(nccl), scratch_(std::move(scratch)) {}

  std::unique_ptr<Transfer> exchange(const std::vector<Message>& sends,
                                     const std::vector<Message>& receives) override;

 private:
  std::vector<at::Tensor> by_peer(const std::vector<Message>& messages) const;

  c10d::Backend& nccl_;
  const at::Tensor scratch_;
};

}  // namespace cgx
