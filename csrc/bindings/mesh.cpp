#include "bindings/mesh.h"

#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "transport/zmq_mesh.h"

namespace py = pybind11;

namespace horosign {
namespace {

using zmq::Mesh;

std::shared_ptr<Mesh> make_mesh(const std::string& library, const std::string& address,
                                std::pair<int, int> ports,
                                const std::optional<std::pair<std::string, std::string>>& given) {
  std::optional<zmq::Keys> keys;
  if (given) keys = {given->first, given->second};
  return Mesh::listen(library, {address, ports.first}, ports.second, keys);
}

void connect(Mesh& mesh, const std::string& job, int rank,
             const std::vector<std::pair<std::string, int>>& peers, double timeout) {
  std::vector<zmq::Endpoint> endpoints;
  for (const auto& [address, port] : peers) endpoints.push_back({address, port});
  mesh.connect(job, rank, endpoints, timeout, raise_pending_signals);
}

std::optional<py::bytes> receive(Mesh& mesh, int sender, const std::string& topic, double timeout) {
  std::optional<std::string> value;
  {
    const py::gil_scoped_release without_gil;
    value = mesh.receive(sender, topic, timeout, raise_pending_signals);
  }
  if (!value) return std::nullopt;
  return py::bytes(*value);
}

UntakenChannel channel(Mesh& mesh, uint64_t number, const std::vector<int>& ranks) {
  UntakenChannel channel{mesh.channel(number, ranks), {}, mesh.encrypts()};
  for (const int rank : ranks) channel.addresses.push_back(mesh.address(rank));
  return channel;
}

}  // namespace

void bind_mesh(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::register_local_exception<LinkError>(module, "LinkError", PyExc_RuntimeError);
  py::class_<UntakenChannel>(module, "Channel");
  py::class_<Mesh, std::shared_ptr<Mesh>>(module, "Mesh")
      .def(py::init(&make_mesh))
      .def("port", &Mesh::port)
      .def("connect", &connect, without_gil)
      .def("send", &Mesh::send, without_gil)
      .def("receive", &receive)
      .def("channel", &channel, without_gil)
      .def("revoke", &Mesh::revoke, without_gil)
      .def("dead", &Mesh::dead, without_gil)
      .def("has_closed", &Mesh::has_closed, without_gil)
      .def("close", &Mesh::close, py::arg("error") = "", without_gil);
}

}  // namespace horosign
