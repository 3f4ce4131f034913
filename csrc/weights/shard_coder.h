// Writes and applies the messages that bring a cached copy of one rank's shard up to date.
#pragma once

#include <set>

#include "codec/cpu/cpu_coder.h"
#include "weights/changes.h"

namespace cgx::weights {

// One parameter's part of a shard. They follow one another without gaps.
struct ShardLayer {
  int64_t bytes;
  int value_bytes;
};

// All arrays have the shard's length.
class ShardCoder {
 public:
  // Throws std::invalid_argument for a bad layer. The bytes do not depend on `isa`.
  explicit ShardCoder(const std::vector<ShardLayer>& layers,
                      const std::string& isa = cpu::supported_isas().front());

  // For each layer, whether any of its bits differ.
  std::vector<bool> differing_layers(Bytes shard, Bytes cached) const;

  // Updates the `layers` with these indices. The message is empty if there is nothing to change.
  std::vector<uint8_t> encode(Bytes shard, Bytes cached, const std::set<int>& layers) const;

  // Throws std::invalid_argument for a malformed message.
  // Whoever wrote the message can save time by giving the `shard` that it was made from.
  void apply(Bytes message, std::span<uint8_t> cached, Bytes shard = {}) const;

 private:
  // A stretch of a layer that fits the processor's cache, and chooses its own kind of code.
  struct Block {
    int layer, value_bytes;
    int64_t offset, bytes;
  };

  const Kernels& kernels_;
  std::vector<Block> blocks_;
  const size_t layers_;
  int64_t bytes_ = 0;
};

}  // namespace cgx::weights
