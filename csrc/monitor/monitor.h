// Turns a group's mismatched calls and missing ranks into errors that name them.
//
// Each collective is announced first, and a thread compares its signature with the peers'. A second
// thread notices comparisons that take too long, and peers that die in a transfer. Once anything
// fails, so do all later calls.
#pragma once

#include <deque>
#include <future>
#include <list>

#include "monitor/comparison.h"
#include "monitor/control.h"

namespace cgx {

constexpr const char* kUnusable =
    "cgx: this group cannot be used any more; destroy it and make a new one. Earlier, ";

class Monitor {
 public:
  using Milliseconds = std::chrono::milliseconds;
  // Ranks keep one order of calls within each, as on stock gloo and stock NCCL.
  enum Channel { kOverGloo, kOverNccl };

  struct Request {
    Channel channel;
    Signature signature;
    Milliseconds timeout = kNoTimeout;  // if not the group's
    Splits splits = {};
    bool is_barrier = false;  // compared only once this rank's transfers on gloo have ended
  };

  // Whether all ranks have made the same call. It may outlast the call.
  class Verdict {
   public:
    explicit Verdict(std::shared_future<std::string> problem) : problem_(std::move(problem)) {}
    bool is_in(Milliseconds time) const {
      return problem_.wait_for(time) == std::future_status::ready;
    }
    bool is_agreement() const { return is_in(Milliseconds(0)) && problem().empty(); }
    // Waits for it.
    const std::string& problem() const { return problem_.get(); }

   private:
    std::shared_future<std::string> problem_;
  };

  // A call, for a diagnosis that may outlast it.
  struct Position {
    Channel channel;
    uint64_t number;
    std::string name;
  };

  // This rank counts as waiting in a call for as long as it exists.
  class Call {
   public:
    ~Call();
    const std::shared_ptr<Monitor>& monitor() const { return monitor_; }
    // Throws unless all ranks have made this same call.
    void await_peers() const;
    const Verdict& verdict() const { return verdict_; }
    // The group's failure, given that this call's transfer has failed with `error`. Unless `fatal`,
    // it is empty if no rank is missing, and the group goes on. It may take seconds.
    std::string diagnose(const std::string& error, bool fatal) const;
    // For a call that the stock backend refused after all ranks had agreed on it. Unless the peers'
    // did so too, they are in a transfer that this rank will never join, and the group fails.
    void report_refusal(const std::string& error) const;
    // Marks a call as a transfer on gloo. `give_up` gets the group's failure, if this call still
    // exists a moment after that. gloo never wakes the wait for a message that was half sent when
    // its connection closed.
    void if_stuck(std::function<void(const std::string&)> give_up);
    // Gives this call's error to the barriers behind it, since its work may have been dropped. It
    // comes before the program can see the error, so that no later barrier gets it.
    void tell_barriers(const std::exception_ptr& error) const;
    // What a barrier was told. It is final when the barrier's continuation runs.
    std::exception_ptr earlier_error() const;

   private:
    friend Monitor;
    Call(std::shared_ptr<Monitor> monitor, Request request);
    Position position() const;

    const std::shared_ptr<Monitor> monitor_;
    const Request request_;
    const std::chrono::steady_clock::time_point made_ = std::chrono::steady_clock::now();
    uint64_t number_ = 0;
    std::optional<std::list<Call*>::iterator> entry_;
    std::function<void(const std::string&)> give_up_;
    std::exception_ptr earlier_error_;
    std::promise<std::string> promise_;
    const Verdict verdict_{promise_.get_future()};
  };
  // Runs in the order of the calls, once await_peers() no longer blocks: on the comparing thread,
  // or within announce().
  // There it may not wait, and returns false to be run again on that thread.
  using Continuation = std::function<bool(const std::shared_ptr<Call>&, bool may_wait)>;

  // Collective. `gloo` is for the monitor alone, and may connect lazily. So is `memory`, which is
  // null unless all ranks share it. `ranks` gives the numbers by which messages call the group's
  // ranks. The monitor stops when the last copy of the result is gone.
  static std::shared_ptr<Monitor> make(c10::intrusive_ptr<c10d::Backend> gloo,
                                       std::shared_ptr<SharedMemory> memory, std::string group_name,
                                       std::vector<int> ranks, Milliseconds timeout);

  // Does not wait for peers. Throws if the group has failed, and returns null once stopped.
  std::shared_ptr<Call> announce(Request request, Continuation then = nullptr);
  // Empty unless the group has failed.
  std::string failure();
  void throw_if_failed();
  // Waits, at most so long, until the continuations of all announced calls have run.
  void await_continuations(Channel channel, Milliseconds timeout);

  // `action` gets the failure, and must end the waits of a transport that carries the group's data.
  using Action = std::function<void(const std::string&)>;
  void on_failure(Action action);
  // Fails the group on all ranks, because of what this rank `did`.
  void abandon(const std::string& did);
  // From now on, a peer that dies fails the group even while this rank is in no call.
  void fail_on_any_death() { fails_on_any_death_ = true; }
  void set_timeout(Milliseconds timeout) { timeout_ = timeout; }

  // Abandons the group unless its calls end in time.
  void settle(Milliseconds grace, const std::string& did);
  // Waits for the announced calls' verdicts, and tells the peers that this rank leaves. Unless it
  // is `in_haste`, it waits until they have heard. Call it without the GIL.
  void stop(bool in_haste = false);

 private:
  using Clock = std::chrono::steady_clock;
  struct Queue {
    std::deque<std::pair<std::shared_ptr<Call>, Continuation>>
        calls;  // the first is being compared
    std::optional<Clock::time_point> comparing_since;
    uint64_t announced = 0, continued = 0, warned = 0;
    int ticks_without_a_peer = 0;
    bool is_held = false;  // by a caller who is comparing the call before `calls`
    std::condition_variable changed;
    std::thread thread;
  };

  Monitor(std::string group_name, std::vector<int> ranks, Milliseconds timeout);
  static std::string status_of_process();
  static std::string failure_elsewhere();

  bool try_on_this_thread(const std::shared_ptr<Call>& call, const Continuation& then);
  void note_all_alive();
  void compare_calls(Queue& queue);
  std::string compare(const Call& call);
  void keep_time();
  void check_progress(Queue& queue, std::unique_lock<std::mutex>& lock);
  void check_transfers(std::unique_lock<std::mutex>& lock);
  bool is_transferring() const;  // needs the mutex
  void give_up_stuck_calls(Milliseconds grace);
  Milliseconds timeout_of(const Call& call) const;
  bool may_have_timed_out();
  std::vector<Control::Answer> ask_peers(bool fatal);
  std::string diagnose(const Position& call, const std::string& otherwise, bool fatal);
  std::string blame(const Position& call, const std::vector<Control::Answer>& answers) const;
  std::string describe_ranks(const std::vector<Control::Answer>& answers) const;
  std::string fail(const std::string& text, bool tell_peers);
  template <class Condition>
  bool holds_within(Milliseconds time, Condition condition);

  // Not enable_shared_from_this, through which pybind11 would hold this in place of make()'s
  // result.
  std::weak_ptr<Monitor> self_;
  const std::string group_name_;
  const std::vector<int> ranks_;
  std::atomic<Milliseconds> timeout_;
  std::optional<Control> control_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Queue queues_[Control::kChannels];
  std::list<Call*> waiting_;
  int ticks_since_a_death_ = 0;
  std::vector<Action> on_failure_;
  std::string failure_;
  std::atomic<bool> fails_on_any_death_ = false;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> failures_outlived_;  // of the process, when all ranks last showed up here
  bool stopped_ = false, gave_up_ = false;
  std::thread timer_;

  // Held while diagnosing or abandoning, so that the control is not closed meanwhile.
  std::mutex diagnosing_;
};

std::exception_ptr backend_error(const std::string& message);

}  // namespace cgx
