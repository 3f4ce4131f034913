#include "backend/staging.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>

namespace cgx {
namespace {

using Future = c10::ivalue::Future;

bool needs_stand_in(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_contiguous();
}

class Delivery {
 public:
  Delivery(std::vector<at::Tensor> outputs, std::vector<std::pair<at::Tensor, at::Tensor>> copies)
      : outputs_(std::move(outputs)), copies_(std::move(copies)) {}

  const std::vector<at::Tensor>& run() {
    std::call_once(once_, [&] {
      const c10::InferenceMode no_autograd;
      for (const auto& [from, to] : copies_) to.copy_(from);
    });
    return outputs_;
  }

 private:
  const std::vector<at::Tensor> outputs_;
  const std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
  std::once_flag once_;
};

// Whichever way the caller first learns of the end delivers the outputs. A future alone would not
// do, because gloo's receives have none.
class StagedWork final : public c10d::Work {
 public:
  StagedWork(c10::intrusive_ptr<c10d::Work> inner, std::shared_ptr<Delivery> delivery)
      : Work(-1, inner->retrieveOpType()),
        inner_(std::move(inner)),
        delivery_(std::move(delivery)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    if (!inner_->wait(timeout)) return false;
    delivery_->run();
    return true;
  }

  bool isCompleted() override {
    if (!inner_->isCompleted()) return false;
    if (inner_->isSuccess()) delivery_->run();
    return true;
  }

  std::vector<at::Tensor> result() override {
    TORCH_CHECK(isCompleted(), "cgx: wait for the work before asking for its result");
    return delivery_->run();
  }

  c10::intrusive_ptr<Future> getFuture() override {
    return inner_->getFuture()->then(
        [delivery = delivery_](Future& done) {
          done.value();  // throws its error
          return c10::IValue(delivery->run());
        },
        c10::ListType::ofTensors());
  }

  bool isSuccess() const override { return inner_->isSuccess(); }
  std::exception_ptr exception() const override { return inner_->exception(); }
  int sourceRank() const override { return inner_->sourceRank(); }
  void abort() override { inner_->abort(); }
  uint64_t getSequencenumber() const override { return inner_->getSequencenumber(); }

 private:
  const c10::intrusive_ptr<c10d::Work> inner_;
  const std::shared_ptr<Delivery> delivery_;
};

}  // namespace

at::Tensor Staging::input(const at::Tensor& tensor) {
  return needs_stand_in(tensor) ? tensor.detach().contiguous() : tensor;
}

at::Tensor Staging::output(const at::Tensor& tensor) {
  if (!needs_stand_in(tensor)) return outputs_.emplace_back(tensor);
  at::Tensor stand_in = input(tensor);
  deliver(stand_in, tensor);
  return stand_in;
}

void Staging::deliver(at::Tensor stand_in, at::Tensor tensor) {
  TORCH_CHECK_VALUE(at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
                    "cgx cannot write to a tensor whose elements share memory (shape ",
                    tensor.sizes(), ", strides ", tensor.strides(), "): clone() it first");
  outputs_.push_back(tensor);
  copies_.emplace_back(std::move(stand_in), std::move(tensor));
}

c10::intrusive_ptr<c10d::Work> Staging::finish(c10::intrusive_ptr<c10d::Work> work) {
  if (copies_.empty()) return work;
  auto delivery = std::make_shared<Delivery>(std::move(outputs_), std::move(copies_));
  if (!work) {  // a backend may return none for a synchronous call
    delivery->run();
    return work;
  }
  try {
    // A caller may drop the work and rely on a later barrier.
    work->getFuture()->addCallback([delivery](Future& done) {
      if (!done.hasError()) delivery->run();
    });
  } catch (const c10::Error&) {
    // It has no future, and so it must be waited for on gloo too.
  }
  return c10::make_intrusive<StagedWork>(std::move(work), std::move(delivery));
}

}  // namespace cgx
