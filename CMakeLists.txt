# Two targets. cgx_core has no torch in it and is built at install. _C, the Python module, fits one
# build of torch only. cgx_py/_build.py drives both, and finds the paths that _C needs.
cmake_minimum_required(VERSION 3.24)
project(cgx LANGUAGES CXX)

set(CGX_PREBUILT_CORE "" CACHE FILEPATH "A libcgx_core.a made from these same sources")
set(CGX_TORCH_DIR "" CACHE PATH "The torch package; empty builds cgx_core alone")
set(CGX_PYTHON_INCLUDE "" CACHE PATH "The folder of Python.h")
set(CGX_CXX11_ABI 1 CACHE STRING "torch's _GLIBCXX_USE_CXX11_ABI")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Threads REQUIRED)
include_directories(csrc)
add_compile_definitions(_GLIBCXX_USE_CXX11_ABI=${CGX_CXX11_ABI})
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall$<SEMICOLON>-Wextra>)

# One copy of the CPU kernels. Fused multiply-adds would change the bytes; the other two flags
# change no result and let loops vectorize.
function(cgx_add_kernels isa vector_bytes)
  add_library(cgx_${isa} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/csrc/codec/cpu/kernels.cpp)
  target_compile_definitions(cgx_${isa} PRIVATE CGX_ISA=${isa} CGX_VECTOR_BYTES=${vector_bytes})
  target_compile_options(cgx_${isa} PRIVATE
    -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math ${ARGN})
endfunction()

if(CGX_PREBUILT_CORE)
  add_library(cgx_core STATIC IMPORTED)
  set_target_properties(cgx_core PROPERTIES IMPORTED_LOCATION ${CGX_PREBUILT_CORE})
else()
  add_library(cgx_core STATIC
    csrc/codec/format.cpp
    csrc/codec/cpu/cpu_coder.cpp
    csrc/codec/cpu/thread_pool.cpp
    csrc/collective/plan.cpp
    csrc/collective/sra.cpp
    csrc/settings/parse.cpp
    csrc/settings/settings.cpp)
  cgx_add_kernels(baseline 16)
  target_link_libraries(cgx_core PRIVATE cgx_baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    cgx_add_kernels(avx2 32 -mavx2 -mf16c)
    cgx_add_kernels(avx512 64 -mavx512bw -mavx512dq -mavx512vl -mf16c)
    target_link_libraries(cgx_core PRIVATE cgx_avx2 cgx_avx512)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
    cgx_add_kernels(neon 16 -DCGX_NEON)
    target_link_libraries(cgx_core PRIVATE cgx_neon)
  endif()
endif()
target_link_libraries(cgx_core INTERFACE Threads::Threads)

if(CGX_TORCH_DIR)
  # A file that includes torch takes long to compile, so all but the bindings compile as one.
  add_library(_C MODULE
    csrc/backend/backend.cpp
    csrc/backend/engine.cpp
    csrc/backend/host_lane.cpp
    csrc/backend/local_pass.cpp
    csrc/backend/progress_queue.cpp
    csrc/backend/staging.cpp
    csrc/transport/gloo_transport.cpp
    csrc/bindings.cpp)
  set_target_properties(_C PROPERTIES PREFIX "" SUFFIX ".so" UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  set_source_files_properties(csrc/bindings.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_compile_options(_C PRIVATE -O1)
  # Plain paths, because find_package(Torch) needs a whole CUDA toolkit whenever torch has CUDA.
  # No run path either: torch is imported first, and may not stay in this folder.
  target_include_directories(_C SYSTEM PRIVATE
    ${CGX_TORCH_DIR}/include ${CGX_TORCH_DIR}/include/torch/csrc/api/include ${CGX_PYTHON_INCLUDE})
  target_link_directories(_C PRIVATE ${CGX_TORCH_DIR}/lib)
  target_link_libraries(_C PRIVATE cgx_core torch_python torch_cpu c10)
  set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)
endif()
