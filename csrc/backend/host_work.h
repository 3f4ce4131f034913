// A work that a background thread completes, and whose wait Ctrl-C interrupts.
#pragma once

#include "backend/executor.h"
#include "backend/interruptible.h"

namespace cgx {

class HostWork final : public c10d::Work {
 public:
  // An interrupted wait abandons the group of `monitor`, which may be null.
  HostWork(c10d::OpType type, c10::Device device, const std::shared_ptr<Monitor>& monitor)
      : Work(-1, type), device_(device), monitor_(monitor), future_(make_tensors_future(device)) {}

  // `value` is a list of tensors. Only the first of these two counts.
  void complete(c10::IValue value) {
    if (ended_.exchange(true)) return;
    future_->markCompleted(std::move(value));
    finish();
  }

  void fail(const std::exception_ptr& error) {
    if (ended_.exchange(true)) return;
    future_->setError(error);
    finish(error);
  }

  // Completes it only if that is sure to run nobody's callbacks on this thread.
  bool complete_unobserved(c10::IValue value) {
    const std::lock_guard lock(giving_future_);
    if (!gave_future_) complete(std::move(value));
    return !gave_future_;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const std::lock_guard lock(giving_future_);
    gave_future_ = true;
    return future_;
  }

  std::vector<at::Tensor> result() override {
    TORCH_CHECK(future_->completed(), "cgx: wait for the work before asking for its result");
    return future_->value().isTensorList() ? future_->value().toTensorVector()
                                           : std::vector<at::Tensor>();
  }

  void synchronize() override {
    if (!device_.is_cpu() && future_->hasValue()) future_->wait();  // orders the current stream
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const auto start = std::chrono::steady_clock::now();
    wait_interruptibly(monitor_, [&](std::chrono::milliseconds time) {
      if (ends_within(timeout == kNoTimeout ? time : std::min(timeout, time))) return true;
      TORCH_CHECK(timeout == kNoTimeout || std::chrono::steady_clock::now() - start < timeout,
                  "Operation timed out!");
      return false;
    });
    return Work::wait(kNoTimeout);
  }

 private:
  bool ends_within(std::chrono::milliseconds time) {
    std::unique_lock lock(mutex_);
    return cv_.wait_for(lock, time, [&] { return completed_; });
  }

  const c10::Device device_;
  const std::weak_ptr<Monitor> monitor_;
  const c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::mutex giving_future_;
  bool gave_future_ = false;
  std::atomic<bool> ended_ = false;
};

}  // namespace cgx
