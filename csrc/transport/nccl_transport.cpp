#include "transport/nccl_transport.h"

namespace cgx {
namespace {

class NcclTransfer final : public Transfer {
 public:
  explicit NcclTransfer(c10::intrusive_ptr<c10d::Work> work) : work_(std::move(work)) {}
  void wait() override { work_->wait(); }

 private:
  const c10::intrusive_ptr<c10d::Work> work_;
};

}  // namespace

std::vector<at::Tensor> NcclTransport::by_peer(const std::vector<Message>& messages) const {
  std::vector<at::Tensor> views(nccl_.getSize(), scratch_.narrow(0, 0, 0));
  for (const Message& message : messages) {
    views[message.peer] = scratch_.narrow(0, message.offset, message.bytes);
  }
  return views;
}

// An all-to-all is one group of sends and receives on the group's main communicator. Separate
// send and recv calls would open a communicator per pair of ranks.
std::unique_ptr<Transfer> NcclTransport::exchange(const std::vector<Message>& sends,
                                                  const std::vector<Message>& receives) {
  std::vector<at::Tensor> outputs = by_peer(receives), inputs = by_peer(sends);
  c10d::AllToAllOptions options;
  options.asyncOp = true;
  c10::intrusive_ptr<c10d::Work> work = nccl_.alltoall(outputs, inputs, options);
  TORCH_CHECK(work, "NCCL is coalescing calls, which would send bytes before they are coded");
  return std::make_unique<NcclTransfer>(std::move(work));
}

}  // namespace cgx
