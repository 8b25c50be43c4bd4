#include "engine/engine.h"

#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "transport/mpi.h"

namespace py = pybind11;
using namespace py::literals;

namespace horosign {
namespace {

// Dtype, shape, and the addresses of input and output.
using Tensor = std::tuple<int, std::vector<int64_t>, Address, Address>;

OperationPtr make_operation(int kind, const py::bytes& members, std::string name, int64_t count,
                            const std::vector<Tensor>& tensors) {
  auto operation = std::make_shared<Operation>();
  Request& request = operation->request;
  request.kind = static_cast<Kind>(kind);
  request.members.bits = members;
  request.name = std::move(name);
  request.count = count;
  for (const auto& [dtype, shape, input, output] : tensors) {
    request.tensors.push_back({static_cast<DType>(dtype), shape});
    operation->inputs.push_back(pointer(input));
    operation->outputs.push_back(pointer(output));
  }
  return operation;
}

void set_reduction(Operation& operation, int op, double prescale, double postscale) {
  operation.request.op = static_cast<Op>(op);
  operation.request.prescale = prescale;
  operation.request.postscale = postscale;
}

void set_exchange(Operation& operation, bool sharded, bool abstain) {
  operation.vote.exchange = operation.request.exchange =
      sharded ? Exchange::Sharded : Exchange::Allgather;
  operation.vote.abstain = operation.request.abstain = abstain;
}

void set_zeros(Operation& operation, int64_t step, bool negative) {
  operation.request.step = step;
  operation.zero_negative = negative;
}

void set_bits(Operation& operation, int64_t words, Planes ballot, Planes verdict,
              std::optional<Planes> carry) {
  operation.request.tensors = {{DType::Int64, {words}}};
  operation.vote.words = words;
  operation.vote.ballot = bits(ballot);
  operation.vote.verdict = bits(verdict);
  operation.vote.carries = operation.request.carries = carry.has_value();
  if (!carry) return;
  operation.vote.carry = pointer<Word>(carry->first);
  operation.vote.next_carry = pointer<Word>(carry->second);
}

void set_round(Operation& operation, int64_t commits_seen, double discard_lag, int quorum) {
  operation.request.commits_seen = commits_seen;
  operation.request.discard_lag = discard_lag;
  operation.request.quorum = quorum;
}

void set_gpu(Operation& operation, Gpu& gpu, Address stream) {
  operation.request.on_gpu = true;
  operation.gpu = &gpu;
  operation.produced = std::make_unique<Fence>(gpu, pointer(stream));
}

py::list notes(const Operation& operation) {
  py::list list;
  for (const Note& note : operation.outcome.notes) {
    list.append(py::make_tuple(py::bytes(note.text), note.ranks.list()));
  }
  return list;
}

void copy_result(const Operation& operation, size_t index, Address to, size_t bytes,
                 const Kernels& kernels, Address stream) {
  const Copy copy{pointer(to), operation.results.at(index).get(), bytes};
  if (bytes) kernels.copy(&copy, 1, pointer(stream));
}

std::unique_ptr<Engine> make_engine(const py::dict& given, const py::dict& mpi,
                                    const Kernels& kernels) {
  Settings settings;
  MpiHandles handles;
  const auto read = [](auto& field, const py::object& value) {
    field = value.cast<std::remove_reference_t<decltype(field)>>();
  };
  read(settings.rank, given["rank"]);
  read(settings.hosts, given["hosts"]);
  read(settings.fusion_bytes, given["fusion_bytes"]);
  read(settings.stall_warning_seconds, given["stall_warning_seconds"]);
  read(settings.stall_shutdown_seconds, given["stall_shutdown_seconds"]);
  read(settings.timeout_seconds, given["timeout_seconds"]);
  read(settings.log_warnings, given["log_warnings"]);
  read(settings.log_time, given["log_time"]);
  settings.gpu_transport = static_cast<GpuTransport>(given["gpu_transport"].cast<int>());
  read(handles.library, mpi["library"]);
  read(handles.handle_bytes, mpi["handle_bytes"]);
  read(handles.status_bytes, mpi["status_bytes"]);
  read(handles.communicator, mpi["communicator"]);
  read(handles.byte_type, mpi["byte_type"]);
  read(handles.any_source, mpi["any_source"]);
  read(handles.max_tag, mpi["max_tag"]);
  return std::make_unique<Engine>(settings, mpi_transport(handles), kernels, nccl::loaded_api);
}

void raise_pending_signals() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

uint64_t submit(Engine& engine, const OperationPtr& operation, bool wake) {
  engine.submit(operation, wake);
  return operation->request.id;
}

std::optional<std::pair<int, std::string>> fault(const Engine& engine) {
  const std::optional<Abort> abort = engine.fault();
  if (!abort) return std::nullopt;
  return std::pair(static_cast<int>(abort->failure), abort->error);
}

py::dict stats(Engine& engine) {
  Stats s;
  {
    const py::gil_scoped_release without_gil;
    s = engine.stats();
  }
  return py::dict("bytes_sent"_a = s.bytes_sent, "bytes_received"_a = s.bytes_received,
                  "control_bytes_sent"_a = s.control_bytes_sent,
                  "control_messages_sent"_a = s.control_messages_sent, "rounds"_a = s.rounds,
                  "buffer_bytes"_a = s.buffer_bytes, "buffer_allocations"_a = s.buffer_allocations,
                  "pack_seconds"_a = s.pack_seconds, "exchange_seconds"_a = s.exchange_seconds,
                  "tally_seconds"_a = s.tally_seconds, "wait_seconds"_a = s.wait_seconds);
}

int nccl_version() {
  const nccl::Api api = nccl::loaded_api();
  int version = 0;
  api.require(api.GetVersion(&version), "ncclGetVersion");
  return version;
}

}  // namespace

void bind_engine(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("nccl_version", &nccl_version);
  py::class_<Operation, OperationPtr>(module, "Operation")
      .def(py::init(&make_operation))
      .def("set_reduction", &set_reduction)
      .def("set_exchange", &set_exchange)
      .def("set_zeros", &set_zeros)
      .def("set_bits", &set_bits)
      .def("set_round", &set_round)
      .def("set_gpu", &set_gpu)
      .def("set_root", [](Operation& o, int root) { o.request.root = root; })
      .def("set_splits", [](Operation& o, std::vector<int64_t> rows) { o.request.splits = rows; })
      .def("set_note", [](Operation& o, const py::bytes& note) { o.request.note = note; })
      .def("set_quiet", [](Operation& o) { o.request.quiet = true; })
      .def("done", [](const Operation& o) { return o.done.load(); })
      .def("failure", [](const Operation& o) { return static_cast<int>(o.outcome.failure); })
      .def("error", [](const Operation& o) { return o.outcome.error; })
      .def("numbers", [](const Operation& o) { return o.outcome.numbers; })
      .def("notes", &notes)
      .def("copy_result", &copy_result, without_gil);
  py::class_<Engine>(module, "Engine")
      .def(py::init(&make_engine))
      .def("submit", &submit)
      .def(
          "wait", [](Engine& e, const Operation& o) { e.wait(o, raise_pending_signals); },
          without_gil)
      .def("take_done", &Engine::take_done)
      .def("leave", &Engine::leave)
      .def(
          "close", [](Engine& e) { e.close(raise_pending_signals); }, without_gil)
      .def("fault", &fault)
      .def("trace", &Engine::trace, without_gil)
      .def("record", &Engine::record)
      .def("stats", &stats);
}

}  // namespace horosign
