// A lane runs a group's compressed calls over one set of links, in the order of submission.
#pragma once

#include <c10/core/Event.h>

#include <atomic>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "collective/plan.h"
#include "watch/watch.h"

namespace cgx {

// Time that a caller's jobs took, without the time that they waited in the queue or for late peers.
struct Meter {
  std::atomic<int64_t> nanoseconds{0};
  std::atomic<int64_t> coding_nanoseconds{0};
};

// The memory behind a Feedback: contiguous fp32, on the device of the job's tensor.
struct Residuals {
  at::Tensor old_values, new_values, loss_scale;

  // Throws unless they fit `tensor`.
  void check(const at::Tensor& tensor) const {
    const auto fits = [&](const at::Tensor& each, int64_t length) {
      TORCH_CHECK_VALUE(each.scalar_type() == at::kFloat && each.is_contiguous() &&
                            each.device() == tensor.device() && each.numel() == length,
                        "cgx: residuals of ", each.numel(), " ", each.toString(),
                        " values do not fit ", tensor.numel(), " values on ", tensor.device());
    };
    fits(old_values, tensor.numel()), fits(new_values, tensor.numel()), fits(loss_scale, 1);
  }
};

inline Feedback to_feedback(const std::optional<Residuals>& residuals) {
  if (!residuals) return {};
  return {residuals->old_values.data_ptr<float>(), residuals->new_values.data_ptr<float>(),
          residuals->loss_scale.data_ptr<float>()};
}

struct Job {
  at::Tensor tensor;  // of the plan's dtype and length
  std::shared_ptr<const Plan> plan;
  int divisor;
  uint64_t round;
  std::shared_ptr<Meter> meter;                    // may be null
  std::chrono::milliseconds timeout = kNoTimeout;  // of each wait on the host, if not the group's
  std::optional<Residuals> residuals = {};
  std::shared_ptr<Watch::Call> call = nullptr;  // null if calls are not checked
  std::shared_ptr<c10::Event> ready = nullptr;  // for a device's tensor; the lane records it
};

constexpr const char* kDestroyed = "cgx: this process group was destroyed; make a new one";

// A future of a list of tensors. On a device, waiting for it and its callbacks order streams.
inline c10::intrusive_ptr<c10::ivalue::Future> make_tensors_future(c10::Device device) {
  return c10::make_intrusive<c10::ivalue::Future>(
      c10::ListType::ofTensors(),
      device.is_cpu() ? std::vector<c10::Device>() : std::vector{device});
}

class Lane {
 public:
  virtual ~Lane() = default;

  // Ends the waits of the lane's transports, for good. It does not keep them alive.
  virtual std::function<void()> breaker() const = 0;
  virtual Watch::Channel channel() const = 0;

  virtual Resources resources(c10::Device device, int64_t scratch_cap) = 0;
  virtual int64_t scratch_bytes() const = 0;

  // Does not wait for peers. Throws if the lane has failed or is shut down.
  virtual c10::intrusive_ptr<c10d::Work> submit(Job job) = 0;

  // A work that ends after all jobs so far. It may be null if they have ended.
  virtual c10::intrusive_ptr<c10d::Work> pending() = 0;

  virtual void set_timeout(std::chrono::milliseconds timeout) = 0;

  // Stops the lane, after finishing or failing what is pending. Call these without the GIL.
  virtual void shutdown() = 0;
  virtual void abort() = 0;
};

}  // namespace cgx
