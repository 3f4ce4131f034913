#include "backend/checked_launch.h"

#include <ATen/ThreadLocalState.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include "backend/device_context.h"
#include "backend/host_work.h"

namespace cgx {
namespace {

// One call on its way from its check to its work's end.
struct DeferredCall {
  std::shared_ptr<Monitor::Call> call;  // first, so that it outlasts the tensors
  c10::intrusive_ptr<c10d::Work> work;
  std::vector<at::Tensor> outputs;
  std::optional<c10::Stream> stream;

  HostWork& host_work() const { return static_cast<HostWork&>(*work); }

  void fail(const std::exception_ptr& error) const {
    call->tell_barriers(error);
    host_work().fail(error);
  }

  // `result` returns the value, or throws the transfer's error.
  template <class Result>
  void end_with(Result result) const {
    c10::IValue value;
    try {
      value = result();
    } catch (const std::exception& error) {
      const std::string failure = call->diagnose(error.what(), false);
      return fail(failure.empty() ? std::current_exception() : backend_error("cgx: " + failure));
    }
    host_work().complete(std::move(value));
  }
};

c10::intrusive_ptr<c10::ivalue::Future> future_if_any(c10d::Work& work) {
  try {
    return work.getFuture();
  } catch (const c10::Error&) {
    return nullptr;  // gloo's reduce-scatter, which also does a part of its work in wait()
  }
}

void follow(DeferredCall deferred, c10::intrusive_ptr<c10d::Work> launched) {
  const auto future = future_if_any(*launched);
  if (!future) {
    return std::thread([deferred = std::move(deferred), launched = std::move(launched)] {
             const c10::OptionalStreamGuard on_stream(deferred.stream);
             const c10::InferenceMode no_autograd;
             deferred.end_with([&] { return launched->wait(), deferred.outputs; });
           })
        .detach();
  }
  // If the transfer has ended already, the callback runs right here. The user's callbacks must not:
  // one that waits for a further call would block the thread that has to let it through.
  future->addCallback([deferred, launcher = std::this_thread::get_id()](c10::ivalue::Future& done) {
    if (std::this_thread::get_id() != launcher) {
      is_gloo_worker = true;
      return deferred.end_with([&] { return done.value(); });
    }
    if (!done.hasError() && deferred.host_work().complete_unobserved(done.value())) return;
    std::thread([deferred, done = c10::intrusive_ptr<c10::ivalue::Future>::reclaim_copy(&done)] {
      deferred.end_with([&] { return done->wait(), done->value(); });
    }).detach();
  });
}

// The check has done a barrier's work. gloo's own would rethrow the error of any call that its
// threads still hold, even one that the program has handled, and then leave the peers waiting.
void end_barrier(DeferredCall deferred) {
  const std::exception_ptr error = deferred.call->earlier_error();
  const c10::IValue nothing = std::vector<at::Tensor>();
  if (!error && deferred.host_work().complete_unobserved(nothing)) return;
  // The user's callbacks need a thread, as in follow().
  std::thread([deferred = std::move(deferred), error, nothing] {
    error ? deferred.host_work().fail(error) : deferred.host_work().complete(nothing);
  }).detach();
}

}  // namespace

c10::intrusive_ptr<c10d::Work> launch_when_agreed(const std::shared_ptr<Monitor>& monitor,
                                                  const WeakGloo& gloo, Monitor::Request request,
                                                  c10d::OpType type, c10::Device device,
                                                  std::vector<at::Tensor> outputs, Launch launch) {
  DeferredCall deferred{
      nullptr, c10::make_intrusive<HostWork>(type, device, monitor), std::move(outputs), {}};
  if (!device.is_cpu()) deferred.stream = current_stream(device);
  request.is_barrier = type == c10d::OpType::BARRIER;
  auto then = [deferred, launch, is_barrier = request.is_barrier, gloo,
               caller = at::ThreadLocalState(),
               refusal = std::exception_ptr()](const auto& call, bool may_wait) mutable {
    DeferredCall launching = deferred;
    launching.call = call;
    try {
      call->await_peers();
    } catch (const std::exception&) {
      return launching.host_work().fail(std::current_exception()), true;
    }
    if (is_barrier) return end_barrier(std::move(launching)), true;
    c10::intrusive_ptr<c10d::Work> launched;
    try {
      if (refusal) std::rethrow_exception(refusal);
      const at::ThreadLocalStateGuard as_the_caller(caller);
      const c10::OptionalStreamGuard on_stream(launching.stream);
      launched = launch();
    } catch (const std::exception& error) {
      refusal = std::current_exception();
      if (!may_wait) return false;
      call->report_refusal(error.what());
      return launching.fail(refusal), true;
    }
    call->if_stuck([work = launching.work, gloo](const std::string& failure) {
      // Never freed: its destructor would wait for the stuck thread, until the group's timeout.
      if (const auto alive = gloo.lock()) c10::raw::intrusive_ptr::incref(alive->get());
      static_cast<HostWork&>(*work).fail(backend_error("cgx: " + failure));
    });
    follow(std::move(launching), std::move(launched));
    return true;
  };
  return monitor->announce(std::move(request), std::move(then)) ? deferred.work : launch();
}

}  // namespace cgx
