// The entry point of each compiled copy of kernels.cpp.
#pragma once

#include "codec/coder.h"

namespace cgx::cpu {

// Runs `pass` on segments [begin, end) of the batch.
using Kernel = void(Pass pass, const Batch& batch, int begin, int end);

// clang-format off
namespace baseline { Kernel run; }
namespace avx2 { Kernel run; }
namespace avx512 { Kernel run; }
namespace neon { Kernel run; }
// clang-format on

}  // namespace cgx::cpu
