// What compressed calls need on one accelerator: a side stream, scratch memory and the kernels.
//
// It uses only c10's device-neutral streams and events, so it builds against any torch, and the
// tests can run it on a simulated device.
#pragma once

#include <c10/core/Event.h>

#include <functional>
#include <map>

#include "backend/lane.h"
#include "codec/device_kernels.h"
#include "collective/pipeline.h"

namespace cgx {

// Throws, with the remedy, if there are no kernels for the device.
using KernelLoader = std::function<LaunchKernel*(c10::Device)>;

c10::Stream current_stream(c10::Device device);

// An event after all that `stream` has been given so far.
std::shared_ptr<c10::Event> mark(const c10::Stream& stream,
                                 c10::EventFlag flag = c10::EventFlag::PYTORCH_DEFAULT);

// Enqueues on the device's current stream.
class DeviceCoder final : public Coder {
 public:
  DeviceCoder(c10::Device device, LaunchKernel* launch) : device_(device), launch_(launch) {}
  void run(Pass pass, const Batch& batch) override;

 private:
  const c10::Device device_;
  LaunchKernel* const launch_;
};

// Copies them to the device on its current stream, without blocking the host.
at::Tensor upload_runs(const std::vector<Run>& runs, c10::Device device);

class DeviceContext {
 public:
  DeviceContext(c10::Device device, LaunchKernel* launch);

  const c10::Stream& stream() const { return stream_; }
  int64_t scratch_bytes() const { return scratch_bytes_; }

  // The rest needs stream() to be current, and one caller at a time.

  // Returns scratch memory that is large enough for the plan.
  const at::Tensor& reserve(const Plan& plan);

  // Enqueues the whole job. `links` must be working on what reserve() returned. `started`,
  // if given, is recorded once the job's tensor is ready.
  void run(const Job& job, const Links& links, c10::Event* started = nullptr);

 private:
  const c10::Stream stream_;
  DeviceCoder coder_;
  at::Tensor scratch_;
  std::atomic<int64_t> scratch_bytes_ = 0;
};

// Makes each device's context when it is first needed. Any thread may call these.
class DeviceContexts {
 public:
  explicit DeviceContexts(KernelLoader loader) : loader_(std::move(loader)) {}

  std::shared_ptr<DeviceContext> get(c10::Device device);
  int64_t largest_scratch() const;
  void clear();

 private:
  const KernelLoader loader_;
  mutable std::mutex mutex_;
  std::map<c10::DeviceIndex, std::shared_ptr<DeviceContext>> contexts_;
};

}  // namespace cgx
