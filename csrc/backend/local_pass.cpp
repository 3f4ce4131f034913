#include "backend/local_pass.h"

#include "backend/device_context.h"
#include "backend/engine.h"

namespace cgx {

LocalPass::LocalPass(const Span& span, const at::Tensor& like, int rank, int world, int owner,
                     std::unique_ptr<Coder> coder)
    : coder_(std::move(coder)) {
  TORCH_CHECK_VALUE(world >= 2 && rank >= 0 && rank < world && owner >= 0 && owner < world, "rank ",
                    rank, " and owner ", owner, " must be among 2 or more ranks, not ", world);
  plan_ = make_single_owner_plan(span, to_dtype(like.scalar_type()), rank, world, owner);
  runs_ = upload_runs(plan_, like.device());
}

void LocalPass::run(Pass pass, const at::Tensor& data, const at::Tensor& inbox,
                    const at::Tensor& outbox, int divisor,
                    const std::optional<Residuals>& residuals) {
  if (residuals) residuals->check(data);
  for (const at::Tensor& tensor : {data, inbox, outbox}) {
    TORCH_CHECK_VALUE(tensor.device() == runs_.device() && tensor.is_contiguous(),
                      "expected contiguous tensors on ", runs_.device());
  }
  TORCH_CHECK_VALUE(data.numel() == plan_.length && to_dtype(data.scalar_type()) == plan_.dtype,
                    "the data do not match the span");
  for (const at::Tensor& box : {inbox, outbox}) {
    TORCH_CHECK_VALUE(box.numel() == plan_.world * slot_bytes(), "a box needs one slot per rank");
  }
  const RunRange& all = plan_.pieces[0].own;
  if (all.segments == 0) return;
  coder_->run(pass,
              {static_cast<const Run*>(runs_.data_ptr()), all.count, all.segments, plan_.dtype,
               data.data_ptr(), inbox.data_ptr<uint8_t>(), outbox.data_ptr<uint8_t>(), slot_bytes(),
               plan_.rank, plan_.world, divisor, 0, to_feedback(residuals)});
}

}  // namespace cgx
