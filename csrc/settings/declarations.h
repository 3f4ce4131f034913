// Every setting, declared once. Parsing, `python -m cgx_py info` and the table in docs/settings.md
// all come from here.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "codec/format.h"

namespace cgx::settings {

// Who asks. Only the defaults differ.
enum class Use { kHook, kCall, kBackend };

enum class Kind { kBits, kInteger, kFlag, kChoice, kFraction, kText };

struct Declaration {
  std::string_view variable;
  std::string_view key;  // the argument's name, if there is one
  Kind kind;
  std::array<std::string_view, 3> defaults;  // by Use; the first serves for any that is empty
  std::string_view help;
  std::string_view choices = {};  // separated by spaces
  uint64_t min = 0;
  uint64_t max = 0;
};

constexpr int kExactBits = 32;
constexpr int kSmallestCompressed = 16;
// The scratch caps where none is set. On a GPU, fewer and larger messages are worth the memory.
constexpr int kHostScratchMb = 64, kDeviceScratchMb = 256;

// In the order of kDeclarations.
enum Id {
  kBits,
  kMaxError,
  kMinBits,
  kCodec,
  kBucketSize,
  kStochastic,
  kErrorFeedback,
  kPrecondition,
  kMinimalSize,
  kSkipIncompleteBuckets,
  kSeed,
  kFusionBufferMb,
  kWeightCache,
  kWeightBits,
  kDisable,
};

// clang-format off
inline constexpr Declaration kDeclarations[] = {
    {.variable = "CGX_COMPRESSION_QUANTIZATION_BITS", .key = "bits", .kind = Kind::kBits,
     .defaults = {"4", "4", "32"},
     .help = "Bits per value. auto lets the DDP hook choose them by the link's speed.",
     .choices = "auto"},
    {.variable = "CGX_COMPRESSION_MAX_ERROR", .key = "max_error", .kind = Kind::kFraction,
     .defaults = {},
     .help = "Lets the DDP hook choose each layer's bits by a bound on its relative L2 error."},
    {.variable = "CGX_COMPRESSION_MIN_BITS", .key = "min_bits", .kind = Kind::kInteger,
     .defaults = {},
     .help = "The fewest bits that auto or max_error may choose. Unset: 4 for auto, 1 for max_error.",
     .min = 1, .max = kMaxBits},
    {.variable = "CGX_COMPRESSION_CODEC", .key = "codec", .kind = Kind::kChoice,
     .defaults = {"hadamard", "hadamard", "maxmin"},
     .help = "hadamard is for gradients, maxmin for arbitrary tensors.",
     .choices = "hadamard maxmin"},
    {.variable = "CGX_COMPRESSION_BUCKET_SIZE", .key = "bucket_size", .kind = Kind::kInteger,
     .defaults = {"512"},
     .help = "maxmin's values per scale. Selects maxmin.",
     .min = kMinBucket, .max = kMaxSegment},
    {.variable = "CGX_COMPRESSION_STOCHASTIC", .key = "stochastic", .kind = Kind::kFlag,
     .defaults = {"0"},
     .help = "Unbiased rounding for maxmin. Selects maxmin."},
    {.variable = "CGX_COMPRESSION_ERROR_FEEDBACK", .key = "error_feedback", .kind = Kind::kFlag,
     .defaults = {"0"},
     .help = "Add what quantization lost to the next step. For the DDP hook."},
    {.variable = "CGX_COMPRESSION_PRECONDITION", .key = "precondition", .kind = Kind::kFlag,
     .defaults = {"0"},
     .help = "Scale each value by its history, as Adam does. For the DDP hook with hadamard; takes 2 bytes per value."},
    {.variable = "CGX_COMPRESSION_MINIMAL_SIZE", .key = "", .kind = Kind::kInteger,
     .defaults = {"16"},
     .help = "Tensors and layers with fewer values stay exact. Those under 16 always do.",
     .min = 0, .max = INT64_MAX},
    {.variable = "CGX_COMPRESSION_SKIP_INCOMPLETE_BUCKETS", .key = "", .kind = Kind::kFlag,
     .defaults = {"0"},
     .help = "Send each layer's last, partial bucket exact."},
    {.variable = "CGX_SEED", .key = "seed", .kind = Kind::kInteger,
     .defaults = {"0"},
     .help = "Seeds the codecs and quantize-dropout. The same on every rank. torch's generators are never used.",
     .min = 0, .max = UINT64_MAX},
    {.variable = "CGX_FUSION_BUFFER_SIZE_MB", .key = "", .kind = Kind::kInteger,
     .defaults = {},
     .help = "Cap on a group's scratch memory, in MiB. Unset: 256 over NCCL, otherwise 64.",
     .min = 1, .max = 1 << 20},
    {.variable = "CGX_WEIGHT_CACHE", .key = "weight_cache", .kind = Kind::kFlag,
     .defaults = {"0"},
     .help = "Keep gathered or broadcast weights in host memory, and send only what changed."},
    {.variable = "CGX_WEIGHT_BITS", .key = "weight_bits", .kind = Kind::kBits,
     .defaults = {"32"},
     .help = "Bits per weight that FSDP2 gathers without the cache."},
    {.variable = "CGX_DISABLE", .key = "", .kind = Kind::kFlag,
     .defaults = {"0"},
     .help = "Send everything exact, whatever the other settings and the code say."},
    {.variable = "CGX_SIDE_GROUP_BACKEND", .key = "", .kind = Kind::kChoice,
     .defaults = {},
     .help = "The backend of side_group(). Unset: gloo, or with NCCL_LAUNCH_ORDER_IMPLICIT=1 NCCL for CUDA tensors.",
     .choices = "nccl gloo"},
    {.variable = "CGX_CHECK_COLLECTIVES", .key = "", .kind = Kind::kFlag,
     .defaults = {"1"},
     .help = "Compare calls across ranks, and name the ranks that differ or are missing."},
    {.variable = "CGX_LOG_LEVEL", .key = "", .kind = Kind::kChoice,
     .defaults = {"WARNING"},
     .help = "Level of the cgx_py logger.",
     .choices = "DEBUG INFO WARNING ERROR CRITICAL"},
    {.variable = "CGX_HOST_ID", .key = "", .kind = Kind::kText,
     .defaults = {},
     .help = "Ranks with the same text count as one host. Unset: the same machine and network namespace."},
    {.variable = "CGX_INNER_COMMUNICATOR_TYPE", .key = "", .kind = Kind::kChoice,
     .defaults = {"SHM"},
     .help = "Transport within a host. For CUDA tensors, SHM is NCCL's own.",
     .choices = "SHM NCCL GLOO MPI"},
    {.variable = "CGX_CROSS_COMMUNICATOR_TYPE", .key = "", .kind = Kind::kChoice,
     .defaults = {},
     .help = "Transport between hosts. Unset: NCCL for CUDA tensors, gloo for CPU tensors.",
     .choices = "NCCL GLOO MPI"},
    {.variable = "CGX_INNER_REDUCTION_TYPE", .key = "", .kind = Kind::kChoice,
     .defaults = {"SRA"},
     .help = "Algorithm within a host.",
     .choices = "SRA Ring"},
    {.variable = "CGX_CROSS_REDUCTION_TYPE", .key = "", .kind = Kind::kChoice,
     .defaults = {},
     .help = "Algorithm between hosts. Unset: SRA up to 64 hosts, and TwoLevel beyond.",
     .choices = "SRA Ring TwoLevel"},
    {.variable = "CGX_INTRA_BROADCAST", .key = "", .kind = Kind::kFlag,
     .defaults = {},
     .help = "1: one rank per host talks across hosts. 0: each takes a shard. Unset: 0 over NCCL, otherwise 1."},
    {.variable = "CGX_INTRA_COMPRESS", .key = "", .kind = Kind::kFlag,
     .defaults = {},
     .help = "Compress within a host too. Unset: 0 for GPUs that NVLink joins, otherwise 1."},
};
// clang-format on

}  // namespace cgx::settings
