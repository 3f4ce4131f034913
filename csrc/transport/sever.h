// gloo has no abort, but a wait that times out closes all of a backend's connections and fails all
// of its pending calls, here and on the peers.
#pragma once

#include <ATen/ops/empty.h>

#include <memory>
#include <numeric>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace cgx {

// It tries only `peers`, so that a backend which connects lazily opens nothing new.
inline void sever(c10d::Backend& gloo, const std::vector<int>& peers) {
  constexpr int kUnusedTag = INT32_MAX;
  for (const int peer : peers) {
    if (peer == gloo.getRank()) continue;
    try {
      std::vector<at::Tensor> nothing{at::empty({1}, at::kByte)};
      gloo.recv(nothing, peer, kUnusedTag)->wait(std::chrono::milliseconds(1));
    } catch (const std::exception&) {
      // Either the timeout, or this peer's connection was closed and the next one must serve.
    }
  }
}

inline void sever(c10d::Backend& gloo) {
  std::vector<int> all(gloo.getSize());
  std::iota(all.begin(), all.end(), 0);
  sever(gloo, all);
}

// Not c10's weak pointer, which puts off the destructor until the last weak pointer goes. That can
// be on one of gloo's threads, which would then join itself.
using WeakGloo = std::weak_ptr<const c10::intrusive_ptr<c10d::Backend>>;

// An action that severs `gloo` if it still exists.
inline auto severing(WeakGloo gloo) {
  return [gloo](const std::string&) {
    if (const auto alive = gloo.lock()) sever(**alive);
  };
}

}  // namespace cgx
