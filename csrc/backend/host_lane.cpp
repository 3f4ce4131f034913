#include "backend/host_lane.h"

#include <c10/core/InferenceMode.h>

#include "backend/progress_queue.h"
#include "codec/cpu/cpu_coder.h"
#include "collective/sra.h"
#include "transport/gloo_transport.h"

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

  void run(const Job& job) {
    const auto start = Clock::now();
    const c10::InferenceMode no_autograd;
    const Plan& plan = *job.plan;
    if (scratch_bytes < plan.scratch_bytes()) resize_scratch(plan.scratch_bytes());
    const at::Tensor flat = job.tensor.contiguous();
    TimedCoder timed(coder);
    scatter_reduce_allgather(plan,
                             {flat.data_ptr(), plan.runs.data(), scratch, job.divisor, job.round},
                             timed, transport);
    if (!flat.is_same(job.tensor)) job.tensor.copy_(flat);
    if (job.meter) {
      job.meter->nanoseconds += nanoseconds_since(start);
      job.meter->coding_nanoseconds += timed.nanoseconds;
    }
  }

  void resize_scratch(int64_t bytes) {
    transport.use({});  // the old one goes first, or both together could exceed the cap
    scratch_bytes = 0;
    const at::Tensor tensor = at::empty({bytes}, at::kByte);
    transport.use(tensor);
    scratch = tensor.data_ptr<uint8_t>();
    scratch_bytes = bytes;
  }

  GlooTransport transport;
  cpu::CpuCoder coder;
  uint8_t* scratch = nullptr;
  std::atomic<int64_t> scratch_bytes = 0;
};

class HostLane final : public Lane {
 public:
  HostLane(int rank, std::shared_ptr<HostWorker> worker)
      : worker_(worker), queue_(rank, [worker] { worker->transport.close(); }) {}

  // Smaller ones cost too many system calls at 10 Gbit/s; larger ones fill the pipeline later.
  int64_t message_bytes() const override { return 256 << 10; }
  int64_t scratch_bytes() const override { return worker_->scratch_bytes; }

  c10::intrusive_ptr<c10d::Work> submit(Job job) override {
    at::Tensor result = job.tensor;
    return queue_.submit(std::move(result),
                         [worker = worker_, job = std::move(job)] { worker->run(job); });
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
    });
  }

  void abort() override {
    worker_->transport.interrupt();
    shutdown();
  }

 private:
  std::shared_ptr<HostWorker> worker_;
  ProgressQueue queue_;
  std::once_flag released_;
};

}  // namespace

std::unique_ptr<Lane> make_host_lane(c10::intrusive_ptr<c10d::Backend> gloo, int threads) {
  const int rank = gloo->getRank();
  return std::make_unique<HostLane>(rank, std::make_shared<HostWorker>(std::move(gloo), threads));
}

}  // namespace cgx
