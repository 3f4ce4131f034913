// A lane runs a group's compressed calls for one kind of device, in the order of submission.
#pragma once

#include <atomic>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "collective/plan.h"

namespace cgx {

// Time that a caller's jobs took, without the time that they waited in the queue.
struct Meter {
  std::atomic<int64_t> nanoseconds{0};
  std::atomic<int64_t> coding_nanoseconds{0};
};

struct Job {
  at::Tensor tensor;  // of the plan's dtype and length
  std::shared_ptr<const Plan> plan;
  int divisor;
  uint64_t round;
  std::shared_ptr<Meter> meter;  // may be null
};

class Lane {
 public:
  virtual ~Lane() = default;

  // The size of message that this lane's transport moves best.
  virtual int64_t message_bytes() const = 0;
  virtual int64_t scratch_bytes() const = 0;

  // Does not wait for peers. Throws if the lane has failed or is shut down.
  virtual c10::intrusive_ptr<c10d::Work> submit(Job job) = 0;

  // The newest job if it is unfinished, or null.
  virtual c10::intrusive_ptr<c10d::Work> pending() = 0;

  virtual void set_timeout(std::chrono::milliseconds timeout) = 0;

  // Stops the lane, after finishing or failing what is pending. Call these without the GIL.
  virtual void shutdown() = 0;
  virtual void abort() = 0;
};

}  // namespace cgx
