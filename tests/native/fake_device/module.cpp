// The module fake_device: a simulated accelerator and its NCCL, for tests/native/test_streams.py.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "codec/cpu/cpu_coder.h"
#include "nccl.h"

namespace py = pybind11;

static const char* launch(cgx::Pass pass, const cgx::Batch* batch, int, void* stream) {
  fake::streams.enqueue(static_cast<int>(reinterpret_cast<intptr_t>(stream)),
                        [pass, batch = *batch] { cgx::cpu::CpuCoder(1).run(pass, batch); });
  return nullptr;
}

PYBIND11_MODULE(fake_device, m) {
  using namespace fake;
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  m.attr("launch") = reinterpret_cast<uintptr_t>(&launch);
  m.def("use_new_stream", [] { current_stream = streams.create("caller"); });
  m.def("synchronize", [] { streams.run_all(); });
  m.def("operations_run", [] { return streams.operations_run; });
  m.def("bytes_allocated", [] { return Allocator::allocated.load(); });
  m.def("lose_wait", [](std::string which) { streams.lost_wait = std::move(which); });
  m.def("waits_lost", [] { return streams.waits_lost; });
  m.def("forget_recorded_streams", [] { Allocator::forget_recorded_streams = true; });

  const py::object base = py::module_::import("torch._C._distributed_c10d").attr("Backend");
  py::class_<Nccl, c10::intrusive_ptr<Nccl>> nccl(m, "Nccl", base,
                                                  py::release_gil_before_calling_cpp_dtor());
  py::class_<Nccl::Options, c10::intrusive_ptr<Nccl::Options>>(nccl, "Options",
                                                               base.attr("Options"))
      .def(py::init([] { return c10::make_intrusive<Nccl::Options>(); }))
      .def("__deepcopy__", [](const Nccl::Options& self, const py::dict&) {
        return c10::make_intrusive<Nccl::Options>(self);
      });
  nccl.def(py::init([](c10::intrusive_ptr<c10d::Backend> gloo,
                       c10::intrusive_ptr<Nccl::Options> options) {
        return c10::make_intrusive<Nccl>(std::move(gloo), std::move(options));
      }))
      .def_readonly("calls", &Nccl::calls);
}
