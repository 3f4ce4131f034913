// The interface of a library of device kernels. It is plain C, so that the library needs neither
// torch nor a rebuild when torch changes, and the rest of CGX needs no CUDA to build.
#pragma once

#include "codec/coder.h"

namespace cgx {

// Enqueues `pass` on `stream`. All of the batch's pointers are the device's. Returns null, or a
// description of the error that is never freed.
using LaunchKernel = const char*(Pass pass, const Batch* batch, int device, void* stream);

}  // namespace cgx
