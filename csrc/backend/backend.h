// The "cgx" backend. It compresses what qualifies and forwards the rest to a stock backend.
#pragma once

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "backend/checked_launch.h"
#include "backend/communicator.h"
#include "backend/engine.h"
#include "backend/requests.h"

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
#define CGX_HAS_GATHER_SINGLE
#endif

namespace cgx {

class Backend final : public c10d::Backend {
 public:
  using Inner = c10::intrusive_ptr<c10d::Backend>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;

  // A stock backend, and the engine for the same tensors.
  struct Route {
    Inner backend;
    std::shared_ptr<Engine> engine;
    std::shared_ptr<Communicator> communicator = nullptr;  // NCCL's, through which calls launch
  };

  // Makes the backend of a subgroup, which this rank is in.
  using Splitter = std::function<c10::intrusive_ptr<Backend>(
      c10::intrusive_ptr<c10d::Store>, std::vector<int>, c10::intrusive_ptr<Options>)>;

  // Without `nccl`, a device's tensors go over gloo too. Without `splitter`, this stands in front
  // of the backends of a stock group, which shuts them down itself.
  Backend(Route gloo, std::optional<Route> nccl, settings::Settings settings, Splitter splitter);

  // The members join threads that may be waiting for the GIL, and DDP's reducer lets go of its
  // group with the GIL held. The bindings set the function, whose result takes the GIL back.
  ~Backend() override { without_gil_ = release_gil(); }
  static inline std::shared_ptr<void> (*release_gil)() = nullptr;

  const std::shared_ptr<Engine>& engine(c10::Device device) {
    note_use_of(device);
    return route(device).engine;
  }

  // While any claim lasts, a hook says what is a gradient, so plain all_reduce stays exact.
  void leave_compression_to_hooks() { ++claims_; }
  void withdraw_claim() { --claims_; }
  // A hook of the script's own sends gradients by plain all_reduce, in spite of any claim.
  void serve_script_hook() { serves_script_hook_ = true; }
  // Only Python knows whether such a hook is running. So until it shuts down, every backend asks
  // how to compress a call. None keeps it exact. The bindings set the function.
  static inline std::atomic<bool> asks_before_compressing = false;
  static inline std::optional<settings::Settings> (*choose_settings)(
      const std::string& group_name, const settings::Settings& settings) = nullptr;

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& opts) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& opts) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& opts) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override;
#ifdef CGX_HAS_GATHER_SINGLE
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& opts) override;
#endif
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& opts) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& opts) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& opts) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override;
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;
  WorkPtr barrier(const c10d::BarrierOptions& opts) override;
  void monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) override;

  bool supportsCoalescing() const override { return nccl_.has_value(); }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  // With device_id=, torch connects eagerly and DeviceMesh splits groups instead of making them.
  bool supportsSplitting() const override { return splitter_ != nullptr; }
  Inner split(const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
              const c10::intrusive_ptr<Options>& opts) override;
  void eagerConnectSingleDevice(at::Device device) override;

  const std::string getBackendName() const override { return "cgx"; }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return routes().back()->backend->getBackendOptions();
  }
  void setSequenceNumberForGroup() override {}  // the inner backends count from 0 on every rank
  uint64_t getSequenceNumberForGroup() override;
  void waitForPendingWorks() override { routes().back()->backend->waitForPendingWorks(); }
  c10d::ErrorType getError() override { return routes().back()->backend->getError(); }
  void setGroupUid(const std::string& uid) override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void shutdown() override;
  void abort() override;

 private:
  const Route& route(c10::Device device) const;
  void note_use_of(c10::Device device);
  std::vector<const Route*> routes() const;

  // Passes on the work of a call that was made on gloo.
  WorkPtr issued_on_gloo(WorkPtr work);
  // Shows `request` to the monitor, if there is one, and launches the call when that is safe.
  WorkPtr launch_on_nccl(c10::Device device, std::optional<Monitor::Request> request,
                         Tensors outputs, const Launch& launch);
  // These two choose the route. Sends and receives are not collective, so they go unchecked.
  WorkPtr checked(const Named& call, c10::Device device, std::chrono::milliseconds timeout,
                  Tensors outputs, Launch launch);
  WorkPtr unchecked(c10::Device device, Tensors outputs, const Launch& launch);
  WorkPtr barrier_over_gloo(const c10d::BarrierOptions& opts);

  // Forward a call whose tensors are both input and output, or one with separate outputs.
  template <class Method, class CallOptions>
  WorkPtr in_place(Named call, Method method, Tensors& tensors, const CallOptions& opts);
  template <class Method, class Outputs, class Inputs, class... Rest>
  WorkPtr out_of_place(const Named& call, const at::Tensor& like, Method method, Outputs& outputs,
                       Inputs& inputs, Rest... rest);
  template <class Method, class... Rest>
  WorkPtr receive(Method method, Tensors& tensors, Rest... rest);

  // torch does not say for which device a coalesced batch is, so NCCL's starts at its first call.
  struct Coalescing {
    Communicator::Use nccl;
    Tensors nccl_outputs;
    std::vector<WorkPtr> on_gloo;
  };

  std::shared_ptr<void> without_gil_;               // first, to outlast the rest
  const std::shared_ptr<const Inner> shared_gloo_;  // for WeakGloo; it outlasts the monitor
  const Route gloo_;
  const std::optional<Route> nccl_;
  const settings::Settings settings_;
  const Splitter splitter_;
  const std::shared_ptr<Monitor> monitor_;  // null if calls are not checked
  std::atomic<uint64_t> exact_calls_ = 0;
  std::atomic<int> claims_ = 0;
  std::atomic<bool> serves_script_hook_ = false;
  // Aligned, or Clang would need libatomic for it.
  struct alignas(sizeof(c10::Device)) AlignedDevice {
    c10::Device device;
  };
  std::atomic<AlignedDevice> last_used_{AlignedDevice{c10::kCPU}};
  std::optional<Coalescing> coalescing_;
  // torch asks once per device type for the same subgroup, and holds it in between. c10's weak
  // pointer would keep a destroyed subgroup's connections open.
  struct Split {
    c10::intrusive_ptr<c10d::Store> store;
    Backend* child;
  };
  std::shared_ptr<Split> origin_;  // if this is the child
  std::weak_ptr<Split> last_split_;
};

}  // namespace cgx
