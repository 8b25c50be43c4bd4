#include "engine/operation.h"

#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "engine/words.h"

namespace py = pybind11;

namespace horosign {
namespace {

// Dtype, shape, and the addresses of input and output.
using Tensor = std::tuple<int, std::vector<int64_t>, Address, Address>;

Request::Details details_of(int kind) {
  static const Request::Details kByKind[] = {
      AllreduceRequest{},     AllgatherRequest{}, BroadcastRequest{}, AlltoallRequest{},
      ReducescatterRequest{}, BarrierRequest{},   JoinRequest{},      CastRequest{},
      BallotRequest{},        VerdictRequest{},   FlushRequest{},     MeanRequest{}};
  if (kind < 0 || kind >= static_cast<int>(std::size(kByKind))) {
    throw py::value_error(std::to_string(kind) + " is no kind of operation");
  }
  return kByKind[kind];
}

OperationPtr make_operation(int kind, const py::bytes& members, std::string name, int64_t count,
                            const std::vector<Tensor>& tensors) {
  auto operation = std::make_shared<Operation>();
  Request& request = operation->request;
  request.details = details_of(kind);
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

[[noreturn]] void refuse(const Operation& operation, const std::string& method) {
  throw py::type_error(method + " does not apply to " + label(operation.request));
}

// Calls `change` with the request's details, which must be of one of those types.
template <typename... Allowed, typename Change>
void edit(Operation& operation, const char* method, Change change) {
  std::visit(
      [&](auto& details) {
        if constexpr ((std::is_same_v<decltype(details), Allowed&> || ...)) {
          change(details);
        } else {
          refuse(operation, method);
        }
      },
      operation.request.details);
}

void set_reduction(Operation& operation, int op, double prescale, double postscale) {
  const Reducing how{static_cast<Op>(op), prescale, postscale};
  if (how.op != Op::MajorityVote) {
    return edit<AllreduceRequest, AllgatherRequest, ReducescatterRequest>(
        operation, "set_reduction", [&](auto& own) { own.how = how; });
  }
  if (!operation.request.is<AllreduceRequest>()) refuse(operation, "set_reduction(MajorityVote)");
  if (prescale != 1 || postscale != 1) throw py::value_error("a MajorityVote takes no factors");
  operation.request.details = MajorityVoteRequest{};
}

void set_exchange(Operation& operation, bool sharded, bool abstain) {
  const Exchange exchange = sharded ? Exchange::Sharded : Exchange::Allgather;
  if (auto* ballot = std::get_if<BallotRequest>(&operation.request.details)) {
    if (!abstain) refuse(operation, "set_exchange without abstaining");
    ballot->exchange = exchange;
    return;
  }
  edit<MajorityVoteRequest, CastRequest>(operation, "set_exchange", [&](auto& own) {
    own.exchange = exchange;
    own.abstain = abstain;
  });
}

void set_zeros(Operation& operation, int64_t step, bool negative) {
  edit<MajorityVoteRequest>(operation, "set_zeros", [&](auto& own) { own.step = step; });
  operation.zero_negative = negative;
}

void set_bits(Operation& operation, int64_t words, Planes ballot, Planes verdict,
              std::optional<Planes> carry) {
  edit<CastRequest, BallotRequest>(operation, "set_bits", [&](auto& own) { own.words = words; });
  operation.bits.ballot = bits(ballot);
  operation.bits.verdict = bits(verdict);
  if (!carry) return;
  edit<CastRequest>(operation, "set_bits with a carry", [](auto& own) { own.carries = true; });
  operation.bits.carry = pointer<Word>(carry->first);
  operation.bits.next_carry = pointer<Word>(carry->second);
}

void set_round(Operation& operation, int64_t commits_seen, double discard_lag, int quorum) {
  edit<BallotRequest>(operation, "set_round", [&](auto& own) {
    own.commits_seen = commits_seen;
    own.discard_lag = discard_lag;
    own.quorum = quorum;
  });
}

void set_mean(Operation& operation, bool is_optional, std::optional<Address> remainder) {
  const Exchange exchange = remainder ? Exchange::Sharded : Exchange::Allgather;
  edit<MeanRequest>(operation, "set_mean", [&](auto& own) { own = {exchange, is_optional}; });
  operation.remainder = pointer(remainder.value_or(0));
}

void set_root(Operation& operation, int root) {
  edit<BroadcastRequest>(operation, "set_root", [&](auto& own) { own.root = root; });
}

void set_splits(Operation& operation, const std::vector<int64_t>& rows) {
  edit<AlltoallRequest>(operation, "set_splits", [&](auto& own) { own.splits = rows; });
}

void set_report(Operation& operation, const py::bytes& report) {
  edit<BarrierRequest, CastRequest, BallotRequest>(operation, "set_report",
                                                   [&](auto& own) { own.report = report; });
}

void set_awaits_joined(Operation& operation) {
  edit<BarrierRequest>(operation, "set_awaits_joined", [](auto& own) { own.awaits_joined = true; });
}

void set_quiet(Operation& operation) {
  Request& request = operation.request;
  request.quiet = true;
  if (request.is<FlushRequest>()) request.details = WithdrawalRequest{};
}

void set_gpu(Operation& operation, Gpu& gpu, Address stream, bool nccl_is_taken) {
  operation.request.placement = nccl_is_taken ? Placement::GpuWithNcclTaken : Placement::Gpu;
  operation.gpu = &gpu;
  operation.produced = std::make_unique<Fence>(gpu, pointer(stream));
}

// The outcome of an operation that has succeeded, whose request must be of one of those types.
template <typename... Allowed>
const Outcome::Details& success(const Operation& operation, const char* method) {
  if (!operation.request.is<Allowed...>()) refuse(operation, method);
  if (!operation.done || operation.outcome.failure() != Failure::None) {
    throw std::runtime_error(method + (" needs " + label(operation.request)) +
                             " to have succeeded");
  }
  return operation.outcome.details;
}

std::vector<std::vector<int64_t>> rows(const Operation& operation) {
  const auto& own =
      std::get<RowsOutcome>(success<AllgatherRequest, AlltoallRequest>(operation, "rows"));
  const size_t members = operation.request.members.list().size();
  std::vector<std::vector<int64_t>> by_tensor;
  for (size_t i = 0; i < operation.request.tensors.size(); ++i) {
    by_tensor.push_back(own.of_tensor(i, members));
  }
  return by_tensor;
}

int last_rank(const Operation& operation) {
  return std::get<JoinOutcome>(success<JoinRequest>(operation, "last_rank")).last_rank;
}

std::optional<int64_t> verdict_words(const Operation& operation) {
  const auto& details = success<VerdictRequest>(operation, "verdict_words");
  if (const auto* verdict = std::get_if<VerdictOutcome>(&details)) return verdict->words;
  return std::nullopt;
}

std::vector<int64_t> discards(const Operation& operation) {
  const auto& details =
      success<VerdictRequest, FlushRequest, WithdrawalRequest>(operation, "discards");
  if (const auto* verdict = std::get_if<VerdictOutcome>(&details)) return verdict->discards;
  if (const auto* flush = std::get_if<FlushOutcome>(&details)) return flush->discards;
  return {};
}

bool is_discarded(const Operation& operation) {
  return std::holds_alternative<DiscardedOutcome>(
      success<BallotRequest, MeanRequest>(operation, "is_discarded"));
}

py::list reports(const Operation& operation) {
  const auto& details = success<BarrierRequest, CastRequest, VerdictRequest>(operation, "reports");
  py::list list;
  const auto add = [&](const auto* own) {
    if (!own) return;
    for (const Report& report : own->reports) {
      list.append(py::make_tuple(py::bytes(report.text), report.ranks.list()));
    }
  };
  add(std::get_if<ReportsOutcome>(&details));
  add(std::get_if<VerdictOutcome>(&details));
  return list;
}

void copy_result(const Operation& operation, size_t index, Address to, size_t bytes,
                 const Kernels& kernels, Address stream) {
  const Copy copy{pointer(to), operation.results.at(index).get(), bytes};
  if (bytes) kernels.copy(&copy, 1, pointer(stream));
}

}  // namespace

void bind_operation(py::module_& module) {
  py::class_<Operation, OperationPtr>(module, "Operation")
      .def(py::init(&make_operation))
      .def("set_reduction", &set_reduction)
      .def("set_exchange", &set_exchange)
      .def("set_zeros", &set_zeros)
      .def("set_bits", &set_bits)
      .def("set_round", &set_round)
      .def("set_mean", &set_mean)
      .def("set_gpu", &set_gpu)
      .def("set_root", &set_root)
      .def("set_splits", &set_splits)
      .def("set_report", &set_report)
      .def("set_awaits_joined", &set_awaits_joined)
      .def("set_quiet", &set_quiet)
      .def("number", [](const Operation& o) { return o.request.id; })
      .def("done", [](const Operation& o) { return o.done.load(); })
      .def("failure", [](const Operation& o) { return static_cast<int>(o.outcome.failure()); })
      .def("error", [](const Operation& o) { return o.outcome.error(); })
      .def("rows", &rows)
      .def("last_rank", &last_rank)
      .def("verdict_words", &verdict_words)
      .def("discards", &discards)
      .def("is_discarded", &is_discarded)
      .def("reports", &reports)
      .def("copy_result", &copy_result, py::call_guard<py::gil_scoped_release>());
}

}  // namespace horosign
