// One process group's compressed all-reduce, shared by the backend, the hooks and plain calls.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backend/lane.h"
#include "settings/settings.h"

namespace cgx {

// Whether the codecs take this tensor: dense, and fp32, fp16 or bf16.
bool is_compressible(const at::Tensor& tensor);

// Throws unless the codecs take this type.
DType to_dtype(at::ScalarType type);

// Every call is checked before anything is sent, so a refusal leaves the tensor and the group as
// they were. Ranks must make the same calls in the same order.
class Engine {
 public:
  // `group` gives the rank and the size, and `settings` the scratch cap. `watch` is null if
  // calls are not checked, and may serve other engines too.
  static std::shared_ptr<Engine> make(const c10d::Backend& group,
                                      const settings::Settings& settings,
                                      std::unique_ptr<Lane> lane, std::shared_ptr<Watch> watch);

  // For the end of the process. Pending calls get a moment to finish first.
  static void abort_all();
  // For a forked child, which has the parent's engines without their threads. They are never freed.
  static void forget_all();

  std::shared_ptr<Plan> plan(const std::vector<Span>& spans, at::ScalarType type,
                             Collective collective = Collective::kAllReduce);

  c10::intrusive_ptr<c10d::Work> run_plan(const at::Tensor& tensor,
                                          std::shared_ptr<const Plan> plan, int divisor,
                                          uint64_t round, std::shared_ptr<Meter> meter,
                                          std::optional<Residuals> residuals);

  // Treats the tensor as one layer, whose random bits come from a count of such calls.
  c10::intrusive_ptr<c10d::Work> all_reduce(const at::Tensor& tensor,
                                            const settings::Settings& settings, bool average,
                                            std::chrono::milliseconds timeout);

  const std::shared_ptr<Watch>& watch() const { return watch_; }

  // See Lane.
  int64_t scratch_bytes() const { return lane_->scratch_bytes(); }
  c10::intrusive_ptr<c10d::Work> pending() { return lane_->pending(); }
  void set_timeout(std::chrono::milliseconds timeout) {
    lane_->set_timeout(timeout);
    if (watch_) watch_->set_timeout(timeout);
  }
  void shutdown() { lane_->shutdown(); }
  void abort() { lane_->abort(); }

 private:
  Engine(int rank, int world, int64_t scratch_cap, std::unique_ptr<Lane> lane,
         std::shared_ptr<Watch> watch);

  c10::intrusive_ptr<c10d::Work> submit(Job job, std::string_view name);

  const int rank_, world_;
  const int64_t scratch_cap_;
  const std::shared_ptr<Watch> watch_;  // outlives the lane, whose last jobs need it
  std::unique_ptr<Lane> lane_;
  std::atomic<uint64_t> unnamed_calls_ = 0;
};

}  // namespace cgx
