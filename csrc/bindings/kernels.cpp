#include "kernels/kernels.h"

#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "kernels/gpu.h"

namespace py = pybind11;

namespace horosign {
namespace {

// The address and length of a table of slots, then dtype and rule.
using Table = std::tuple<Address, int64_t, int, int>;

Bucket bucket(const Table& table) {
  const auto& [slots, count, dtype, rule] = table;
  return {pointer<Slot>(slots), count, static_cast<DType>(dtype), static_cast<Rule>(rule)};
}

std::vector<Bits> all_bits(const std::vector<Planes>& ballots) {
  std::vector<Bits> result;
  for (const Planes& ballot : ballots) result.push_back(bits(ballot));
  return result;
}

void cast(const Kernels& kernels, const Table& table, Planes ballot, Address nonfinite,
          Address stream) {
  kernels.cast(bucket(table), bits(ballot), pointer<int32_t>(nonfinite), pointer(stream));
}

void commit(const Kernels& kernels, const Table& table, Planes verdict, Address stream) {
  kernels.commit(bucket(table), bits(verdict), pointer(stream));
}

void advance(const Kernels& kernels, const Table& table,
             const std::array<Planes, Track::kMoves>& planes, Address edited, Address stream) {
  const auto& [tracks, count, dtype, rule] = table;
  kernels.advance({pointer<Track>(tracks),
                   count,
                   static_cast<DType>(dtype),
                   {bits(planes[0]), bits(planes[1]), bits(planes[2])}},
                  pointer<int32_t>(edited), pointer(stream));
}

Distances distances(const Table& table, uint8_t code) {
  const auto& [stretches, count, dtype, rule] = table;
  return {pointer<Stretch>(stretches), count, static_cast<DType>(dtype), static_cast<Code>(code)};
}

void measure(const Kernels& kernels, const Table& table, uint8_t code, Address ballot,
             Address nonfinite, Address stream) {
  kernels.measure(distances(table, code), pointer(ballot), pointer<int32_t>(nonfinite),
                  pointer(stream));
}

void outer_step(const Kernels& kernels, const Table& table, uint8_t code, Address ballots,
                int voters, int64_t words, Address own, double lr, double momentum, bool settles,
                Address stream) {
  kernels.outer_step(distances(table, code),
                     {pointer(ballots), voters, words, pointer(own), lr, momentum, settles},
                     pointer(stream));
}

void unpack(const Kernels& kernels, const Table& table, Planes planes, Address stream) {
  kernels.unpack(bucket(table), bits(planes), pointer(stream));
}

void tally(const Kernels& kernels, const std::vector<Planes>& ballots, int64_t words,
           Planes verdict, std::optional<Planes> carry, Address stream) {
  const std::vector<Bits> list = all_bits(ballots);
  Tally tally{list.data(), static_cast<int>(list.size()), words, bits(verdict)};
  if (carry) {
    tally.carries = true;
    tally.carry = pointer<Word>(carry->first);
    tally.next_carry = pointer<Word>(carry->second);
  }
  kernels.tally(tally, pointer(stream));
}

void count(const Kernels& kernels, const std::vector<Planes>& ballots, int64_t numel, Address sums,
           Address stream) {
  const std::vector<Bits> list = all_bits(ballots);
  kernels.count(list.data(), static_cast<int>(list.size()), numel, pointer<int32_t>(sums),
                pointer(stream));
}

void compare(const Kernels& kernels, Planes ballot, Planes verdict, int64_t words, Address counts,
             Address stream) {
  kernels.compare(bits(ballot), bits(verdict), words, pointer<int64_t>(counts), pointer(stream));
}

}  // namespace

void bind_kernels(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  const auto borrowed = py::return_value_policy::reference;
  module.attr("SLOT_BYTES") = sizeof(Slot);
  module.attr("MAX_VOTERS") = kMaxVoters;
  py::class_<Kernels>(module, "Kernels")
      .def("cast", &cast, without_gil)
      .def("commit", &commit, without_gil)
      .def("advance", &advance, without_gil)
      .def("measure", &measure, without_gil)
      .def("outer_step", &outer_step, without_gil)
      .def("unpack", &unpack, without_gil)
      .def("tally", &tally, without_gil)
      .def("count", &count, without_gil)
      .def("compare", &compare, without_gil);
  // The CUDA module hands over the address of a Gpu that lives as long as the process.
  py::class_<Gpu>(module, "Gpu").def("kernels", &Gpu::kernels, borrowed);
  module.def("gpu_at", &pointer<Gpu>, borrowed);
  module.def("cpu_paths", &cpu_paths);
  module.def("cpu_kernels", &cpu_kernels, borrowed);
}

}  // namespace horosign
