// One work that stands for several.
#pragma once

#include <algorithm>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace cgx {

class JointWork final : public c10d::Work {
 public:
  JointWork(c10d::OpType type, std::vector<c10::intrusive_ptr<c10d::Work>> works)
      : Work(-1, type), works_(std::move(works)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    return std::ranges::all_of(works_, [&](const auto& work) { return work->wait(timeout); });
  }

  bool isCompleted() override {
    return std::ranges::all_of(works_, [](const auto& work) { return work->isCompleted(); });
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    using Future = c10::ivalue::Future;
    c10::List<c10::intrusive_ptr<Future>> all(c10::FutureType::create(c10::ListType::ofTensors()));
    for (const auto& work : works_) all.push_back(work->getFuture());
    return c10::collectAll(all)->then(
        [](Future& done) {
          done.value();  // throws the first error
          return c10::IValue(std::vector<at::Tensor>());
        },
        c10::ListType::ofTensors());
  }

 private:
  const std::vector<c10::intrusive_ptr<c10d::Work>> works_;
};

}  // namespace cgx
