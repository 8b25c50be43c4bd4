#include "engine/engine.h"

#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/mesh.h"
#include "transport/mpi.h"

namespace py = pybind11;
using namespace py::literals;

namespace horosign {
namespace {

template <typename Field>
void read(Field& field, const py::object& value) {
  field = value.cast<Field>();
}

MpiHandles read_mpi_handles(const py::dict& mpi) {
  MpiHandles handles;
  read(handles.library, mpi["library"]);
  read(handles.handle_bytes, mpi["handle_bytes"]);
  read(handles.status_bytes, mpi["status_bytes"]);
  read(handles.communicator, mpi["communicator"]);
  read(handles.byte_type, mpi["byte_type"]);
  read(handles.any_source, mpi["any_source"]);
  read(handles.max_tag, mpi["max_tag"]);
  return handles;
}

// Adds to the settings what the transport knows of the ranks.
std::unique_ptr<Transport> take_transport(const py::object& given, Settings& settings) {
  if (py::isinstance<py::dict>(given)) return mpi_transport(read_mpi_handles(given));
  if (given.is_none()) {
    if (settings.size() > 1) throw std::invalid_argument("several ranks need a transport");
    return std::make_unique<NoPeers>();
  }
  auto& channel = given.cast<UntakenChannel&>();
  if (!channel.transport || channel.addresses.size() != settings.hosts.size()) {
    throw std::invalid_argument("a channel serves one engine, which has as many ranks as it");
  }
  settings.addresses = channel.addresses;
  settings.encrypts = channel.encrypts;
  return std::move(channel.transport);
}

std::unique_ptr<Engine> make_engine(const py::dict& given, const py::object& given_transport,
                                    const Kernels& kernels) {
  Settings settings;
  read(settings.rank, given["rank"]);
  read(settings.hosts, given["hosts"]);
  if (given.contains("only")) read(settings.only, given["only"]);
  read(settings.fusion_bytes, given["fusion_bytes"]);
  read(settings.stall_warning_seconds, given["stall_warning_seconds"]);
  read(settings.stall_shutdown_seconds, given["stall_shutdown_seconds"]);
  read(settings.timeout_seconds, given["timeout_seconds"]);
  read(settings.log_warnings, given["log_warnings"]);
  read(settings.log_time, given["log_time"]);
  settings.gpu_transport = static_cast<GpuTransport>(given["gpu_transport"].cast<int>());
  std::unique_ptr<Transport> transport = take_transport(given_transport, settings);
  return std::make_unique<Engine>(settings, std::move(transport), kernels, nccl::loaded_api);
}

// A signal's exception could come between a returned list and its being stored.
void take_done(Engine& engine, const py::object& into) {
  const std::vector<uint64_t> numbers = engine.take_done();
  if (!numbers.empty()) into.attr("extend")(numbers);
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
                  "control_messages_sent"_a = s.control_messages_sent, "rounds"_a = s.phases,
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
  py::class_<Engine>(module, "Engine")
      .def(py::init(&make_engine))
      .def("submit", &Engine::submit)
      .def(
          "wait", [](Engine& e, const Operation& o) { e.wait(o, raise_pending_signals); },
          without_gil)
      .def("note_polling", &Engine::note_polling)
      .def("take_done", &take_done)
      .def("leave", &Engine::leave)
      .def(
          "close", [](Engine& e) { e.close(raise_pending_signals); }, without_gil)
      .def("fault", &fault)
      .def("trace", &Engine::trace, without_gil)
      .def("record", &Engine::record)
      .def("stats", &stats);
}

}  // namespace horosign
