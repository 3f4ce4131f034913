// Point-to-point messages on a gloo backend that nothing else uses.
#pragma once

#include <atomic>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/transport.h"

namespace cgx {

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  // Messages are offsets into this CPU tensor of bytes.
  void use(at::Tensor scratch) { scratch_ = std::move(scratch); }

  // For the following waits. kNoTimeout means the group's.
  void limit_waits(std::chrono::milliseconds timeout) { wait_limit_ = timeout; }

  std::unique_ptr<Transfer> exchange(const std::vector<Message>& sends,
                                     const std::vector<Message>& receives) override;

  // Closes the connections, which makes the peers' waits fail. Needs all transfers destroyed.
  void close();

  // These two may be called from any thread.
  // gloo's own setTimeout does not reach sends and receives.
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }
  // Makes the current and all later waits throw.
  void interrupt();

 private:
  class Works;
  void wait(const c10::intrusive_ptr<c10d::Work>& work);

  c10::intrusive_ptr<c10d::Backend> gloo_;
  at::Tensor scratch_;
  std::chrono::milliseconds wait_limit_ = kNoTimeout;
  std::atomic<std::chrono::milliseconds> timeout_ = kNoTimeout;
  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Work> awaited_;
  bool interrupted_ = false;
};

}  // namespace cgx
