#include "backend/communicator.h"

#include <c10/core/InferenceMode.h>

#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "backend/interruptible.h"
#include "backend/streams.h"

namespace cgx {
namespace {

// An aborted rank's kernels let those of its peers finish with stale bytes, so all ranks must have
// heard of the failure first.
constexpr std::chrono::milliseconds kTimeToHear(400);
// NCCL's abort does not return while a CUDA graph that uses the communicator exists.
constexpr std::chrono::seconds kTimeToAbort(5);

// How far the host may run ahead of the checks. A CUDA stream holds about as many launches.
constexpr size_t kMostUnchecked = 1024;

bool waits_block() {
  return c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false);
}

// As ProcessGroupNCCL reads them. With blocking waits it has no thread that ends the process.
bool failures_end_the_process() {
  constexpr int kNoHandling = 0, kCleanUpOnly = 2, kDefault = 3;
  const int mode =
      c10d::getCvarInt({"TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"}, kDefault);
  return mode != kNoHandling && mode != kCleanUpOnly && !waits_block();
}

// NCCL is not aborted first, which would let the program run on with half-written results.
[[noreturn]] void end_process(const std::string& failure) {
  std::fprintf(stderr,
               "cgx: %s\ncgx: ending this process, since the results of its last CUDA collectives "
               "are invalid. To get an exception instead, set TORCH_NCCL_ASYNC_ERROR_HANDLING=0.\n",
               failure.c_str());
  std::abort();
}

bool can_hold_nan(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return tensor.layout() == at::kStrided &&
         (type == at::kFloat || type == at::kHalf || type == at::kBFloat16 || type == at::kDouble);
}

bool may_overlap(const at::Tensor& a, const at::Tensor& b) {
  if (!can_hold_nan(a) || !b.has_storage() || !a.is_alias_of(b)) return false;
  if (!a.is_non_overlapping_and_dense() || !b.is_non_overlapping_and_dense()) return true;
  const auto start = [](const at::Tensor& x) { return static_cast<const char*>(x.data_ptr()); };
  return start(a) < start(b) + b.nbytes() && start(b) < start(a) + a.nbytes();
}

// Whoever first waits for it checks the outputs on its own stream, and later waiters follow that.
class InvalidatingWork final : public c10d::Work {
 public:
  InvalidatingWork(Communicator::WorkPtr inner, std::weak_ptr<Communicator> communicator,
                   c10::Device device, std::vector<at::Tensor> outputs)
      : Work(-1, inner->retrieveOpType()),
        inner_(std::move(inner)),
        communicator_(std::move(communicator)),
        device_(device),
        outputs_(std::move(outputs)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    const bool completed = inner_->wait(timeout);
    follow_check();
    if (const auto communicator = communicator_.lock()) communicator->throw_if_failed();
    return completed;
  }

  void synchronize() override { inner_->synchronize(), follow_check(); }
  void blockCurrentStream() override { synchronize(); }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    return inner_->getFuture()->then(
        [self = c10::intrusive_ptr<Work>::reclaim_copy(this)](c10::ivalue::Future& done) {
          auto& work = static_cast<InvalidatingWork&>(*self);
          // A batch's future has no tensors, and so orders no stream.
          done.storages().empty() ? work.synchronize() : work.follow_check();
          return done.value();
        },
        c10::ListType::ofTensors());
  }

  bool isCompleted() override { return inner_->isCompleted(); }
  std::vector<at::Tensor> result() override { return inner_->result(); }
  uint64_t getSequencenumber() const override { return inner_->getSequencenumber(); }

  bool writes_to(const at::Tensor& tensor) const {
    return std::ranges::any_of(outputs_, [&](const auto& own) { return may_overlap(own, tensor); });
  }

  // The communicator's weak pointer puts off the destructor until the next call.
  void release_resources() override { inner_.reset(), outputs_.clear(); }

 private:
  void follow_check() {
    const std::lock_guard lock(mutex_);
    if (checked_) return checked_->block(current_stream(device_));
    if (const auto communicator = communicator_.lock()) {
      communicator->invalidate_on_failure(device_, outputs_);
    }
    checked_ = mark(current_stream(device_));
  }

  Communicator::WorkPtr inner_;
  const std::weak_ptr<Communicator> communicator_;
  const c10::Device device_;
  std::vector<at::Tensor> outputs_;
  std::shared_ptr<c10::Event> checked_;
};

}  // namespace

Communicator::Communicator(c10::intrusive_ptr<c10d::Backend> nccl, bool sees_all_calls)
    : nccl_(std::move(nccl)),
      sees_all_calls_(sees_all_calls),
      ends_process_(failures_end_the_process()),
      blocks_(waits_block()) {}

std::shared_ptr<Communicator> Communicator::make(c10::intrusive_ptr<c10d::Backend> nccl,
                                                 const std::shared_ptr<Monitor>& monitor,
                                                 bool sees_all_calls) {
  const std::shared_ptr<Communicator> made(new Communicator(std::move(nccl), sees_all_calls));
  if (monitor) {
    monitor->on_failure([weak = std::weak_ptr(made)](const std::string& failure) {
      if (const auto communicator = weak.lock()) communicator->on_failure(failure);
    });
  }
  return made;
}

// The check starts here and may fail before the launch. The lock makes on_failure() see the call.
std::shared_ptr<Monitor::Call> Communicator::announce(Monitor& monitor, Monitor::Request request) {
  try {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<Monitor::Call> call = monitor.announce(std::move(request));
    if (call && ends_process_ && is_connected_) last_unawaited_ = call->verdict();
    return call;
  } catch (const c10::DistBackendError&) {
    abort_before_raising(monitor.failure());
    throw;
  }
}

void Communicator::await_room(const Monitor::Call& call) {
  std::unique_lock lock(mutex_);
  while (launched_.size() > 1 && launched_.front().is_in({})) launched_.pop_front();
  if (launched_.size() < kMostUnchecked) return;
  const Monitor::Verdict oldest = launched_.front();
  lock.unlock();
  wait_interruptibly(call.monitor(), [&](auto time) { return oldest.is_in(time); });
}

Communicator::Use Communicator::use(c10::Device device, const Monitor::Call* call) {
  if (call) await_room(*call);
  // Connecting blocks the host until all ranks come, and nothing can interrupt it.
  if (call && (!is_connected_ || !ends_process_)) {
    wait_interruptibly(call->monitor(), [&](auto time) { return call->verdict().is_in(time); });
    try {
      call->await_peers();
    } catch (const std::exception&) {
      abort_before_raising(call->monitor()->failure());
      throw;
    }
    // A rank may be lost while the host waits for the device, outside any call.
    if (!ends_process_) call->monitor()->fail_on_any_death();
    is_connected_ = true;
  }
  {
    std::unique_lock lock(mutex_);
    if (!failure_.empty()) lock.unlock(), throw_if_failed();
    if (!ends_process_ && !has_failed_.defined()) {
      has_failed_ = at::zeros({}, at::dtype(at::kBool).pinned_memory(true));
    }
    if (call) launched_.push_back(call->verdict());
    ++uses_;
  }
  Use use(nccl_.get(), [self = shared_from_this()](c10d::Backend*) {
    const std::lock_guard lock(self->mutex_);
    --self->uses_;
    self->changed_.notify_all();
  });
  // The first NCCL backend takes its device from the tensors. Its successor, "nccl2", is told.
  if (!nccl_->getBoundDeviceId() && nccl_->getBackendName() != "nccl") {
    nccl_->setBoundDeviceId(device);
  }
  return use;
}

void Communicator::throw_if_failed() {
  std::unique_lock lock(mutex_);
  if (failure_.empty()) return;
  const std::string failure = failure_;
  lock.unlock();
  abort_before_raising(failure);
  std::rethrow_exception(backend_error(kUnusable + failure));
}

// A call can learn of the failure from the monitor before on_failure() has run.
void Communicator::abort_before_raising(const std::string& failure) {
  if (failure.empty()) return;
  std::unique_lock lock(mutex_);
  note_failure(failure);
  start_abort();
  lock.unlock();
  if (!sees_all_calls_) await_abort();
}

void Communicator::note_failure(const std::string& failure) {
  failure_ = failure;
  if (has_failed_.defined()) *has_failed_.data_ptr<bool>() = true;
}

void Communicator::on_failure(const std::string& failure) {
  const std::lock_guard lock(mutex_);
  note_failure(failure);
  if (last_unawaited_ && !last_unawaited_->is_agreement()) end_process(failure);
  // The program may be waiting for the device, or make no more calls.
  if (!launched_.empty()) TORCH_WARN("cgx: ", failure);
  if (sees_all_calls_) start_abort();
}

// Calls that all ranks agreed on end by themselves, unless a rank is lost. Where a failure ends the
// process, NCCL's own watchdog sees to that case.
void Communicator::start_abort() {
  if (ends_process_ || state_ != kLive) return;
  state_ = kAborting;
  std::thread([self = shared_from_this()] {
    std::this_thread::sleep_for(kTimeToHear);
    std::unique_lock lock(self->mutex_);
    self->changed_.wait(lock, [&] { return self->uses_ == 0; });  // and none begins after a failure
    if (self->state_ == kAborted) return;
    lock.unlock();
    try {
      self->nccl_->abort();
    } catch (const std::exception& error) {
      TORCH_WARN("cgx could not abort NCCL: ", error.what());
    }
    lock.lock();
    self->state_ = kAborted;
    self->changed_.notify_all();
  }).detach();
}

void Communicator::await_abort() {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kTimeToAbort, [&] { return state_ != kAborting; });
}

void Communicator::abort() {
  std::unique_lock lock(mutex_);
  launched_.clear(), last_unawaited_.reset();
  if (has_failed_.defined()) *has_failed_.data_ptr<bool>() = true;
  state_ = kAborted;
  lock.unlock();
  nccl_->abort();
}

std::chrono::milliseconds Communicator::blocking_wait() const {
  return blocks_ ? nccl_->getBackendOptions()->timeout : kNoTimeout;
}

void Communicator::follow_checks_of(const std::vector<at::Tensor>& outputs) {
  if (ends_process_) return;
  std::unique_lock lock(mutex_);
  std::erase_if(invalidating_, [](const auto& work) { return work.expired(); });
  const auto works = invalidating_;
  lock.unlock();
  for (const auto& weak : works) {
    const WorkPtr work = weak.lock();
    const auto written = [&](const at::Tensor& output) {
      return static_cast<InvalidatingWork&>(*work).writes_to(output);
    };
    if (work && std::ranges::any_of(outputs, written)) work->synchronize();
  }
}

void Communicator::invalidate_on_failure(c10::Device device,
                                         const std::vector<at::Tensor>& outputs) {
  if (ends_process_ || outputs.empty()) return;
  const c10::InferenceMode no_autograd;
  const at::Tensor has_failed = has_failed_.to(device, /*non_blocking=*/true);
  for (const at::Tensor& output : outputs) {
    if (can_hold_nan(output)) output.variable_data().masked_fill_(has_failed, NAN);
  }
  if (std::ranges::all_of(outputs, can_hold_nan) || is_capturing(device)) return;
  current_stream(device).synchronize();
  throw_if_failed();
}

Communicator::WorkPtr Communicator::invalidating_on_failure(WorkPtr work, c10::Device device,
                                                            std::vector<at::Tensor> outputs) {
  if (!work) invalidate_on_failure(device, outputs);
  if (!work || ends_process_) return work;
  work = c10::make_intrusive<InvalidatingWork>(std::move(work), weak_from_this(), device,
                                               std::move(outputs));
  const std::lock_guard lock(mutex_);
  invalidating_.emplace_back(work);
  return work;
}

}  // namespace cgx
