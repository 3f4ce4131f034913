// Point-to-point messages on a gloo backend that nothing else uses.
#pragma once

#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/host_transport.h"

namespace cgx {

class GlooTransport final : public HostTransport {
 public:
  explicit GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  std::unique_ptr<Transfer> exchange(const std::vector<Message>& sends,
                                     const std::vector<Message>& receives) override;

  // Both close the connections, which makes the peers' waits fail.
  void interrupt() override;
  void close(bool failed) override;

 private:
  class Works;
  void wait(const c10::intrusive_ptr<c10d::Work>& work);

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Work> awaited_;
  bool interrupted_ = false;
};

}  // namespace cgx
