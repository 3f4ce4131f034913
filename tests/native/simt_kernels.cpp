// The CUDA kernels' own source behind the interface of libcgx_cuda.so.
#include "simt.h"
// The shim comes first.
#include "codec/cuda/kernels.cuh"

extern "C" const char* cgx_launch(cgx::Pass pass, const cgx::Batch* batch, int, void*) {
  cgx::cuda::Kernel* kernel = cgx::cuda::kernel_for(pass, *batch);
  simt::launch(batch->segments, cgx::cuda::kThreads, [&] { kernel(*batch); });
  return nullptr;
}
