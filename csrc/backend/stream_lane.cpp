#include "backend/stream_lane.h"

#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include <deque>
#include <thread>

#include "transport/nccl_transport.h"

namespace cgx {
namespace {

// Like NCCL's works, it is waited for by streams rather than by the host.
class StreamWork final : public c10d::Work {
 public:
  // Ends with what the device's current stream has been given so far.
  StreamWork(int rank, c10::Device device, std::vector<at::Tensor> result)
      : Work(rank, c10d::OpType::ALLREDUCE),
        device_(device),
        done_(mark(current_stream(device))),
        result_(std::move(result)),
        future_(make_tensors_future(device)) {
    future_->markCompleted(result_);  // records an event for its own waiters and callbacks
  }

  bool isCompleted() override { return done_->query(); }
  void synchronize() override { done_->block(current_stream(device_)); }
  void blockCurrentStream() override { synchronize(); }
  std::vector<at::Tensor> result() override { return result_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

  // Only with a timeout does the host wait.
  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    const auto start = std::chrono::steady_clock::now();
    while (timeout != kNoTimeout && !isCompleted()) {
      TORCH_CHECK_WITH(DistBackendError, std::chrono::steady_clock::now() - start < timeout,
                       "cgx: a compressed all_reduce on rank ", rank_, " did not finish within ",
                       timeout.count(), " ms");
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    return true;
  }

 private:
  const c10::Device device_;
  const std::shared_ptr<c10::Event> done_;
  const std::vector<at::Tensor> result_;
  const c10::intrusive_ptr<c10::ivalue::Future> future_;
};

// Newer torch renames the flag.
template <class Flag = c10::EventFlag>
constexpr Flag with_timing() {
  if constexpr (requires { Flag::TIMING; }) {
    return Flag::TIMING;
  } else {
    return Flag::BACKEND_DEFAULT;
  }
}

// A job's time is added to its meter by a later call, once asking for it no longer blocks.
struct Timing {
  std::shared_ptr<Meter> meter;
  std::shared_ptr<c10::Event> start, end;
};

class StreamLane final : public Lane {
 public:
  StreamLane(c10::intrusive_ptr<c10d::Backend> nccl, KernelLoader loader)
      : nccl_(std::move(nccl)), contexts_(std::move(loader)) {}

  std::function<void()> breaker() const override {
    return [weak = c10::weak_intrusive_ptr<c10d::Backend>(nccl_)] {
      if (const auto nccl = weak.lock()) nccl->abort();
    };
  }

  Watch::Channel channel() const override { return Watch::kOverNccl; }

  // Each exchange costs tens of microseconds on the host, so pieces are large. Coding is so much
  // faster than any link that one piece of lead hides it.
  Resources resources(c10::Device, int64_t scratch_cap) override {
    return {scratch_cap, {.message_bytes = 4 << 20, .lag = 1}};
  }
  int64_t scratch_bytes() const override { return contexts_.largest_scratch(); }

  c10::intrusive_ptr<c10d::Work> submit(Job job) override {
    job.call.reset();  // the host does not wait for the verdict
    const c10::Device device = job.tensor.device();
    TORCH_CHECK_VALUE(!device.is_cpu(), "cgx: NCCL cannot carry a CPU tensor");
    const std::shared_ptr<DeviceContext> context = contexts_.get(device);
    const std::lock_guard lock(mutex_);
    TORCH_CHECK_WITH(DistBackendError, refusal_.empty(), refusal_);
    collect_timings();

    job.ready = mark(current_stream(device));
    const c10::StreamGuard on_side_stream(context->stream());
    Timing timing{job.meter, nullptr, nullptr};
    if (timing.meter) timing.start = std::make_shared<c10::Event>(device.type(), with_timing());
    enqueue(*context, job, timing.start.get());
    if (timing.meter) {
      timing.end = mark(context->stream(), with_timing());
      timings_.push_back(std::move(timing));
    }
    last_stream_ = context->stream();
    return c10::make_intrusive<StreamWork>(nccl_->getRank(), device, std::vector{job.tensor});
  }

  c10::intrusive_ptr<c10d::Work> pending() override {
    const std::lock_guard lock(mutex_);
    if (!last_stream_) return {};
    const c10::StreamGuard on_side_stream(*last_stream_);
    return c10::make_intrusive<StreamWork>(nccl_->getRank(), last_stream_->device(),
                                           std::vector<at::Tensor>());
  }

  // Timeouts and aborts are NCCL's own business, and what is enqueued finishes without the host.
  void set_timeout(std::chrono::milliseconds) override {}
  void abort() override { shutdown(); }

  void shutdown() override {
    const std::lock_guard lock(mutex_);
    refusal_ = kDestroyed;
    last_stream_.reset();
    timings_.clear();
    contexts_.clear();
  }

 private:
  void enqueue(DeviceContext& context, const Job& job, c10::Event* started) {
    const c10::InferenceMode no_autograd;
    NcclTransport transport(*nccl_, context.reserve(*job.plan));
    try {
      context.run(job, {transport, transport}, started);
    } catch (const std::exception& error) {
      refusal_ = c10::str(kUnusable, "a compressed all_reduce failed: ", error.what());
      throw;
    }
  }

  void collect_timings() {
    for (; !timings_.empty() && timings_.front().end->query(); timings_.pop_front()) {
      const Timing& timing = timings_.front();
      timing.meter->nanoseconds +=
          static_cast<int64_t>(1e6 * timing.start->elapsedTime(*timing.end));
    }
  }

  const c10::intrusive_ptr<c10d::Backend> nccl_;
  DeviceContexts contexts_;
  std::mutex mutex_;
  std::string refusal_;
  std::optional<c10::Stream> last_stream_;
  std::deque<Timing> timings_;
};

}  // namespace

std::unique_ptr<Lane> make_stream_lane(c10::intrusive_ptr<c10d::Backend> nccl,
                                       KernelLoader loader) {
  return std::make_unique<StreamLane>(std::move(nccl), std::move(loader));
}

}  // namespace cgx
