// Messages that someone else posts, and that make progress while they are polled. This is how MPI
// comes in, through mpi4py, so that nothing here is built against one MPI library.
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <thread>
#include <tuple>

#include "transport/host_transport.h"

namespace cgx {

class PolledTransport final : public HostTransport {
 public:
  using Messages = std::vector<std::tuple<int, int64_t, int64_t>>;
  // Returns a peer whose message is unfinished, if there is one.
  using Poll = std::function<std::optional<int>()>;
  // Takes the scratch buffer, the sends and the receives.
  using Post = std::function<Poll(at::Tensor, Messages, Messages)>;
  // If the group has failed, it gets the last timeout.
  using Close = std::function<void(std::optional<std::chrono::milliseconds>)>;

  PolledTransport(Post post, Close close) : post_(std::move(post)), close_(std::move(close)) {}

  std::unique_ptr<Transfer> exchange(const std::vector<Message>& sends,
                                     const std::vector<Message>& receives) override {
    const auto as_tuples = [](const std::vector<Message>& messages) {
      Messages tuples;
      for (const auto& [peer, offset, bytes] : messages) tuples.emplace_back(peer, offset, bytes);
      return tuples;
    };
    if (sends.empty() && receives.empty()) {
      return std::make_unique<Polled>(*this, [] { return std::nullopt; });
    }
    return std::make_unique<Polled>(*this, post_(scratch_, as_tuples(sends), as_tuples(receives)));
  }

  void interrupt() override { interrupted_ = true; }

  void close(bool failed) override {
    post_ = nullptr;
    if (const auto close = std::exchange(close_, nullptr)) {
      close(failed ? std::optional(timeout_) : std::nullopt);
    }
  }

 private:
  struct Polled final : Transfer {
    Polled(PolledTransport& transport, Poll poll) : transport(transport), poll(std::move(poll)) {}

    // The pauses grow with the wait, so that a late peer costs this rank little of a core.
    void wait() override {
      using namespace std::chrono;
      const auto start = steady_clock::now();
      while (const std::optional<int> peer = poll()) {
        const nanoseconds waited = steady_clock::now() - start;
        if (transport.interrupted_) throw std::runtime_error("this rank aborted the group");
        if (waited > transport.timeout_) {
          throw std::runtime_error(c10::str("no exchange with rank ", *peer, ": Timed out after ",
                                            transport.timeout_.count(), " ms in MPI"));
        }
        waited < microseconds(100)
            ? std::this_thread::yield()
            : std::this_thread::sleep_for(std::min<nanoseconds>(waited / 16, milliseconds(1)));
      }
    }

    PolledTransport& transport;
    const Poll poll;
  };

  Post post_;
  Close close_;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace cgx
