// Makes torch's spare device type run on the deferred streams, so that c10's own streams, events,
// guards and futures are the ones under test. Its memory is the host's.
#pragma once

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/library.h>

#include <set>

#include "streams.h"

namespace fake {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
inline const c10::Device kDevice(kType, 0);

inline c10::Stream to_torch(int stream) {
  return c10::Stream(c10::Stream::UNSAFE, kDevice, stream);
}
inline int from_torch(const c10::Stream& stream) { return static_cast<int>(stream.id()); }

// The tensor's memory as a CPU tensor that does not keep it alive.
inline at::Tensor peek(const at::Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                       tensor.options().device(at::kCPU));
}

// Like CUDA's caching allocator, it lets the stream that allocated a block reuse it once it is
// released and any recorded streams are done with it. Here, reuse is always an overwrite.
struct Allocator final : c10::Allocator {
  struct Block {
    std::vector<uint8_t> bytes;
    int stream;
    std::set<int> also_used_by;
  };

  static void release(void* context) {
    auto* block = static_cast<Block*>(context);  // kept for good, for those who come too late
    for (const int user : block->also_used_by) {
      if (!forget_recorded_streams)
        streams.enqueue(block->stream, [mark = streams.mark(user)] { streams.run_to(mark); });
    }
    streams.enqueue(block->stream, [block] { std::ranges::fill(block->bytes, 0); });
  }

  c10::DataPtr allocate(size_t size) override {
    allocated += size;
    auto* block = new Block{std::vector<uint8_t>(size + 1, 0), current_stream, {}};
    return {block->bytes.data(), block, release, kDevice};
  }

  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not simulated"); }

  static inline bool forget_recorded_streams = false;
  static inline std::atomic<size_t> allocated = 0;
};

inline Allocator allocator;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static Mark mark_of(void* event) { return event ? *static_cast<Mark*>(event) : Mark(); }

  c10::DeviceType type() const override { return kType; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }

  c10::Stream getStream(c10::Device) const override { return to_torch(current_stream); }
  c10::Stream getNewStream(c10::Device, int) const override {
    return to_torch(streams.create("caller"));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool urgent) const override {
    return to_torch(streams.create(urgent ? "side" : "callback"));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return to_torch(std::exchange(current_stream, from_torch(stream)));
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return reinterpret_cast<void*>(stream.id());
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    streams.run_to(streams.mark(from_torch(stream)));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    delete static_cast<Mark*>(*event);
    *event = new Mark(streams.mark(from_torch(stream)));
  }
  void block(void* event, const c10::Stream& stream) const override {
    streams.wait(from_torch(stream), mark_of(event));
  }
  bool queryEvent(void* event) const override { return streams.reached(mark_of(event)); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Mark*>(event);
  }
  double elapsedTime(void*, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(queryEvent(end), "asked for the time of an event that has not happened");
    return 1.0;
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    auto* block = static_cast<Allocator::Block*>(data.get_context());
    if (from_torch(stream) != block->stream) block->also_used_by.insert(from_torch(stream));
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

inline const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

inline at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>,
                        std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, dtype.value_or(at::kFloat), format);
}

inline at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                                std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                                std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys,
                                           dtype.value_or(at::kFloat));
}

inline at::Tensor as_strided(const at::Tensor& self, at::IntArrayRef size, at::IntArrayRef stride,
                             std::optional<int64_t> offset) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(self.storage()), self.key_set(), self.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride,
                                                    offset.value_or(self.storage_offset()));
  return view;
}

inline at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const at::Tensor source = from.is_cpu() ? from.clone() : peek(from);
  streams.enqueue(current_stream, [source, target = peek(to)] {
    const c10::InferenceMode no_autograd;
    target.copy_(source);
  });
  if (to.is_cpu() || (from.is_cpu() && !non_blocking)) streams.run_to(streams.mark(current_stream));
  return to;
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("as_strided", as_strided);
  m.impl("_copy_from", copy_from);
}

}  // namespace fake
