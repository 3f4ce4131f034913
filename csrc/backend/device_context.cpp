#include "backend/device_context.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "backend/observed.h"

namespace cgx {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

std::shared_ptr<c10::Event> mark(const c10::Stream& stream, c10::EventFlag flag) {
  auto event = std::make_shared<c10::Event>(stream.device_type(), flag);
  event->record(stream);
  return event;
}

void DeviceCoder::run(Pass pass, const Batch& batch) {
  const char* error =
      launch_(pass, &batch, device_.index(), current_stream(device_).native_handle());
  TORCH_CHECK(!error, "cgx could not launch a kernel on ", device_, ": ", error);
}

at::Tensor upload_runs(const std::vector<Run>& runs, c10::Device device) {
  const auto bytes = static_cast<int64_t>(runs.size() * sizeof(Run));
  // torch keeps pinned memory from reuse until the copy has run.
  const at::Tensor host = at::empty({bytes}, at::dtype(at::kByte).pinned_memory(device.is_cuda()));
  if (bytes > 0) memcpy(host.data_ptr(), runs.data(), bytes);
  return at::empty({bytes}, at::dtype(at::kByte).device(device)).copy_(host, /*non_blocking=*/true);
}

// High priority, so that coding does not queue behind the kernels of the backward pass.
DeviceContext::DeviceContext(c10::Device device, LaunchKernel* launch)
    : stream_(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true)),
      coder_(device, launch) {}

// Everything is allocated on the side stream, and the side stream waits for every transfer. So
// torch's allocator may hand these buffers out again as soon as they are released.
const at::Tensor& DeviceContext::reserve(const Plan& plan) {
  if (!scratch_.defined() || scratch_bytes_ < plan.scratch_bytes) {
    scratch_.reset();
    scratch_ = at::empty({plan.scratch_bytes}, at::dtype(at::kByte).device(stream_.device()));
    scratch_bytes_ = plan.scratch_bytes;
  }
  return scratch_;
}

void DeviceContext::run(const Job& job, const Links& links, c10::Event* started) {
  const at::Tensor runs = upload_runs(job.plan->runs, stream_.device());
  // The tensor belongs to the caller's stream, which may release it without waiting for the job.
  const auto keep = [&](const at::Tensor& tensor) {
    c10::impl::VirtualGuardImpl(stream_.device_type())
        .recordDataPtrOnStream(tensor.storage().data_ptr(), stream_);
  };
  keep(job.tensor);
  if (const auto& residuals = job.residuals) {
    keep(residuals->old_values), keep(residuals->new_values), keep(residuals->loss_scale);
  }
  job.ready->block(stream_);
  if (started) started->record(stream_);
  run_observed(job, static_cast<const Run*>(runs.data_ptr()), scratch_.data_ptr<uint8_t>(), coder_,
               links);
}

std::shared_ptr<DeviceContext> DeviceContexts::get(c10::Device device) {
  std::unique_lock lock(mutex_);
  if (const auto found = contexts_.find(device.index()); found != contexts_.end())
    return found->second;
  lock.unlock();  // the loader takes the GIL
  auto context = std::make_shared<DeviceContext>(device, loader_(device));
  lock.lock();
  return contexts_.emplace(device.index(), std::move(context)).first->second;
}

int64_t DeviceContexts::largest_scratch() const {
  const std::lock_guard lock(mutex_);
  int64_t largest = 0;
  for (const auto& [index, context] : contexts_)
    largest = std::max(largest, context->scratch_bytes());
  return largest;
}

void DeviceContexts::clear() {
  const std::lock_guard lock(mutex_);
  contexts_.clear();
}

}  // namespace cgx
