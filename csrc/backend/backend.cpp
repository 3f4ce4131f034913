#include "backend/backend.h"

#include "backend/device_context.h"
#include "backend/exact_scope.h"
#include "backend/joint_work.h"
#include "backend/staging.h"
#include "transport/sever.h"

namespace cgx {

using Base = c10d::Backend;
using WorkPtr = Backend::WorkPtr;
using Op = c10d::OpType;

// torch.distributed passes a complex tensor as a real view of it.
static bool is_complex_in_disguise(const at::Tensor& tensor) {
  return tensor.is_view() && tensor._base().is_complex();
}

// The tensor whose device chooses the route. The stock backend refuses an empty list.
static at::Tensor first_of(const Backend::Tensors& tensors) {
  return tensors.empty() ? at::empty({0}) : tensors[0];
}

// The program's callback can be the group's last owner, on a thread that gloo's destructor joins.
static void let_go_of_gloo(const Backend::Inner* gloo) {
  is_gloo_worker ? std::thread([gloo] { delete gloo; }).detach() : delete gloo;
}

Backend::Backend(Route gloo, std::optional<Route> nccl, settings::Settings settings,
                 Splitter splitter)
    : Base(gloo.backend->getRank(), gloo.backend->getSize()),
      shared_gloo_(new Inner(gloo.backend), let_go_of_gloo),
      gloo_(std::move(gloo)),
      nccl_(std::move(nccl)),
      settings_(std::move(settings)),
      splitter_(std::move(splitter)),
      monitor_(gloo_.engine->monitor()) {
  if (monitor_) monitor_->on_failure(severing(shared_gloo_));
}

std::vector<const Backend::Route*> Backend::routes() const {
  return nccl_ ? std::vector{&gloo_, &*nccl_} : std::vector{&gloo_};
}

const Backend::Route& Backend::route(c10::Device device) const {
  return device.is_cpu() || !nccl_ ? gloo_ : *nccl_;
}

void Backend::note_use_of(c10::Device device) {
  if (&route(device) != &gloo_) last_used_ = AlignedDevice{device};
}

WorkPtr Backend::issued_on_gloo(WorkPtr work) {
  if (coalescing_) coalescing_->on_gloo.push_back(work);
  return work;
}

WorkPtr Backend::launch_on_nccl(c10::Device device, std::optional<Monitor::Request> request,
                                Tensors outputs, const Launch& launch) {
  note_use_of(device);
  Communicator& nccl = *nccl_->communicator;
  std::shared_ptr<Monitor::Call> call;
  Communicator::Use use;
  try {
    nccl.throw_if_failed();
    if (request) call = nccl.announce(*monitor_, std::move(*request));
    use = nccl.use(device, call.get());
  } catch (const c10::DistBackendError&) {
    if (coalescing_) endCoalescing();  // torch will not, and an open batch holds off the abort
    throw;
  }
  nccl.follow_checks_of(outputs);
  if (coalescing_ && !coalescing_->nccl) use->startCoalescing(), coalescing_->nccl = use;
  WorkPtr work;
  try {
    work = launch();
  } catch (const std::exception& error) {
    if (call) call->report_refusal(error.what());
    throw;
  }
  use.reset(), call.reset();
  if (!coalescing_) return nccl.invalidating_on_failure(work, device, std::move(outputs));
  std::ranges::move(outputs, std::back_inserter(coalescing_->nccl_outputs));
  return work;
}

WorkPtr Backend::checked(const Named& call, c10::Device device, std::chrono::milliseconds timeout,
                         Tensors outputs, Launch launch) {
  ++exact_calls_;
  if (!monitor_) return unchecked(device, std::move(outputs), launch);
  const bool on_gloo = &route(device) == &gloo_;
  Monitor::Request request{on_gloo ? Monitor::kOverGloo : Monitor::kOverNccl,
                           signature_of(call),
                           timeout,
                           {call.sends, call.expects}};
  if (!on_gloo) {
    return launch_on_nccl(device, std::move(request), call.writes ? outputs : Tensors(), launch);
  }
  return issued_on_gloo(launch_when_agreed(monitor_, shared_gloo_, std::move(request), call.type,
                                           device, std::move(outputs), std::move(launch)));
}

WorkPtr Backend::unchecked(c10::Device device, Tensors outputs, const Launch& launch) {
  if (&route(device) != &gloo_) return launch_on_nccl(device, {}, std::move(outputs), launch);
  if (monitor_) monitor_->throw_if_failed();
  return issued_on_gloo(launch());
}

template <class Method, class CallOptions>
WorkPtr Backend::in_place(Named call, Method method, Tensors& tensors, const CallOptions& opts) {
  Staging staging;
  Tensors staged = staging.output(tensors);
  const at::Tensor like = first_of(tensors);
  const Inner backend = route(like.device()).backend;
  call.tensors = tensors;
  return checked(call, like.device(), opts.timeout, tensors,
                 [=]() mutable { return staging.finish((*backend.*method)(staged, opts)); });
}

// The last of `rest` is the call's options.
template <class Method, class Outputs, class Inputs, class... Rest>
WorkPtr Backend::out_of_place(const Named& call, const at::Tensor& like, Method method,
                              Outputs& outputs, Inputs& inputs, Rest... rest) {
  Staging staging;
  Outputs staged_outputs = staging.output(outputs);
  Inputs staged_inputs = staging.input(inputs);
  const Inner backend = route(like.device()).backend;
  const auto timeout = std::get<sizeof...(Rest) - 1>(std::tie(rest...)).timeout;
  return checked(call, like.device(), timeout, staging.outputs(), [=]() mutable {
    return staging.finish((*backend.*method)(staged_outputs, staged_inputs, rest...));
  });
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  const bool average = opts.reduceOp == c10d::ReduceOp::AVG;
  const bool may_compress = claims_ == 0 || (serves_script_hook_ && asks_before_compressing);
  if (may_compress && !coalescing_ && (average || opts.reduceOp == c10d::ReduceOp::SUM) &&
      tensors.size() == 1 && is_compressible(tensors[0]) && !is_complex_in_disguise(tensors[0]) &&
      !ExactScope::active()) {
    const settings::Settings settings = settings_.refreshed();
    warn_if_adaptive(settings);
    if (settings.coding(tensors[0].numel()).codec != Codec::kExact) {
      if (const auto chosen =
              asks_before_compressing ? choose_settings(getGroupUid(), settings) : settings) {
        return engine(tensors[0].device())->all_reduce(tensors[0], *chosen, average, opts.timeout);
      }
    }
  }
  return in_place({"all_reduce", Op::ALLREDUCE, {}, op_is(opts.reduceOp)}, &Base::allreduce,
                  tensors, opts);
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return in_place({"all_reduce", Op::_ALLREDUCE_SPARSE, {}, op_is(opts.reduceOp)},
                  &Base::allreduce_sparse, tensors, opts);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& opts) {
  return in_place({"all_reduce_coalesced", Op::ALLREDUCE_COALESCED, {}, op_is(opts.reduceOp)},
                  &Base::allreduce_coalesced, tensors, opts);
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  Named call{"broadcast", Op::BROADCAST, {}, root_is(opts.rootRank)};
  call.writes = rank_ != opts.rootRank;
  return in_place(std::move(call), &Base::broadcast, tensors, opts);
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  Named call{"reduce", Op::REDUCE, {}, op_is(opts.reduceOp) + ", " + root_is(opts.rootRank)};
  call.writes = rank_ == opts.rootRank;
  return in_place(std::move(call), &Base::reduce, tensors, opts);
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& opts) {
  return out_of_place({"all_gather", Op::ALLGATHER, outputs.empty() ? inputs : outputs[0]},
                      first_of(inputs), &Base::allgather, outputs, inputs, opts);
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& opts) {
  return out_of_place({"all_gather_into_tensor", Op::_ALLGATHER_BASE, input}, input,
                      &Base::_allgather_base, output, input, opts);
}

WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& opts) {
  return out_of_place({"all_gather_coalesced", Op::ALLGATHER_COALESCED, inputs}, first_of(inputs),
                      &Base::allgather_coalesced, outputs, inputs, opts);
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& opts) {
  return out_of_place({"coalesced all_gather_into_tensor", Op::COALESCED, inputs}, first_of(inputs),
                      &Base::allgather_into_tensor_coalesced, outputs, inputs, opts);
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  return out_of_place({"gather", Op::GATHER, inputs, root_is(opts.rootRank)}, first_of(inputs),
                      &Base::gather, outputs, inputs, opts);
}

#ifdef CGX_HAS_GATHER_SINGLE
WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input,
                               const c10d::GatherOptions& opts) {
  return out_of_place({"gather_single", Op::GATHER, input, root_is(opts.rootRank)}, input,
                      &Base::gather_single, output, input, opts);
}
#endif

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) {
  return out_of_place({"scatter", Op::SCATTER, outputs, root_is(opts.rootRank)}, first_of(outputs),
                      &Base::scatter, outputs, inputs, opts);
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& opts) {
  return out_of_place({"reduce_scatter", Op::REDUCE_SCATTER, inputs.empty() ? outputs : inputs[0],
                       op_is(opts.reduceOp)},
                      first_of(outputs), &Base::reduce_scatter, outputs, inputs, opts);
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& opts) {
  if (claims_ == 0 && is_compressible(input) && !ExactScope::active() &&
      settings_.coding(input.numel()).codec != Codec::kExact) {
    TORCH_WARN_ONCE(
        "CGX_COMPRESSION_QUANTIZATION_BITS is set, but the \"cgx\" backend alone does not ",
        "compress reduce_scatter, which FSDP uses: start the script with `python -m cgx_py run`, ",
        "or call cgx_py.register(model)");
  }
  return out_of_place(
      {"reduce_scatter_tensor", Op::_REDUCE_SCATTER_BASE, input, op_is(opts.reduceOp)}, input,
      &Base::_reduce_scatter_base, output, input, opts);
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& opts) {
  return out_of_place(
      {"coalesced reduce_scatter_tensor", Op::COALESCED, inputs, op_is(opts.reduceOp)},
      first_of(inputs), &Base::reduce_scatter_tensor_coalesced, outputs, inputs, opts);
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<int64_t>& output_splits,
                               std::vector<int64_t>& input_splits,
                               const c10d::AllToAllOptions& opts) {
  return out_of_place({"all_to_all_single",
                       Op::ALLTOALL_BASE,
                       input,
                       {},
                       values_by_rank(input, input_splits, size_),
                       values_by_rank(output, output_splits, size_)},
                      input, &Base::alltoall_base, output, input, output_splits, input_splits,
                      opts);
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  const Named call{"all_to_all",
                   Op::ALLTOALL,
                   inputs,
                   {},
                   values_by_rank(inputs, size_),
                   values_by_rank(outputs, size_)};
  const at::Tensor like = first_of(inputs);
  if (&route(like.device()) != &gloo_) {
    return out_of_place(call, like, &Base::alltoall, outputs, inputs, opts);
  }
  // gloo has no list form in torch 2.11, and later ones need equal sizes.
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
  return checked(call, like.device(), opts.timeout, outputs, [=, gloo = gloo_.backend]() mutable {
    return staging.finish(gloo->alltoall_base(output, input, output_splits, input_splits, opts));
  });
}

WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  Tensors staged = Staging().input(tensors);
  const c10::Device device = first_of(tensors).device();
  return unchecked(device, {}, [&] { return route(device).backend->send(staged, peer, tag); });
}

template <class Method, class... Rest>
WorkPtr Backend::receive(Method method, Tensors& tensors, Rest... rest) {
  Staging staging;
  Tensors staged = staging.output(tensors);
  const c10::Device device = first_of(tensors).device();
  return unchecked(device, tensors, [&] {
    return staging.finish((*route(device).backend.*method)(staged, rest...));
  });
}

WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  return receive(&Base::recv, tensors, peer, tag);
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return receive(&Base::recvAnysource, tensors, tag);
}

// opts.device does not get through torch's dispatcher. Without a named device NCCL would guess one.
WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
  if (!nccl_ || (opts.device_ids.empty() && !getBoundDeviceId())) return barrier_over_gloo(opts);
  const c10::Device device =
      getBoundDeviceId()
          ? *getBoundDeviceId()
          : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(opts.device_ids[0]));
  if (const WorkPtr compressed = gloo_.engine->pending()) compressed->wait();
  if (const WorkPtr compressed = nccl_->engine->pending()) compressed->synchronize();
  return checked({"barrier", Op::BARRIER}, device, opts.timeout, {},
                 [&] { return nccl_->backend->barrier(opts); });
}

// It ends only after this rank's earlier calls, as gloo's does, and after all that the current
// stream has been given, as NCCL's does.
WorkPtr Backend::barrier_over_gloo(const c10d::BarrierOptions& opts) {
  if (const c10::Device device = last_used_.load().device; !device.is_cpu()) {
    if (const WorkPtr compressed = nccl_->engine->pending()) compressed->synchronize();
    current_stream(device).synchronize();
  }
  const WorkPtr compressed = gloo_.engine->pending();
  WorkPtr barrier = checked({"barrier", Op::BARRIER}, c10::kCPU, opts.timeout, {},
                            [opts, gloo = gloo_.backend] { return gloo->barrier(opts); });
  if (!compressed) return barrier;
  return c10::make_intrusive<JointWork>(c10d::OpType::BARRIER, std::vector{compressed, barrier});
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) {
  // gloo numbers its calls as they arrive, so this one must not overtake those that are held back.
  if (monitor_) monitor_->await_continuations(Monitor::kOverGloo, opts.timeout);
  gloo_.backend->monitoredBarrier(opts, wait_all_ranks);
}

void Backend::startCoalescing() { coalescing_ = Coalescing(); }

WorkPtr Backend::endCoalescing() {
  Coalescing batch = std::exchange(coalescing_, std::nullopt).value_or(Coalescing());
  if (batch.nccl) {
    WorkPtr work = std::exchange(batch.nccl, nullptr)->endCoalescing();
    work = nccl_->communicator->invalidating_on_failure(std::move(work), last_used_.load().device,
                                                        std::move(batch.nccl_outputs));
    if (batch.on_gloo.empty()) return work;
    if (work) batch.on_gloo.push_back(std::move(work));
  }
  return c10::make_intrusive<JointWork>(c10d::OpType::COALESCED, std::move(batch.on_gloo));
}

// The subgroup connects by itself rather than through ncclCommSplit, so other ranks take no part.
Backend::Inner Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                              const std::vector<int>& ranks,
                              const c10::intrusive_ptr<Options>& opts) {
  if (std::ranges::find(ranks, rank_) == ranks.end()) return nullptr;
  if (const auto last = last_split_.lock(); last && last->store == store) {
    return Inner::reclaim_copy(last->child);
  }
  const c10::intrusive_ptr<Backend> child = splitter_(store, ranks, opts);
  if (const auto device = getBoundDeviceId()) child->eagerConnectSingleDevice(*device);
  last_split_ = child->origin_ = std::make_shared<Split>(Split{store, child.get()});
  return child;
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  if (!nccl_) return;
  nccl_->backend->setBoundDeviceId(device);
  nccl_->backend->eagerConnectSingleDevice(device);
}

// gloo's own count lags by the calls that are held back, and includes the engine's messages.
uint64_t Backend::getSequenceNumberForGroup() { return exact_calls_; }

void Backend::setGroupUid(const std::string& uid) {
  Base::setGroupUid(uid);
  for (const Route* each : routes()) each->backend->setGroupUid(uid);
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  for (const Route* each : routes()) {
    each->backend->setTimeout(timeout);
    each->engine->set_timeout(timeout);
  }
}

void Backend::shutdown() {
  last_used_ = AlignedDevice{c10::kCPU};
  for (const Route* each : routes()) each->engine->shutdown();
  if (monitor_) monitor_->stop();
  if (nccl_) nccl_->communicator->await_abort();
  for (const Route* each : routes()) {
    if (splitter_) each->backend->shutdown();
  }
}

void Backend::abort() {
  if (nccl_) nccl_->communicator->abort();  // first, since a launch may be stuck in it
  if (monitor_) monitor_->settle(kNoTimeout, "aborted the group");
  for (const Route* each : routes()) each->engine->abort();
  if (splitter_) gloo_.backend->abort();
  if (monitor_) monitor_->stop(/*in_haste=*/true);
}

}  // namespace cgx
