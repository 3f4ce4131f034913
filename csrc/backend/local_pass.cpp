#include "backend/local_pass.h"

#include "backend/engine.h"
#include "codec/cpu/cpu_coder.h"

namespace cgx {

LocalPass::LocalPass(const Span& span, const at::Tensor& like, int rank, int world, int owner,
                     int threads, const std::string& isa)
    : device_(like.device()), coder_(std::make_unique<cpu::CpuCoder>(threads, isa)) {
  TORCH_CHECK_VALUE(world >= 2 && rank >= 0 && rank < world && owner >= 0 && owner < world, "rank ",
                    rank, " and owner ", owner, " must be among 2 or more ranks, not ", world);
  TORCH_CHECK_VALUE(device_.is_cpu(), "no kernels for ", device_);
  plan_ = make_single_owner_plan(span, to_dtype(like.scalar_type()), rank, world, owner);
}

void LocalPass::run(Pass pass, const at::Tensor& data, const at::Tensor& inbox,
                    const at::Tensor& outbox, int divisor) {
  for (const at::Tensor& tensor : {data, inbox, outbox}) {
    TORCH_CHECK_VALUE(tensor.device() == device_ && tensor.is_contiguous(),
                      "expected contiguous tensors on ", device_);
  }
  TORCH_CHECK_VALUE(data.numel() == plan_.length && to_dtype(data.scalar_type()) == plan_.dtype,
                    "the data do not match the span");
  for (const at::Tensor& box : {inbox, outbox}) {
    TORCH_CHECK_VALUE(box.numel() == plan_.world * slot_bytes(), "a box needs one slot per rank");
  }
  const RunRange& all = plan_.pieces[0].own;
  if (all.segments == 0) return;
  coder_->run(
      pass, {plan_.runs.data(), all.count, all.segments, data.data_ptr(), inbox.data_ptr<uint8_t>(),
             outbox.data_ptr<uint8_t>(), slot_bytes(), plan_.rank, plan_.world, divisor, 0});
}

}  // namespace cgx
