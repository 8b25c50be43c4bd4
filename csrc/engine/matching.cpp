#include "engine/matching.h"

#include <algorithm>
#include <optional>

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

std::string with_op(const Request& request) {
  static const char* const kNames[] = {"Average", "Sum",     "Adasum",      "Min",
                                       "Max",     "Product", "MajorityVote"};
  return std::string("with op ") + kNames[static_cast<int>(request.op)];
}

std::string with_factors(const Request& request) {
  return "with prescale_factor " + number_text(request.prescale) + " and postscale_factor " +
         number_text(request.postscale);
}

std::string with_vote_options(const Request& request) {
  return std::string("with exchange ") +
         (request.exchange == Exchange::Sharded ? "'sharded'" : "'allgather'") + ", abstain " +
         (request.abstain ? "True" : "False") + (request.carries ? ", a carry" : "") +
         " and step " + std::to_string(request.step);
}

std::optional<Difference> compare(const Request& a, const Request& b) {
  const auto differ = [&](auto describe, const char* remedy) {
    return Difference{describe(a), describe(b), remedy};
  };
  if (a.op != b.op) return differ(with_op, "op");
  if (a.tensors.size() != b.tensors.size()) {
    return differ([](auto& r) { return "with " + std::to_string(r.tensors.size()) + " tensors"; },
                  "number of tensors");
  }
  const int free_dimensions = a.kind == Kind::Allgather || a.kind == Kind::Alltoall;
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
  if (a.on_gpu != b.on_gpu) {
    return differ([](auto& r) { return r.on_gpu ? "on CUDA" : "on the CPU"; }, "kind of device");
  }
  if (a.prescale != b.prescale || a.postscale != b.postscale) {
    return differ(with_factors, "pair of factors");
  }
  if (a.root != b.root) {
    return differ([](auto& r) { return "with root_rank " + std::to_string(r.root); }, "root_rank");
  }
  if (std::tie(a.exchange, a.abstain, a.carries, a.step) !=
      std::tie(b.exchange, b.abstain, b.carries, b.step)) {
    return differ(with_vote_options, "choice of these");
  }
  return std::nullopt;
}

std::string submitted(int rank, const Request& request, int64_t tensor) {
  const bool one_of_several = tensor >= 0 && request.tensors.size() > 1;
  return "rank " + std::to_string(rank) + " submitted " +
         (one_of_several ? "tensor " + std::to_string(tensor) + " of " : "") + label(request) + " ";
}

}  // namespace

Outcome find_fault(const Requests& requests) {
  Outcome fault;
  const auto& [first_rank, first] = *requests.begin();
  for (const auto& [rank, request] : requests) {
    if (const auto difference = compare(request, first)) {
      fault.failure = Failure::Mismatch;
      fault.error = submitted(rank, request, difference->tensor) + difference->theirs + ", rank " +
                    std::to_string(first_rank) + " " + difference->ours + "; use one " +
                    difference->remedy + " on all ranks";
      return fault;
    }
    if (request.nonfinite >= 0 && fault.failure == Failure::None) {
      fault.failure = Failure::NonFinite;
      fault.error = submitted(rank, request, request.nonfinite) +
                    "with a NaN or an infinity, which a sign would hide; no tensor was changed, "
                    "so skip this vote or replace those values (torch.nan_to_num)";
    }
  }
  return fault;
}

std::vector<Note> gather_notes(const Requests& requests) {
  std::vector<Note> notes;
  std::map<std::string_view, size_t> places;
  for (const auto& [rank, request] : requests) {
    const auto [place, is_new] = places.emplace(request.note, notes.size());
    if (is_new) notes.push_back({request.note, {}});
    notes[place->second].ranks.add(rank);
  }
  if (notes.size() == 1 && notes[0].text.empty()) notes.clear();
  return notes;
}

std::string match_key(const Request& request) {
  return static_cast<char>(request.kind) + std::to_string(request.count) + ' ' +
         std::to_string(request.name.size()) + ' ' + request.name + request.members.bits;
}

}  // namespace horosign
