#include "monitor/monitor.h"

#include <c10/util/thread_name.h>

namespace cgx {
namespace {

constexpr std::chrono::milliseconds kTick(200), kPoll(1);
constexpr std::chrono::milliseconds kWarnAfter(30'000);
// For the neighbours to confirm this rank's last words. They take so long only if they are frozen
// or cut off, which after a failure is likely.
constexpr std::chrono::milliseconds kTimeToLeave(30'000), kTimeToLeaveFailed(2000),
    kTimeToFlee(200);
// For a failure to be announced, and to end the transfers that it can.
constexpr std::chrono::milliseconds kTimeToEnd(400);
constexpr std::chrono::milliseconds kTimeToAnswerAgain(4000);
// A peer that has finished a call may crash before this rank has heard from all the others.
constexpr int kTicksWithoutAPeer = 4;
// Longer, since a transfer or a barrier can go on without a peer that has done its part and then
// crashed.
constexpr int kTicksSinceADeath = 7;

// Ranks can be stuck in different groups, so a status covers them all. It is never destroyed,
// because a thread may still answer a peer while the process ends.
struct AllMonitors {
  std::mutex mutex;
  std::vector<Monitor*> monitors;
  std::atomic<int> failures = 0;
};

AllMonitors& all_monitors() {
  static auto* instance = new AllMonitors;
  return *instance;
}

std::string in_seconds(std::chrono::milliseconds time) {
  return c10::str(static_cast<double>(time.count()) / 1000, " s");
}

std::string describe_answer(const Control::Answer& answer) {
  switch (answer.kind) {
    case Control::Answer::kVanished:
      return "killed, crashed or ended without a word";
    case Control::Answer::kLeft:
      return c10::str("exited or left the group after ", answer.calls[0] + answer.calls[1],
                      " of its collectives");
    case Control::Answer::kSilent:
      return "stopped, frozen or cut off";
    case Control::Answer::kOutOfReach:
      return "not asked, since the ranks in between have gone";
    case Control::Answer::kGiven:
      break;
  }
  return answer.status;
}

void end(std::thread& thread) {
  if (!thread.joinable()) return;
  thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
}

}  // namespace

std::exception_ptr backend_error(const std::string& message) {
  return std::make_exception_ptr(c10::DistBackendError(message, c10::Backtrace()));
}

Monitor::Call::Call(std::shared_ptr<Monitor> monitor, Request request)
    : monitor_(std::move(monitor)), request_(std::move(request)) {}

Monitor::Call::~Call() {
  const std::lock_guard lock(monitor_->mutex_);
  if (entry_) monitor_->waiting_.erase(*entry_);
}

void Monitor::Call::await_peers() const {
  const std::string& problem = verdict_.problem();
  if (!problem.empty()) std::rethrow_exception(backend_error("cgx: " + problem));
}

void Monitor::Call::if_stuck(std::function<void(const std::string&)> give_up) {
  std::unique_lock lock(monitor_->mutex_);
  give_up_ = std::move(give_up);
  const bool too_late = monitor_->gave_up_;
  lock.unlock();
  if (too_late) monitor_->give_up_stuck_calls(Milliseconds(0));
}

void Monitor::Call::tell_barriers(const std::exception_ptr& error) const {
  const std::lock_guard lock(monitor_->mutex_);
  for (Call* call : monitor_->waiting_) {
    if (call->request_.is_barrier && !call->earlier_error_) call->earlier_error_ = error;
  }
}

std::exception_ptr Monitor::Call::earlier_error() const {
  const std::lock_guard lock(monitor_->mutex_);
  return earlier_error_;
}

Monitor::Position Monitor::Call::position() const {
  return {request_.channel, number_,
          c10::str(request_.channel == kOverNccl ? "CUDA " : "", "collective #", number_, " of ",
                   monitor_->group_name_, ", ", request_.signature.describe())};
}

std::string Monitor::Call::diagnose(const std::string& error, bool fatal) const {
  return monitor_->diagnose(position(), error, fatal);
}

void Monitor::Call::report_refusal(const std::string& error) const {
  Monitor& monitor = *monitor_;
  const std::lock_guard one(monitor.diagnosing_);
  if (monitor.holds_within(Milliseconds(0), [&] { return monitor.stopped_; })) return;
  if (monitor.control_->do_all_refuse(request_.channel, number_)) return;
  monitor.fail(c10::str(position().name, ", had a bad argument on ",
                        name_ranks({monitor.ranks_[monitor.control_->rank()]}), ": ",
                        error.substr(0, error.find('\n'))),
               true);
}

Monitor::Monitor(std::string group_name, std::vector<int> ranks, Milliseconds timeout)
    : group_name_(std::move(group_name)), ranks_(std::move(ranks)), timeout_(timeout) {
  note_all_alive();
}

void Monitor::note_all_alive() { failures_outlived_ = all_monitors().failures.load(); }

std::shared_ptr<Monitor> Monitor::make(c10::intrusive_ptr<c10d::Backend> gloo,
                                       std::shared_ptr<SharedMemory> memory, std::string group_name,
                                       std::vector<int> ranks, Milliseconds timeout) {
  TORCH_CHECK_VALUE(std::ssize(ranks) == gloo->getSize(), "expected a number for each rank");
  const std::shared_ptr<Monitor> monitor(
      new Monitor(std::move(group_name), std::move(ranks), timeout));
  monitor->self_ = monitor;
  const auto on_failure = [self = monitor.get()](const std::string& text) {
    self->fail(text, false);
  };
  monitor->control_.emplace(std::move(gloo), std::move(memory));
  monitor->control_->listen({status_of_process, on_failure});
  monitor->timer_ = std::thread([monitor] { monitor->keep_time(); });
  const std::lock_guard lock(all_monitors().mutex);
  all_monitors().monitors.push_back(monitor.get());
  // Threads and calls hold `monitor` itself, so they do not keep it running.
  return std::shared_ptr<Monitor>(monitor.get(), [monitor](Monitor*) { monitor->stop(); });
}

std::string Monitor::status_of_process() {
  std::string status;
  const std::lock_guard all(all_monitors().mutex);
  for (Monitor* monitor : all_monitors().monitors) {
    const std::lock_guard lock(monitor->mutex_);
    if (monitor->waiting_.empty()) continue;
    status +=
        (status.empty() ? "waiting in " : "; and in ") + monitor->waiting_.front()->position().name;
  }
  return status.empty() ? "running, or waiting in a call that CGX does not check" : status;
}

// Of ranks that are stuck in different groups, the first to give up may be gone before the others
// ask it. What it said then is the real cause.
std::string Monitor::failure_elsewhere() {
  const std::lock_guard all(all_monitors().mutex);
  for (Monitor* monitor : all_monitors().monitors) {
    if (const std::string text = monitor->failure(); !text.empty()) return "\nBefore that, " + text;
  }
  return {};
}

std::string Monitor::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Monitor::throw_if_failed() {
  if (const std::string text = failure(); !text.empty()) {
    std::rethrow_exception(backend_error(kUnusable + text));
  }
}

std::shared_ptr<Monitor::Call> Monitor::announce(Request request, Continuation then) {
  throw_if_failed();
  Queue& queue = queues_[request.channel];
  const std::shared_ptr<Call> call(new Call(self_.lock(), std::move(request)));
  std::unique_lock lock(mutex_);
  if (stopping_) return nullptr;
  if (!queue.thread.joinable()) {
    queue.thread = std::thread([self = self_.lock(), &queue] { self->compare_calls(queue); });
  }
  // Nothing waits for a CUDA call's check, so only a CPU call's is worth the caller's time.
  const bool tries = call->request_.channel == kOverGloo && queue.continued == queue.announced &&
                     !(call->request_.is_barrier && is_transferring());
  call->number_ = ++queue.announced;
  call->entry_ = waiting_.insert(waiting_.end(), call.get());
  if (tries) {
    queue.is_held = true;
    lock.unlock();
    const bool is_done = try_on_this_thread(call, then);
    lock.lock();
    queue.is_held = false;
    is_done ? void(++queue.continued) : void(queue.calls.emplace_front(call, std::move(then)));
  } else {
    queue.calls.emplace_back(call, std::move(then));
  }
  const bool has_work = !queue.calls.empty() || stopping_;
  lock.unlock();
  if (has_work) queue.changed.notify_one();
  return call;
}

bool Monitor::try_on_this_thread(const std::shared_ptr<Call>& call, const Continuation& then) {
  const Request& request = call->request_;
  if (!agree_at_once(control_->summation(request.channel), request.signature, request.splits,
                     control_->rank(), control_->size())) {
    return false;
  }
  note_all_alive();
  call->promise_.set_value({});
  return !then || then(call, /*may_wait=*/false);
}

void Monitor::compare_calls(Queue& queue) {
  c10::setThreadName("cgx_compare");
  std::unique_lock lock(mutex_);
  for (;;) {
    queue.changed.wait(lock, [&] { return !queue.is_held && (stopping_ || !queue.calls.empty()); });
    if (queue.calls.empty()) return;
    std::shared_ptr<Call> call = queue.calls.front().first;
    Continuation then = std::move(queue.calls.front().second);
    queue.comparing_since = Clock::now();
    queue.ticks_without_a_peer = 0;
    // A failure, such as its timeout, gives the transfers up.
    while (call->request_.is_barrier && is_transferring()) changed_.wait_for(lock, kPoll);
    lock.unlock();
    const bool is_agreed = call->verdict().is_agreement();
    const std::string problem = is_agreed ? "" : compare(*call);
    lock.lock();
    queue.comparing_since.reset();
    queue.calls.pop_front();
    lock.unlock();
    if (!is_agreed) call->promise_.set_value(problem);
    if (then) then(call, /*may_wait=*/true);
    // The continuation may have stopped the monitor, from this thread.
    if (problem.empty() && !stopping_) {
      std::this_thread::yield();  // to the call itself, where cores are few
      control_->summation(call->request_.channel).prepare();
    }
    then = nullptr, call = nullptr;  // releasing a tensor can take the GIL, so never under the lock
    lock.lock();
    ++queue.continued;
  }
}

std::string Monitor::compare(const Call& call) {
  {
    const std::lock_guard lock(mutex_);
    if (!failure_.empty()) return failure_;
    if (stopped_) return "this process group was destroyed";
  }
  const Request& request = call.request_;
  std::string mismatch;
  try {
    mismatch = find_mismatch(control_->summation(request.channel), request.signature,
                             request.splits, control_->rank(), ranks_);
  } catch (const std::exception& error) {
    return call.diagnose(error.what(), true);
  }
  if (mismatch.empty()) return note_all_alive(), mismatch;
  const std::lock_guard one(diagnosing_);
  return fail(c10::str(request.channel == kOverNccl ? "CUDA " : "", "collective #", call.number_,
                       ": ", mismatch, " This was on ", group_name_, "."),
              true);
}

void Monitor::keep_time() {
  c10::setThreadName("cgx_timer");
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kTick, [&] { return stopped_ || !failure_.empty(); })) {
    for (Queue& queue : queues_) check_progress(queue, lock);
    check_transfers(lock);
  }
  if (failure_.empty()) return;
  lock.unlock();
  give_up_stuck_calls(kTimeToEnd);
}

void Monitor::check_transfers(std::unique_lock<std::mutex>& lock) {
  const bool bereft = (fails_on_any_death_ || !waiting_.empty()) && control_->has_a_peer_vanished();
  ticks_since_a_death_ = bereft ? ticks_since_a_death_ + 1 : 0;
  if (ticks_since_a_death_ < kTicksSinceADeath) return;
  const Position call =
      waiting_.empty()
          ? Position{kOverNccl, queues_[kOverNccl].announced,
                     "the last CUDA collectives of " + group_name_ + ", which may not have ended"}
          : waiting_.front()->position();
  lock.unlock();
  diagnose(call, "a connection closed", true);
  lock.lock();
}

bool Monitor::is_transferring() const {
  return std::ranges::any_of(waiting_, [](const Call* call) { return call->give_up_ != nullptr; });
}

void Monitor::give_up_stuck_calls(Milliseconds grace) {
  holds_within(grace, [&] { return !is_transferring(); });
  std::vector<std::function<void(const std::string&)>> actions;
  std::unique_lock lock(mutex_);
  gave_up_ = true;
  for (Call* call : waiting_) {
    if (!call->give_up_) continue;
    actions.push_back(std::move(call->give_up_));
    call->entry_.reset();
  }
  waiting_.remove_if([](const Call* call) { return !call->entry_; });
  lock.unlock();
  for (const auto& give_up : actions) give_up(failure());
}

Monitor::Milliseconds Monitor::timeout_of(const Call& call) const {
  return call.request_.timeout > kNoTimeout ? call.request_.timeout : timeout_.load();
}

void Monitor::check_progress(Queue& queue, std::unique_lock<std::mutex>& lock) {
  if (!queue.comparing_since) return;
  const Call& call = *queue.calls.front().first;
  const auto waited = Clock::now() - *queue.comparing_since;
  const Milliseconds timeout = timeout_of(call);
  const Milliseconds patience = std::min(kWarnAfter, timeout / 2);
  queue.ticks_without_a_peer += control_->has_a_peer_vanished();
  const int most_ticks = call.request_.is_barrier ? kTicksSinceADeath : kTicksWithoutAPeer;
  const bool fails = waited >= timeout || queue.ticks_without_a_peer >= most_ticks ||
                     control_->has_a_peer_left_before(call.request_.channel, call.number_);
  if (!fails && (waited < patience || std::exchange(queue.warned, call.number_) == call.number_)) {
    return;
  }
  const Position position = call.position();
  lock.unlock();
  if (fails) {
    diagnose(position, "not all ranks called it within the timeout of " + in_seconds(timeout),
             true);
  } else {
    const std::lock_guard one(diagnosing_);
    const std::string ranks = describe_ranks(control_->roll_call());
    if (failure().empty()) {
      TORCH_WARN("cgx: ", name_ranks({ranks_[control_->rank()]}), " has waited ",
                 in_seconds(patience), " in ", position.name, ".", ranks);
    }
  }
  lock.lock();
}

std::string Monitor::describe_ranks(const std::vector<Control::Answer>& answers) const {
  std::vector<std::string> texts;
  std::ranges::transform(answers, std::back_inserter(texts), describe_answer);
  return list_by_rank(texts, ranks_);
}

// A rank that said it leaves is the cause only if no other is: it may have left because of them.
std::string Monitor::blame(const Position& call,
                           const std::vector<Control::Answer>& answers) const {
  std::vector<int> gone, silent, left_early;
  for (size_t peer = 0; peer < answers.size(); ++peer) {
    const auto& [kind, status, calls] = answers[peer];
    if (kind == Control::Answer::kVanished) gone.push_back(ranks_[peer]);
    if (kind == Control::Answer::kSilent) silent.push_back(ranks_[peer]);
    if (kind == Control::Answer::kLeft && calls[call.channel] < call.number) {
      left_early.push_back(ranks_[peer]);
    }
  }
  if (gone.empty() && silent.empty()) gone = left_early;
  std::string cause;
  if (!gone.empty()) cause = "lost the connection to " + name_ranks(gone);
  if (!silent.empty())
    cause += (gone.empty() ? "" : ", and ") + ("no answer from " + name_ranks(silent));
  return cause;
}

bool Monitor::may_have_timed_out() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(waiting_, [&](const Call* call) {
    return Clock::now() - call->made_ >= timeout_of(*call) / 2;
  });
}

// A frozen rank fails a transfer by a timeout. An earlier error, such as a bad argument, may leave
// the group usable, so ranks that are only short of cores get more time.
std::vector<Control::Answer> Monitor::ask_peers(bool fatal) {
  using Answer = Control::Answer;
  const bool is_early = !fatal && !may_have_timed_out();
  const std::vector<Answer> answers = control_->roll_call();
  const auto count = [&](Answer::Kind kind) {
    return std::ranges::count(answers, kind, &Answer::kind);
  };
  const bool is_only_silence =
      count(Answer::kSilent) > 0 &&
      count(Answer::kSilent) + count(Answer::kGiven) == std::ssize(answers);
  if (!is_early || !is_only_silence) return answers;
  return control_->roll_call(std::min(kTimeToAnswerAgain, timeout_.load() / 4));
}

std::string Monitor::diagnose(const Position& call, const std::string& otherwise, bool fatal) {
  const std::lock_guard one(diagnosing_);
  {
    const std::lock_guard lock(mutex_);
    if (!failure_.empty()) return failure_;
    if (stopped_) return fatal ? otherwise : "";
  }
  const std::vector<Control::Answer> answers = ask_peers(fatal);
  if (const std::string told = control_->announced_failure(); !told.empty())
    return fail(told, false);
  const std::string cause = blame(call, answers);
  const auto has_left = [](const auto& answer) { return answer.kind == Control::Answer::kLeft; };
  if (cause.empty() && !fatal && std::ranges::none_of(answers, has_left)) return failure();
  return fail(c10::str(call.name, ", failed on ", name_ranks({ranks_[control_->rank()]}), ": ",
                       cause.empty() ? otherwise : cause, ".", describe_ranks(answers),
                       failure_elsewhere()),
              true);
}

// The first failure stands. The peers hear of it before their connections close.
std::string Monitor::fail(const std::string& text, bool tell_peers) {
  std::unique_lock lock(mutex_);
  if (!failure_.empty()) return failure_;
  failure_ = text;
  ++all_monitors().failures;
  const std::vector<Action> actions = std::move(on_failure_);
  lock.unlock();
  if (tell_peers) control_->announce_failure(text);
  control_->interrupt();
  for (const auto& action : actions) {
    try {
      action(text);
    } catch (const std::exception& error) {
      TORCH_WARN("cgx could not abort a transport: ", error.what());
    }
  }
  return text;
}

void Monitor::on_failure(Action action) {
  if (!action) return;
  const std::lock_guard lock(mutex_);
  on_failure_.push_back(std::move(action));
}

void Monitor::abandon(const std::string& did) {
  const std::lock_guard one(diagnosing_);
  std::unique_lock lock(mutex_);
  if (stopped_) return;
  const std::string during = waiting_.empty() ? "" : " during " + waiting_.front()->position().name;
  lock.unlock();
  fail(name_ranks({ranks_[control_->rank()]}) + " " + did + during, true);
}

// It polls, so that the common path needs to notify nobody.
template <class Condition>
bool Monitor::holds_within(Milliseconds time, Condition condition) {
  const auto deadline = Clock::now() + time;
  std::unique_lock lock(mutex_);
  while (!condition() && Clock::now() < deadline) changed_.wait_for(lock, kPoll);
  return condition();
}

void Monitor::await_continuations(Channel channel, Milliseconds timeout) {
  const Queue& queue = queues_[channel];
  holds_within(timeout > kNoTimeout ? timeout : timeout_.load(),
               [&] { return queue.continued == queue.announced; });
}

void Monitor::settle(Milliseconds grace, const std::string& did) {
  const auto is_idle = [&] { return waiting_.empty(); };
  if (holds_within(grace, is_idle)) return;
  abandon(did);
  holds_within(grace, is_idle);
}

void Monitor::stop(bool in_haste) {
  std::unique_lock lock(mutex_);
  if (stopping_.exchange(true)) return;
  lock.unlock();
  for (Queue& queue : queues_) {
    queue.changed.notify_one();
    end(queue.thread);
  }
  lock.lock();
  stopped_ = true;
  changed_.notify_all();
  lock.unlock();
  end(timer_);
  {
    const std::lock_guard all(all_monitors().mutex);
    std::erase(all_monitors().monitors, this);
  }
  // The rank that failed another group may be frozen, and would never confirm.
  in_haste |= all_monitors().failures > failures_outlived_ && failure().empty();
  const std::lock_guard one(diagnosing_);
  const Milliseconds patience = in_haste            ? kTimeToFlee
                                : failure().empty() ? kTimeToLeave
                                                    : kTimeToLeaveFailed;
  control_->close({queues_[kOverGloo].announced, queues_[kOverNccl].announced},
                  std::min(patience, timeout_.load()));
}

}  // namespace cgx
