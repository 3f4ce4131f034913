// Moves bytes over gloo, with the stream semantics of ProcessGroupNCCL.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device.h"

namespace fake {

class Nccl final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  struct Options : Backend::Options {
    Options() : Backend::Options("nccl") {}
  };

  Nccl(c10::intrusive_ptr<Backend> gloo, c10::intrusive_ptr<Options> options)
      : Backend(gloo->getRank(), gloo->getSize()),
        gloo_(std::move(gloo)),
        options_(std::move(options)) {}

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions&) override {
    TORCH_CHECK(std::ssize(outputs) == size_ && std::ssize(inputs) == size_);
    startCoalescing();
    for (int peer = 0; peer < size_; ++peer) {
      if (inputs[peer].numel() > 0) add(&Backend::send, inputs[peer], peer);
      if (outputs[peer].numel() > 0) add(&Backend::recv, outputs[peer], peer);
    }
    return launch();
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    calls.push_back("allreduce");
    batch_.push_back([this, opts, peeked = Tensors{peek(tensors[0])}]() mutable {
      return gloo_->allreduce(peeked, opts);
    });
    return launch();
  }

  WorkPtr send(Tensors& tensors, int peer, int) override {
    add(&Backend::send, tensors[0], peer);
    return coalescing_ ? nullptr : launch();
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    add(&Backend::recv, tensors[0], peer);
    return coalescing_ ? nullptr : launch();
  }

  WorkPtr barrier(const c10d::BarrierOptions&) override {
    calls.push_back("barrier");
    batch_.push_back([this] { return gloo_->barrier(); });
    WorkPtr work = launch();
    streams.run_to(streams.mark(stream_));
    return work;
  }

  void startCoalescing() override { coalescing_ = true; }
  WorkPtr endCoalescing() override {
    calls.push_back("batch of " + std::to_string(batch_.size()));
    return launch();
  }

  void eagerConnectSingleDevice(at::Device device) override {
    TORCH_CHECK(getBoundDeviceId() == device);
    calls.push_back("connect");
  }

  void shutdown() override { streams.run_to(streams.mark(stream_)); }
  const std::string getBackendName() const override { return "nccl"; }
  c10::intrusive_ptr<Backend::Options> getBackendOptions() override { return options_; }

  std::vector<std::string> calls;

 private:
  struct Work final : c10d::Work {
    explicit Work(Mark end) : end(end) {}
    bool wait(std::chrono::milliseconds) override {
      streams.wait(current_stream, end);
      return true;
    }
    const Mark end;
  };

  void add(WorkPtr (Backend::*move)(Tensors&, int, int), const at::Tensor& tensor, int peer) {
    TORCH_CHECK(tensor.device() == kDevice && tensor.is_contiguous());
    batch_.push_back([=, this, peeked = Tensors{peek(tensor)}]() mutable {
      return ((*gloo_).*move)(peeked, peer, 0);
    });
  }

  WorkPtr launch() {
    coalescing_ = false;
    streams.wait(stream_, streams.mark(current_stream));
    streams.enqueue(stream_, [batch = std::exchange(batch_, {})] {
      std::vector<WorkPtr> works;
      for (const auto& start : batch) works.push_back(start());
      for (const WorkPtr& work : works) work->wait();
    });
    return c10::make_intrusive<Work>(streams.mark(stream_));
  }

  const c10::intrusive_ptr<Backend> gloo_;
  const c10::intrusive_ptr<Options> options_;
  const int stream_ = streams.create("nccl");
  bool coalescing_ = false;
  std::vector<std::function<WorkPtr()>> batch_;
};

}  // namespace fake
