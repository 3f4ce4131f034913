// Holds back a call on gloo until all ranks are known to make the same one. gloo would abort the
// process on a longer message than it expects, and silently take a shorter one.
#pragma once

#include "backend/executor.h"
#include "transport/sever.h"

namespace cgx {

// Set once this thread has ended a transfer, and so may have run the program's callbacks.
inline thread_local bool is_gloo_worker = false;

using Launch = std::function<c10::intrusive_ptr<c10d::Work>()>;

// Does not wait for peers. `launch` may run later, on another thread, for tensors on `device`. The
// work's result is `outputs`, unless the launched work has its own. A barrier is launched only if
// the monitor has stopped.
c10::intrusive_ptr<c10d::Work> launch_when_agreed(const std::shared_ptr<Monitor>& monitor,
                                                  const WeakGloo& gloo, Monitor::Request request,
                                                  c10d::OpType type, c10::Device device,
                                                  std::vector<at::Tensor> outputs, Launch launch);

}  // namespace cgx
