#include "backend/backend.h"

#include "backend/exact_scope.h"
#include "backend/staging.h"

namespace cgx {

using Base = c10d::Backend;
using WorkPtr = Backend::WorkPtr;

Backend::Backend(Inner gloo, std::shared_ptr<Engine> engine, settings::Settings settings)
    : Base(gloo->getRank(), gloo->getSize()),
      gloo_(std::move(gloo)),
      engine_(std::move(engine)),
      settings_(std::move(settings)) {}

Base& Backend::inner(const at::Tensor&) const { return *gloo_; }

Base& Backend::inner(const Tensors& tensors) const {
  return tensors.empty() ? *gloo_ : inner(tensors[0]);
}

template <class Method, class... Rest>
WorkPtr Backend::in_place(Method method, Tensors& tensors, Rest&&... rest) {
  Staging staging;
  Tensors staged = staging.output(tensors);
  return staging.finish((inner(tensors).*method)(staged, rest...));
}

template <class Method, class Outputs, class Inputs, class... Rest>
WorkPtr Backend::out_of_place(Base& backend, Method method, Outputs& outputs, Inputs& inputs,
                              Rest&&... rest) {
  Staging staging;
  Outputs staged_outputs = staging.output(outputs);
  Inputs staged_inputs = staging.input(inputs);
  return staging.finish((backend.*method)(staged_outputs, staged_inputs, rest...));
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  const bool average = opts.reduceOp == c10d::ReduceOp::AVG;
  if (compress_ && (average || opts.reduceOp == c10d::ReduceOp::SUM) && tensors.size() == 1 &&
      is_compressible(tensors[0]) && !ExactScope::active()) {
    const settings::Settings settings = settings_.refreshed();
    if (settings.coding(tensors[0].numel()).codec != Codec::kExact) {
      return engine_->all_reduce(tensors[0], settings, average);
    }
  }
  return in_place(&Base::allreduce, tensors, opts);
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return inner(tensors).allreduce_sparse(tensors, opts);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& opts) {
  return in_place(&Base::allreduce_coalesced, tensors, opts);
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  return in_place(&Base::broadcast, tensors, opts);
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  return in_place(&Base::reduce, tensors, opts);
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& opts) {
  return out_of_place(inner(inputs), &Base::allgather, outputs, inputs, opts);
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& opts) {
  return out_of_place(inner(input), &Base::_allgather_base, output, input, opts);
}

WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& opts) {
  return out_of_place(inner(inputs), &Base::allgather_coalesced, outputs, inputs, opts);
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& opts) {
  return out_of_place(inner(inputs), &Base::allgather_into_tensor_coalesced, outputs, inputs, opts);
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  return out_of_place(inner(inputs), &Base::gather, outputs, inputs, opts);
}

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) {
  return out_of_place(inner(outputs), &Base::scatter, outputs, inputs, opts);
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& opts) {
  return out_of_place(inner(outputs), &Base::reduce_scatter, outputs, inputs, opts);
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& opts) {
  return out_of_place(inner(input), &Base::_reduce_scatter_base, output, input, opts);
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& opts) {
  return out_of_place(inner(inputs), &Base::reduce_scatter_tensor_coalesced, outputs, inputs, opts);
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<int64_t>& output_splits,
                               std::vector<int64_t>& input_splits,
                               const c10d::AllToAllOptions& opts) {
  return out_of_place(inner(input), &Base::alltoall_base, output, input, output_splits,
                      input_splits, opts);
}

// gloo has no list form in torch 2.11, and later ones need equal sizes.
WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  TORCH_CHECK_VALUE(std::ssize(outputs) == size_ && std::ssize(inputs) == size_, "all_to_all got ",
                    inputs.size(), " inputs and ", outputs.size(),
                    " outputs: expected one of each for each of the ", size_, " ranks");
  const c10::NoGradGuard no_grad;
  Tensors flat_inputs;
  std::vector<int64_t> input_splits, output_splits;
  for (int rank = 0; rank < size_; ++rank) {
    for (const at::Tensor& tensor : {inputs[rank], outputs[rank]}) {
      TORCH_CHECK_TYPE(tensor.dtype() == inputs[0].dtype(), "all_to_all got both ",
                       inputs[0].dtype(), " and ", tensor.dtype(), ": expected one dtype");
    }
    flat_inputs.push_back(inputs[rank].reshape(-1));
    input_splits.push_back(inputs[rank].numel());
    output_splits.push_back(outputs[rank].numel());
  }
  at::Tensor input = at::cat(flat_inputs);
  at::Tensor output = input.new_empty({c10::sum_integers(output_splits)});
  const Tensors parts = output.split_with_sizes(output_splits);
  Staging staging;
  for (int rank = 0; rank < size_; ++rank) {
    staging.deliver(parts[rank].view(outputs[rank].sizes()), outputs[rank]);
  }
  return staging.finish(gloo_->alltoall_base(output, input, output_splits, input_splits, opts));
}

WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  Tensors staged = Staging().input(tensors);
  return inner(tensors).send(staged, peer, tag);
}

WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  return in_place(&Base::recv, tensors, peer, tag);
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return in_place(&Base::recvAnysource, tensors, tag);
}

// Like gloo's, it ends only after this rank's earlier calls.
WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
  const WorkPtr compressed = engine_->pending();
  WorkPtr barrier = gloo_->barrier(opts);
  if (!compressed) return barrier;
  using Future = c10::ivalue::Future;
  c10::List<c10::intrusive_ptr<Future>> both(c10::FutureType::create(c10::ListType::ofTensors()));
  both.push_back(compressed->getFuture());
  both.push_back(barrier->getFuture());
  return c10d::Work::create_from_future(c10::collectAll(both)->then(
      [](Future& done) {
        done.value();  // throws either's error
        return c10::IValue(Tensors());
      },
      c10::ListType::ofTensors()));
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) {
  gloo_->monitoredBarrier(opts, wait_all_ranks);
}

void Backend::setGroupUid(const std::string& uid) {
  Base::setGroupUid(uid);
  gloo_->setGroupUid(uid);
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  gloo_->setTimeout(timeout);
  engine_->set_timeout(timeout);
}

void Backend::shutdown() {
  engine_->shutdown();
  gloo_->shutdown();
}

void Backend::abort() {
  engine_->abort();
  gloo_->abort();
}

}  // namespace cgx
