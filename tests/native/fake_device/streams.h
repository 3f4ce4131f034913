// Streams that run nothing until the host waits for it, and then only what that wait depends on.
// A missing dependency therefore always shows: the work that should have come first has not run.
#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

namespace fake {

// A place in a stream: what an event records.
struct Mark {
  int stream = 0;
  int64_t position = 0;
};

class Streams {
 public:
  int create(std::string role) {
    const std::lock_guard lock(mutex_);
    streams_.push_back({std::move(role), {}, 0});
    return static_cast<int>(streams_.size()) - 1;
  }

  void enqueue(int stream, std::function<void()> operation) {
    const std::lock_guard lock(mutex_);
    streams_[stream].waiting.push_back({std::move(operation), std::nullopt});
  }

  Mark mark(int stream) {
    const std::lock_guard lock(mutex_);
    return {stream, streams_[stream].done + static_cast<int64_t>(streams_[stream].waiting.size())};
  }

  bool reached(Mark mark) {
    const std::lock_guard lock(mutex_);
    return streams_[mark.stream].done >= mark.position;
  }

  void wait(int stream, Mark mark) {
    const std::lock_guard lock(mutex_);
    if (lost_wait == streams_[stream].role + " waits for " + streams_[mark.stream].role) {
      ++waits_lost;
    } else {
      streams_[stream].waiting.push_back({[] {}, mark});
    }
  }

  void run_to(Mark mark) {
    const std::lock_guard lock(mutex_);
    Stream& stream = streams_[mark.stream];
    // Other streams go first, so that this one's earlier work has run only if they waited for it.
    for (int64_t at = stream.done; at < mark.position; at = std::max(at + 1, stream.done)) {
      if (const auto awaited = stream.waiting[at - stream.done].awaited) run_to(*awaited);
    }
    for (; stream.done < mark.position; ++stream.done, ++operations_run) {
      const Operation operation = std::move(stream.waiting.front());
      stream.waiting.pop_front();
      operation.run();
    }
  }

  void run_all() {
    const std::lock_guard lock(mutex_);
    for (int stream = 0; stream < static_cast<int>(streams_.size()); ++stream) run_to(mark(stream));
  }

  // The waits to drop, as if the product lacked them. For example "side waits for caller".
  std::string lost_wait;
  int waits_lost = 0;
  int64_t operations_run = 0;

 private:
  struct Operation {
    std::function<void()> run;
    std::optional<Mark> awaited;
  };

  struct Stream {
    std::string role;
    std::deque<Operation> waiting;
    int64_t done;
  };

  std::recursive_mutex mutex_;
  std::deque<Stream> streams_ = {{"caller", {}, 0}};
};

inline Streams& streams = *new Streams;
inline thread_local int current_stream = 0;

}  // namespace fake
