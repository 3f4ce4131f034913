// The switch behind cgx_py.exact().
#pragma once

#include <ATen/ThreadLocalPythonObjects.h>

namespace cgx {

// It lives in torch's thread-local state, so it also reaches the autograd threads that run a
// backward pass started inside the scope.
class ExactScope {
 public:
  ExactScope() : saved_(State::get_state()) { State::set(kKey, nullptr); }
  void leave() { State::set_state(saved_); }

  static bool active() { return State::contains(kKey); }

 private:
  using State = at::impl::ThreadLocalPythonObjects;
  static constexpr const char* kKey = "cgx_exact";

  State saved_;
};

}  // namespace cgx
