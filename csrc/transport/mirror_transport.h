// Carries a device's messages over a transport for host memory, through a mirror of the scratch
// buffer. It blocks on the current stream, so it belongs on a background thread.
#pragma once

#include <ATen/core/Tensor.h>

#include "transport/transport.h"

namespace cgx {

class MirrorTransport final : public Transport {
 public:
  // `host` must be working on `mirror`.
  MirrorTransport(Transport& host, at::Tensor mirror, at::Tensor scratch)
      : host_(host), mirror_(std::move(mirror)), scratch_(std::move(scratch)) {}

  std::unique_ptr<Transfer> exchange(const std::vector<Message>& sends,
                                     const std::vector<Message>& receives) override;

 private:
  Transport& host_;
  const at::Tensor mirror_, scratch_;
};

}  // namespace cgx
