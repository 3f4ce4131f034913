// The private module cgx_py._C.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "backend/backend.h"
#include "backend/exact_scope.h"
#include "backend/host_executor.h"
#include "backend/host_work.h"
#include "backend/local_pass.h"
#include "backend/stream_executor.h"
#include "codec/cpu/cpu_coder.h"
#include "codec/cuda/launcher.h"
#include "collective/tiles.h"
#include "settings/parse.h"
#include "transport/gloo_transport.h"
#include "transport/polled_transport.h"
#include "weights/shard_coder.h"

namespace cgx {
namespace {

namespace py = pybind11;
using namespace py::literals;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// Other ranks get the message of a Python loader's error, so it leaves out the traceback.
KernelLoader to_loader(KernelLoader load) {
  return [load = std::move(load)](c10::Device device, const Kernels& kernels) {
    try {
      return load(device, kernels);
    } catch (const py::error_already_set& error) {
      const py::gil_scoped_acquire gil;
      if (!error.matches(PyExc_Exception)) throw;  // such as Ctrl-C
      throw KernelsMissing(std::string(py::str(error.value())));
    }
  };
}

// The peer and the bytes of each message that this rank sends.
std::vector<std::pair<int, int64_t>> messages_of(const PreparedPlan& plan) {
  std::vector<std::pair<int, int64_t>> messages;
  for (const auto& steps : plan.chunks) {
    for (const Step& step : steps) {
      for (const Message& each : step.sends) messages.emplace_back(each.peer, each.bytes);
    }
  }
  return messages;
}

void bind_settings(py::module_& m) {
  using namespace settings;
  py::enum_<Use>(m, "Use")
      .value("hook", Use::kHook)
      .value("call", Use::kCall)
      .value("backend", Use::kBackend);
  py::enum_<Source>(m, "Source")
      .value("default", Source::kDefault)
      .value("environment", Source::kEnvironment)
      .value("argument", Source::kArgument);

  py::enum_<Kind>(m, "Kind")
      .value("bits", Kind::kBits)
      .value("integer", Kind::kInteger)
      .value("flag", Kind::kFlag)
      .value("choice", Kind::kChoice)
      .value("fraction", Kind::kFraction)
      .value("text", Kind::kText);

  py::class_<Declaration>(m, "Declaration")
      .def_readonly("kind", &Declaration::kind)
      .def_readonly("variable", &Declaration::variable)
      .def_readonly("key", &Declaration::key)
      .def_readonly("help", &Declaration::help)
      .def_property_readonly("allowed", &allowed)
      .def("default", &default_of);
  m.attr("declarations") = std::vector(std::begin(kDeclarations), std::end(kDeclarations));
  m.attr("exact_bits") = kExactBits;
  m.attr("host_scratch_mb") = kHostScratchMb;
  m.def("read_variable", &read_variable);

  py::class_<Value>(m, "Value")
      .def_readonly("text", &Value::text)
      .def_readonly("source", &Value::source);
  py::class_<Settings>(m, "Settings")
      .def(py::init<Use, const std::map<std::string, std::string>&>())
      .def(py::pickle(
          [](const Settings& settings) { return std::pair(settings.use(), settings.snapshot()); },
          [](const std::pair<Use, Settings::Snapshot>& saved) {
            return Settings(saved.first, saved.second);
          }))
      .def("with_arguments", &Settings::with)
      .def("__getitem__", &Settings::get)
      .def_property_readonly("codec", &Settings::codec)
      .def_property_readonly("adaptive", &Settings::adaptive)
      .def_property_readonly("fingerprint", &Settings::fingerprint)
      .def("coding", &Settings::coding);
}

void bind_codec(py::module_& m) {
  m.attr("wire_version") = kWireVersion;
  m.def("row_width_for", &row_width_for);
  m.def("supported_isas", &cpu::supported_isas);
  py::enum_<Codec>(m, "Codec")
      .value("exact", Codec::kExact)
      .value("maxmin", Codec::kMaxMin)
      .value("hadamard", Codec::kHadamard);
  py::enum_<Pass>(m, "Pass")
      .value("encode", Pass::kEncode)
      .value("reduce", Pass::kReduce)
      .value("decode", Pass::kDecode)
      .value("sum", Pass::kSum);
  py::enum_<Collective>(m, "Collective")
      .value("all_reduce", Collective::kAllReduce)
      .value("reduce_scatter", Collective::kReduceScatter)
      .value("all_gather", Collective::kAllGather);

  const Coding exact;
  py::class_<Coding>(m, "Coding")
      .def(py::init<Codec, bool, bool, bool, int, int>(), "codec"_a = exact.codec,
           "stochastic"_a = exact.stochastic, "exact_tail"_a = exact.exact_tail,
           "contracts"_a = exact.contracts, "bits"_a = exact.bits,
           "bucket_size"_a = exact.bucket_size)
      .def_readonly("codec", &Coding::codec)
      .def_readonly("stochastic", &Coding::stochastic)
      .def_readonly("exact_tail", &Coding::exact_tail)
      .def_property_readonly("keeps_zeros",
                             [](const Coding& coding) { return keeps_zeros(coding); })
      .def_readonly("bits", &Coding::bits)
      .def_readonly("bucket_size", &Coding::bucket_size);

  py::class_<Span>(m, "Span").def(
      py::init<int64_t, int64_t, Coding, uint64_t, uint64_t, uint64_t, int, bool>(), "length"_a,
      "row_width"_a, "coding"_a, "seed"_a = 0, "number"_a = 0, "uses"_a = 0,
      "owner"_a = Span().owner, "is_left_out"_a = false);

  py::class_<Residuals>(m, "Residuals").def(py::init<at::Tensor, at::Tensor, at::Tensor>());

  py::class_<Squares>(m, "Squares").def(py::init<at::Tensor, at::Tensor, uint64_t>());

  py::enum_<Overflow>(m, "Overflow")
      .value("cannot", Overflow::kCannot)
      .value("mark", Overflow::kMark)
      .value("clamp", Overflow::kClamp);
  py::class_<Sum>(m, "Sum").def(py::init<float, Overflow, float>(), "divisor"_a,
                                "overflow"_a = Sum().overflow,
                                "first_weight"_a = Sum().first_weight);

  Kernels kernels;
  for (const auto& of_a_pass : kKernels) kernels.insert(std::begin(of_a_pass), std::end(of_a_pass));
  m.attr("kernels") = kernels;
  py::register_exception<KernelsMissing>(m, "KernelsMissing", PyExc_RuntimeError);
  py::class_<Launcher>(m, "Launcher").def("has_loaded", &Launcher::has_loaded);
  py::class_<cuda::DriverLauncher, Launcher>(m, "DriverLauncher")
      .def(py::init<int>())
      .def("load", &cuda::DriverLauncher::load, WithoutGil());

  py::class_<LocalPass>(m, "LocalPass")
      .def(py::init([](const Span& span, const at::Tensor& like, int rank, int world, int owner,
                       KernelLoader load, int threads, const std::string& isa) {
             return LocalPass(span, like, rank, world, owner, to_loader(std::move(load)),
                              std::make_unique<cpu::CpuCoder>(threads, isa));
           }),
           "span"_a, "like"_a, "rank"_a, "world"_a, "owner"_a, "load_kernels"_a, "threads"_a = 1,
           "isa"_a = cpu::supported_isas().front())
      .def_property_readonly("slot_bytes", &LocalPass::slot_bytes)
      .def("run", &LocalPass::run, "which"_a, "data"_a, "inbox"_a, "outbox"_a, "sum"_a = Sum(),
           "residuals"_a = std::nullopt, "squares"_a = std::nullopt, WithoutGil());
}

std::span<uint8_t> bytes_of(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_cpu() && tensor.is_contiguous(), "expected a contiguous CPU tensor");
  return {static_cast<uint8_t*>(tensor.data_ptr()), tensor.nbytes()};
}

void bind_weights(py::module_& m) {
  using namespace weights;
  py::class_<ShardLayer>(m, "ShardLayer").def(py::init([](int64_t length, at::ScalarType type) {
    const auto size = static_cast<int>(c10::elementSize(type));
    return ShardLayer{length * size, std::min(size, 4)};
  }));
  py::class_<ShardCoder>(m, "ShardCoder")
      .def(py::init<const std::vector<ShardLayer>&, const std::string&>(), "layers"_a,
           "isa"_a = cpu::supported_isas().front())
      .def(
          "differing_layers",
          [](const ShardCoder& coder, const at::Tensor& shard, const at::Tensor& cached) {
            return coder.differing_layers(bytes_of(shard), bytes_of(cached));
          },
          WithoutGil())
      .def(
          "encode",
          [](const ShardCoder& coder, const at::Tensor& shard, const at::Tensor& cached,
             const std::set<int>& layers) {
            const auto message = std::make_shared<std::vector<uint8_t>>(
                coder.encode(bytes_of(shard), bytes_of(cached), layers));
            return at::from_blob(
                message->data(), {std::ssize(*message)}, [message](void*) {}, at::kByte);
          },
          WithoutGil())
      .def(
          "apply",
          [](const ShardCoder& coder, const at::Tensor& message, const at::Tensor& cached,
             const std::optional<at::Tensor>& shard) {
            coder.apply(bytes_of(message), bytes_of(cached),
                        shard ? Bytes(bytes_of(*shard)) : Bytes());
          },
          WithoutGil());
}

void bind_transports(py::module_& m) {
  using Pointer = std::shared_ptr<HostTransport>;
  py::class_<HostTransport, Pointer>(m, "HostTransport", py::release_gil_before_calling_cpp_dtor())
      .def_static("gloo",
                  [](Backend::Inner gloo, bool is_shared, bool is_monitored) -> Pointer {
                    return std::make_shared<GlooTransport>(std::move(gloo), is_shared,
                                                           is_monitored);
                  })
      .def_static("polled",
                  [](PolledTransport::Post post, PolledTransport::Close close) -> Pointer {
                    return std::make_shared<PolledTransport>(std::move(post), std::move(close));
                  });
  py::class_<SharedMemory, std::shared_ptr<SharedMemory>>(m, "SharedMemory")
      .def(py::init<int, std::vector<int>, int, int64_t>());
  py::class_<HostLinks>(m, "HostLinks", py::release_gil_before_calling_cpp_dtor())
      .def(py::init<Pointer, Pointer, bool, std::shared_ptr<SharedMemory>, bool>());
}

void bind_engine(py::module_& m) {
  m.def("is_compressible", &is_compressible);
  m.def("is_capturing", &is_capturing<>);

  py::class_<ExactScope>(m, "ExactScope")
      .def(py::init<>())
      .def("leave", &ExactScope::leave)
      .def_static("active", &ExactScope::active);

  py::class_<PreparedPlan, std::shared_ptr<PreparedPlan>>(m, "Plan")
      .def_readonly("compresses", &Plan::compresses)
      .def_readonly("scratch_bytes", &Plan::scratch_bytes)
      .def_property_readonly("messages", &messages_of)
      .def_readonly("span_bytes", &Plan::span_bytes)
      .def_readonly("bytes_across_hosts", &Plan::bytes_across_hosts)
      .def_readonly("bytes_sent", &Plan::bytes_sent)
      .def_readonly("bytes_uncompressed", &Plan::bytes_uncompressed);

  py::class_<Meter, std::shared_ptr<Meter>>(m, "Meter")
      .def(py::init<std::shared_ptr<Meter>>(), "total"_a = nullptr)
      .def(
          "read",
          [](Meter& meter) {
            const Times times = meter.read();
            return std::pair(times.seconds, times.coding_seconds);
          },
          WithoutGil());

  run_signal_handlers = [] {
    if (gettid() != getpid()) return;  // Python runs them on its main thread alone
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };

  Backend::release_gil = [] {
    const bool is_held = Py_IsInitialized() && PyGILState_Check();
    return std::shared_ptr<void>(is_held ? new py::gil_scoped_release : nullptr);
  };
  Backend::choose_settings = [](const std::string& group_name, const settings::Settings& settings) {
    const py::gil_scoped_acquire gil;
    return py::module_::import("cgx_py._C")
        .attr("choose_settings")(group_name, settings)
        .cast<std::optional<settings::Settings>>();
  };

  // Destructors join threads that may be waiting for the GIL.
  py::class_<Monitor, std::shared_ptr<Monitor>>(m, "Monitor",
                                                py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](Backend::Inner gloo, std::shared_ptr<SharedMemory> memory, std::string name,
                       std::vector<int> ranks, std::chrono::milliseconds timeout) {
        const py::gil_scoped_release while_connecting;
        return Monitor::make(std::move(gloo), std::move(memory), std::move(name), std::move(ranks),
                             timeout);
      }))
      .def_static("neighbours_of", &neighbours_of);

  py::class_<Communicator, std::shared_ptr<Communicator>>(m, "Communicator",
                                                          py::release_gil_before_calling_cpp_dtor())
      .def(py::init(&Communicator::make), "nccl"_a, "monitor"_a, "sees_all_calls"_a);

  py::class_<Engine, std::shared_ptr<Engine>>(m, "Engine",
                                              py::release_gil_before_calling_cpp_dtor())
      .def_static("through_host",
                  [](int rank, std::vector<int> hosts, const settings::Settings& settings,
                     std::shared_ptr<Monitor> monitor, KernelLoader load, const HostLinks& links,
                     std::chrono::milliseconds timeout, int threads) {
                    return Engine::make({rank, std::move(hosts)}, settings,
                                        make_host_executor(rank, links, timeout, threads,
                                                           to_loader(std::move(load))),
                                        std::move(monitor));
                  })
      .def_static("over_nccl",
                  [](int rank, std::vector<int> hosts, const settings::Settings& settings,
                     std::shared_ptr<Monitor> monitor, KernelLoader load,
                     std::shared_ptr<Communicator> nccl, bool has_nvlink) {
                    // Every GPU takes a shard, or one would do all of its host's coding.
                    return Engine::make(
                        {.rank = rank,
                         .hosts = std::move(hosts),
                         .one_rail = false,
                         .compress_inner = !has_nvlink},
                        settings, make_stream_executor(std::move(nccl), to_loader(std::move(load))),
                        std::move(monitor));
                  })
      .def("plan", &Engine::plan, "spans"_a, "like"_a, "collective"_a, "as_if"_a = std::nullopt)
      .def("run_plan", &Engine::run_plan, "tensor"_a, "plan"_a, "divisor"_a, "round"_a,
           "meter"_a = nullptr, "residuals"_a = std::nullopt, "squares"_a = std::nullopt,
           "more_follows"_a = false, WithoutGil())
      .def("allow_capture", &Engine::allow_capture, WithoutGil())
      .def("end_held", &Engine::end_held, "drops"_a, WithoutGil())
      .def_property_readonly("placement", &Engine::placement)
      .def("kernels_for", &Engine::kernels_for)
      .def("load_kernels", &Engine::load_kernels)
      .def("all_reduce", &Engine::all_reduce, "tensor"_a, "settings"_a, "average"_a,
           "timeout"_a = kNoTimeout, WithoutGil())
      .def("set_timeout", &Engine::set_timeout, WithoutGil())
      .def_property_readonly("hosts", &Engine::hosts)
      .def_property_readonly("scratch_bytes", &Engine::scratch_bytes)
      .def_static("forget_all", &Engine::forget_all)
      .def_static("abort_all", &Engine::abort_all, WithoutGil());

  py::class_<Backend::Route>(m, "Route", py::release_gil_before_calling_cpp_dtor())
      .def(py::init<Backend::Inner, std::shared_ptr<Engine>>())
      .def(py::init([](const std::shared_ptr<Communicator>& nccl, std::shared_ptr<Engine> engine) {
        return Backend::Route{nccl->backend(), std::move(engine), nccl};
      }));

  const py::object base = py::module_::import("torch._C._distributed_c10d").attr("Backend");
  py::class_<Backend, c10::intrusive_ptr<Backend>>(m, "Backend", base,
                                                   py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](Backend::Route gloo, std::optional<Backend::Route> nccl,
                       const settings::Settings& settings, Backend::Splitter splitter) {
        return c10::make_intrusive<Backend>(std::move(gloo), std::move(nccl), settings,
                                            std::move(splitter));
      }))
      .def("engine", &Backend::engine, WithoutGil())
      .def_property_readonly("options", &Backend::getBackendOptions)
      .def_static("ask_before_compressing",
                  [](bool asks) { Backend::asks_before_compressing = asks; })
      .def("serve_script_hook", &Backend::serve_script_hook)
      .def("withdraw_claim", &Backend::withdraw_claim)
      .def("set_timeout", &Backend::setTimeout, WithoutGil())
      .def("leave_compression_to_hooks", &Backend::leave_compression_to_hooks);
}

}  // namespace
}  // namespace cgx

PYBIND11_MODULE(_C, m) {
  cgx::bind_settings(m);
  cgx::bind_codec(m);
  cgx::bind_weights(m);
  cgx::bind_transports(m);
  cgx::bind_engine(m);
}
