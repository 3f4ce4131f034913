#include "weights/shard_coder.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace cgx::weights {
namespace {

// The byte that starts each block of a message.
enum Kind : uint8_t { kSame, kRaw, kChanges };

constexpr int64_t kBlockValues = 1 << 16;

// Shared by a thread's coders, of which there is one for each FSDP module.
ChangeCoder& changes() {
  static thread_local ChangeCoder own;
  return own;
}

const Kernels& kernels_for(const std::string& isa) {
  cpu::require_isa(isa);
#if defined(__x86_64__)
  if (isa == "avx512") return avx512::kKernels;
  if (isa == "avx2") return avx2::kKernels;
#elif defined(__aarch64__)
  if (isa == "neon") return neon::kKernels;
#endif
  return baseline::kKernels;
}

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

}  // namespace

ShardCoder::ShardCoder(const std::vector<ShardLayer>& layers, const std::string& isa)
    : kernels_(kernels_for(isa)), layers_(layers.size()) {
  for (int index = 0; index < std::ssize(layers); ++index) {
    const auto [bytes, size] = layers[index];
    require((size == 1 || size == 2 || size == 4) && bytes >= 0 && bytes % size == 0,
            "a layer must have whole values of 1, 2 or 4 bytes");
    const int64_t most = kBlockValues * size;
    for (int64_t done = 0; done < bytes; done += most) {
      blocks_.push_back({index, size, bytes_ + done, std::min(most, bytes - done)});
    }
    bytes_ += bytes;
  }
}

std::vector<bool> ShardCoder::differing_layers(Bytes shard, Bytes cached) const {
  require(std::ssize(shard) == bytes_ && std::ssize(cached) == bytes_,
          "the shard does not have the size of its layers");
  std::vector<bool> differs(layers_);
  for (const Block& block : blocks_) {
    if (!differs[block.layer])
      differs[block.layer] = memcmp(&shard[block.offset], &cached[block.offset], block.bytes) != 0;
  }
  return differs;
}

std::vector<uint8_t> ShardCoder::encode(Bytes shard, Bytes cached,
                                        const std::set<int>& layers) const {
  require(std::ssize(shard) == bytes_ && std::ssize(cached) == bytes_,
          "the shard does not have the size of its layers");
  std::vector<uint8_t> out;
  for (const Block& block : blocks_) {
    const Bytes values = shard.subspan(block.offset, block.bytes);
    const Bytes old = cached.subspan(block.offset, block.bytes);
    if (!layers.contains(block.layer) || memcmp(values.data(), old.data(), old.size()) == 0) {
      out.push_back(kSame);
      continue;
    }
    out.push_back(kChanges);
    // Saving less than a quarter is not worth the decoder's time.
    if (!changes().encode(kernels_, values, old, block.value_bytes, block.bytes * 3 / 4, out)) {
      out.back() = kRaw;
      out.insert(out.end(), values.begin(), values.end());
    }
  }
  if (out.size() == blocks_.size()) out.clear();
  return out;
}

void ShardCoder::apply(Bytes message, std::span<uint8_t> cached, Bytes shard) const {
  require(std::ssize(cached) == bytes_ && (shard.empty() || shard.size() == cached.size()),
          "the shard does not have the size of its layers");
  if (message.empty()) return;
  const auto take = [&](size_t bytes) {
    require(bytes <= message.size(), "cgx: a message of weights is too short");
    return std::exchange(message, message.subspan(bytes)).first(bytes);
  };
  for (const Block& block : blocks_) {
    const std::span<uint8_t> values = cached.subspan(block.offset, block.bytes);
    const uint8_t kind = take(1)[0];
    if (kind == kRaw) {
      memcpy(values.data(), take(values.size()).data(), values.size());
    } else if (kind == kChanges) {
      const Bytes code = take(ChangeCoder::code_in(message).size());
      if (shard.empty()) {
        changes().apply(kernels_, code, block.value_bytes, values);
      } else {
        memcpy(values.data(), &shard[block.offset], values.size());
      }
    } else {
      require(kind == kSame, "cgx: a message of weights is malformed");
    }
  }
  require(message.empty(), "cgx: a message of weights is too long");
}

}  // namespace cgx::weights
