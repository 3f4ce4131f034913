#include "backend/host_lane.h"

#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include "backend/progress_queue.h"
#include "codec/cpu/cpu_coder.h"
#include "collective/sra.h"
#include "transport/gloo_transport.h"
#include "transport/mirror_transport.h"
#include "transport/sever.h"

namespace cgx {
namespace {

using Clock = std::chrono::steady_clock;

int64_t nanoseconds_since(Clock::time_point start) {
  return std::chrono::nanoseconds(Clock::now() - start).count();
}

class TimedCoder final : public Coder {
 public:
  explicit TimedCoder(Coder& coder) : coder_(coder) {}

  void run(Pass pass, const Batch& batch) override {
    const auto start = Clock::now();
    coder_.run(pass, batch);
    nanoseconds += nanoseconds_since(start);
  }

  int64_t nanoseconds = 0;

 private:
  Coder& coder_;
};

// What the background thread works with.
struct HostWorker {
  HostWorker(c10::intrusive_ptr<c10d::Backend> gloo, int threads)
      : transport(std::move(gloo)), coder(threads) {}

  // `device` is null for a CPU tensor.
  void run(const Job& job, DeviceContext* device) {
    const auto start = Clock::now();
    if (job.call) job.call->await_peers();
    try {
      reduce(job, device);
    } catch (const std::exception& error) {
      if (!job.call) throw;
      std::rethrow_exception(backend_error("cgx: " + job.call->diagnose(error.what(), true)));
    }
    if (job.meter) job.meter->nanoseconds += nanoseconds_since(start);
  }

  void reduce(const Job& job, DeviceContext* device) {
    const c10::InferenceMode no_autograd;
    if (!scratch.defined() || scratch_bytes < job.plan->scratch_bytes())
      resize_scratch(job.plan->scratch_bytes());
    transport.limit_waits(job.timeout);
    device ? run_on(*device, job) : run_on_cpu(job);
  }

  void run_on_cpu(const Job& job) {
    const at::Tensor flat = job.tensor.contiguous();
    const Call call{
        flat.data_ptr(), job.plan->runs.data(),     scratch.data_ptr<uint8_t>(), job.divisor,
        job.round,       to_feedback(job.residuals)};
    TimedCoder timed(coder);
    scatter_reduce_allgather(*job.plan, call, timed, transport);
    if (!flat.is_same(job.tensor)) job.tensor.copy_(flat);
    if (job.meter) job.meter->coding_nanoseconds += timed.nanoseconds;
  }

  void run_on(DeviceContext& device, const Job& job) {
    const c10::StreamGuard on_side_stream(device.stream());
    MirrorTransport mirror(transport, scratch, device.reserve(*job.plan));
    device.run(job, mirror);
    device.stream().synchronize();  // so that the work's waiters need no event
  }

  void resize_scratch(int64_t bytes) {
    transport.use(scratch = at::Tensor());  // the old one goes first, or both could exceed the cap
    transport.use(scratch = at::empty({bytes}, at::kByte));
    scratch_bytes = bytes;
  }

  GlooTransport transport;
  cpu::CpuCoder coder;
  at::Tensor scratch;
  std::atomic<int64_t> scratch_bytes = 0;
};

class HostLane final : public Lane {
 public:
  HostLane(const c10::intrusive_ptr<c10d::Backend>& gloo, std::shared_ptr<HostWorker> worker,
           KernelLoader loader)
      : breaker_(severing(gloo)),
        worker_(worker),
        contexts_(std::move(loader)),
        queue_(gloo->getRank(), [worker] { worker->transport.close(); }) {}

  std::function<void()> breaker() const override {
    return [sever = breaker_, weak = std::weak_ptr(worker_)] {
      sever();
      if (const auto worker = weak.lock()) worker->transport.interrupt();
    };
  }
  Watch::Channel channel() const override { return Watch::kOverGloo; }

  // Smaller messages cost too many system calls at 10 Gbit/s. And gloo sends only once it hears
  // that the receive is posted, a notice that queues behind earlier data, so several must be open.
  Pipelining pipelining() const override { return {.message_bytes = 256 << 10, .lag = 3}; }
  int64_t scratch_bytes() const override { return worker_->scratch_bytes; }

  c10::intrusive_ptr<c10d::Work> submit(Job job) override {
    const at::Tensor result = job.tensor;
    std::shared_ptr<DeviceContext> device;
    if (!result.is_cpu()) {
      device = contexts_.get(result.device());
      job.ready = mark(current_stream(result.device()));
    }
    const std::shared_ptr<Watch> watch = job.call ? job.call->watch() : nullptr;
    return queue_.submit(result, watch, [worker = worker_, job = std::move(job), device] {
      worker->run(job, device.get());
    });
  }

  c10::intrusive_ptr<c10d::Work> pending() override { return queue_.pending(); }

  void set_timeout(std::chrono::milliseconds timeout) override {
    worker_->transport.set_timeout(timeout);
  }

  void shutdown() override {
    if (!queue_.stop()) return;
    std::call_once(released_, [&] {
      worker_->transport.close();
      worker_->resize_scratch(0);
      contexts_.clear();
    });
  }

  void abort() override {
    worker_->transport.interrupt();
    shutdown();
  }

 private:
  const std::function<void()> breaker_;
  std::shared_ptr<HostWorker> worker_;
  DeviceContexts contexts_;
  ProgressQueue queue_;
  std::once_flag released_;
};

}  // namespace

std::unique_ptr<Lane> make_host_lane(c10::intrusive_ptr<c10d::Backend> gloo, int threads,
                                     KernelLoader loader) {
  return std::make_unique<HostLane>(gloo, std::make_shared<HostWorker>(gloo, threads),
                                    std::move(loader));
}

}  // namespace cgx
