#include "engine/matching.h"

#include <algorithm>

#include "engine/words.h"

namespace horosign {
namespace {

// The two sides of a disagreement, and what the ranks should have one of.
struct Difference {
  std::string theirs, ours, remedy;
  int tensor = -1;
};

std::string as_dtype(DType dtype) {
  static const char* const kNames[] = {"float32", "float16", "bfloat16", "float64", "uint8",
                                       "int8",    "int16",   "int32",    "int64",   "bool"};
  return std::string("as ") + kNames[static_cast<int>(dtype)];
}

std::string with_shape(const std::vector<int64_t>& shape) {
  std::string text = "with shape [";
  for (size_t i = 0; i < shape.size(); ++i) text += (i ? ", " : "") + std::to_string(shape[i]);
  return text + "]";
}

Op op_of(const Request& request) {
  if (request.is<MajorityVoteRequest>()) return Op::MajorityVote;
  return request.reducing() ? request.reducing()->op : Op{};
}

std::string with_op(const Request& request) {
  static const char* const kNames[] = {"Average", "Sum",     "Adasum",      "Min",
                                       "Max",     "Product", "MajorityVote"};
  return std::string("with op ") + kNames[static_cast<int>(op_of(request))];
}

std::string with_factors(const Reducing& how) {
  return "with prescale_factor " + number_text(how.prescale) + " and postscale_factor " +
         number_text(how.postscale);
}

// What the members of a vote must agree on, whichever kind it is.
struct VoteOptions {
  Exchange exchange;
  bool abstain, carries;
  int64_t step;
};

std::optional<VoteOptions> vote_options(const Request& request) {
  if (const auto* vote = std::get_if<MajorityVoteRequest>(&request.details)) {
    return VoteOptions{vote->exchange, vote->abstain, false, vote->step};
  }
  if (const auto* cast = std::get_if<CastRequest>(&request.details)) {
    return VoteOptions{cast->exchange, cast->abstain, cast->carries, 0};
  }
  if (const auto* ballot = std::get_if<BallotRequest>(&request.details)) {
    return VoteOptions{ballot->exchange, true, false, 0};
  }
  if (const auto* mean = std::get_if<MeanRequest>(&request.details)) {
    return VoteOptions{mean->exchange, false, false, 0};
  }
  return std::nullopt;
}

std::optional<Difference> compare(const VoteOptions& a, const VoteOptions& b) {
  const auto differ = [&](auto describe, const char* remedy) {
    return Difference{describe(a), describe(b), remedy};
  };
  if (a.abstain != b.abstain) {
    return differ([](auto& o) { return o.abstain ? "with abstain True" : "with abstain False"; },
                  "value of abstain");
  }
  if (a.exchange != b.exchange) {
    const auto with_exchange = [](const VoteOptions& o) {
      return o.exchange == Exchange::Sharded ? "with exchange 'sharded'"
                                             : "with exchange 'allgather'";
    };
    return differ(with_exchange, "exchange");
  }
  if (a.carries != b.carries) {
    return differ([](auto& o) { return o.carries ? "with a carry" : "without a carry"; },
                  "update rule");
  }
  if (a.step != b.step) {
    return differ([](auto& o) { return "with step " + std::to_string(o.step); }, "step");
  }
  return std::nullopt;
}

// An optimizer packs these, so their dtypes and shapes mean nothing to the user.
bool is_packed(const Request& request) {
  return request.is<CastRequest, BallotRequest, MeanRequest>();
}

std::string with_bytes(const Request& request) {
  return "with " + std::to_string(request.bytes()) + " bytes";
}

// Both are of one kind. Once their ops agree, their details are of one type too.
std::optional<Difference> compare(const Request& a, const Request& b) {
  const auto differ = [&](auto describe, const char* remedy) {
    return Difference{describe(a), describe(b), remedy};
  };
  if (is_packed(a) && a.bytes() != b.bytes()) {
    return differ(with_bytes, "model, and one set of arguments to DistributedOptimizer,");
  }
  if (op_of(a) != op_of(b)) return differ(with_op, "op");
  if (a.tensors.size() != b.tensors.size()) {
    return differ([](auto& r) { return "with " + std::to_string(r.tensors.size()) + " tensors"; },
                  "number of tensors");
  }
  const int free_dimensions = a.is<AllgatherRequest, AlltoallRequest>();
  for (int i = 0; i < static_cast<int>(a.tensors.size()); ++i) {
    const TensorType &x = a.tensors[i], &y = b.tensors[i];
    if (x.dtype != y.dtype) return Difference{as_dtype(x.dtype), as_dtype(y.dtype), "dtype", i};
    if (x.shape.size() != y.shape.size() ||
        !std::equal(x.shape.begin() + free_dimensions, x.shape.end(),
                    y.shape.begin() + free_dimensions)) {
      return Difference{with_shape(x.shape), with_shape(y.shape),
                        free_dimensions ? "shape past dimension 0" : "shape", i};
    }
  }
  if (a.on_gpu() != b.on_gpu()) {
    return differ([](auto& r) { return r.on_gpu() ? "on CUDA" : "on the CPU"; }, "kind of device");
  }
  if (const Reducing *x = a.reducing(), *y = b.reducing();
      x && (x->prescale != y->prescale || x->postscale != y->postscale)) {
    return Difference{with_factors(*x), with_factors(*y), "pair of factors"};
  }
  const auto root = [](const Request& r) { return std::get<BroadcastRequest>(r.details).root; };
  if (a.is<BroadcastRequest>() && root(a) != root(b)) {
    return differ([&](auto& r) { return "with root_rank " + std::to_string(root(r)); },
                  "root_rank");
  }
  if (const auto options = vote_options(a)) return compare(*options, vote_options(b).value());
  return std::nullopt;
}

std::string submitted(int rank, const Request& request, int64_t tensor) {
  const bool one_of_several = tensor >= 0 && request.tensors.size() > 1;
  return "rank " + std::to_string(rank) + " submitted " +
         (one_of_several ? "tensor " + std::to_string(tensor) + " of " : "") + label(request) + " ";
}

}  // namespace

std::optional<FailedOutcome> find_fault(const Requests& requests) {
  std::optional<FailedOutcome> fault;
  const auto& [first_rank, first] = *requests.begin();
  for (const auto& [rank, request] : requests) {
    if (const auto difference = compare(request, first)) {
      return FailedOutcome{Failure::Mismatch,
                           submitted(rank, request, difference->tensor) + difference->theirs +
                               ", rank " + std::to_string(first_rank) + " " + difference->ours +
                               "; use one " + difference->remedy + " on all ranks"};
    }
    const auto* vote = std::get_if<MajorityVoteRequest>(&request.details);
    if (vote && vote->nonfinite >= 0 && !fault) {
      fault = {Failure::NonFinite,
               submitted(rank, request, vote->nonfinite) +
                   "with a NaN or an infinity, which a sign would hide; no tensor was changed, "
                   "so skip this vote or replace those values (torch.nan_to_num)"};
    }
  }
  return fault;
}

std::vector<Report> gather_reports(const Requests& requests) {
  std::vector<Report> reports;
  std::map<std::string_view, size_t> places;
  for (const auto& [rank, request] : requests) {
    const std::string& text = *request.report();
    const auto [place, is_new] = places.emplace(text, reports.size());
    if (is_new) reports.push_back({text, {}});
    reports[place->second].ranks.add(rank);
  }
  if (reports.size() == 1 && reports[0].text.empty()) reports.clear();
  return reports;
}

std::string match_key(const Request& request) {
  const Kind kind = request.is_of_rounds() ? Kind::Ballot : request.kind();
  return static_cast<char>(kind) + std::to_string(request.count) + ' ' +
         std::to_string(request.name.size()) + ' ' + request.name + request.members.bits;
}

}  // namespace horosign
