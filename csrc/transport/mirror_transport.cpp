#include "transport/mirror_transport.h"

#include <functional>

namespace cgx {
namespace {

void copy_messages(const std::vector<Message>& messages, const at::Tensor& from,
                   const at::Tensor& to) {
  int64_t last = -1;
  for (const Message& message : messages) {
    if (message.offset == last) continue;  // the allgather sends everyone the same bytes
    to.narrow(0, message.offset, message.bytes)
        .copy_(from.narrow(0, message.offset, message.bytes));
    last = message.offset;
  }
}

struct MirrorTransfer final : Transfer {
  void wait() override {
    inner->wait();
    deliver();
  }

  std::unique_ptr<Transfer> inner;
  std::function<void()> deliver;
};

}  // namespace

std::unique_ptr<Transfer> MirrorTransport::exchange(const std::vector<Message>& sends,
                                                    const std::vector<Message>& receives) {
  copy_messages(sends, scratch_, mirror_);
  auto transfer = std::make_unique<MirrorTransfer>();
  transfer->inner = host_.exchange(sends, receives);
  transfer->deliver = [this, receives] { copy_messages(receives, mirror_, scratch_); };
  return transfer;
}

}  // namespace cgx
