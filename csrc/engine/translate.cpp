#include "engine/translate.h"

#include <algorithm>
#include <numeric>

#include "collectives/dense.h"
#include "collectives/mean.h"
#include "engine/words.h"

namespace horosign {
namespace {

// Up to this much, sending everything to everyone costs less than a second phase.
constexpr size_t kMaxDirectBytes = 32 << 10;

int position_of(int rank, const std::vector<int>& ranks) {
  return static_cast<int>(std::lower_bound(ranks.begin(), ranks.end(), rank) - ranks.begin());
}

std::vector<int> all_positions(const Program& program) {
  std::vector<int> positions(program.size());
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

int64_t vote_words(const Request& request) {
  int64_t words = 0;
  for (const TensorType& tensor : request.tensors) words += words_for(tensor.numel());
  return words;
}

// Calls `kernel` with each run of a vote's tensors that share a dtype, and the run's first index.
template <typename Kernel>
void for_each_bucket(const Operation& operation, Kernel kernel) {
  const std::vector<TensorType>& tensors = operation.request.tensors;
  std::vector<Slot> slots(tensors.size());
  int64_t word = 0;
  for (size_t i = 0, first = 0; i < tensors.size(); ++i) {
    slots[i].gradient = operation.inputs[i];
    slots[i].weight = operation.outputs[i];
    slots[i].numel = tensors[i].numel();
    slots[i].first_word = word;
    slots[i].zero_negative = operation.zero_negative;
    word += words_for(slots[i].numel);
    if (i + 1 < tensors.size() && tensors[i + 1].dtype == tensors[i].dtype) continue;
    const auto count = static_cast<int64_t>(i + 1 - first);
    kernel(Bucket{&slots[first], count, tensors[i].dtype, Rule::Sign}, first);
    first = i + 1;
  }
}

Reduction reduction(const Operation& operation, const Reducing& asked, size_t i) {
  const Request& request = operation.request;
  Reduction how{};
  how.output = operation.outputs[i];
  how.numel = request.tensors[i].numel();
  how.dtype = request.tensors[i].dtype;
  how.op = asked.op == Op::Min       ? ReduceOp::Min
           : asked.op == Op::Max     ? ReduceOp::Max
           : asked.op == Op::Product ? ReduceOp::Product
                                     : ReduceOp::Sum;
  how.prescale = asked.prescale;
  how.postscale = asked.postscale;
  // Joined ranks are members too.
  if (asked.op == Op::Average) how.divisor = static_cast<int>(request.members.list().size());
  return how;
}

int64_t row_bytes(const TensorType& tensor) {
  return tensor.row_elements() * element_bytes(tensor.dtype);
}

// Adds an operation to a program, by the type of its request.
struct Adder {
  Program& program;
  Operation& operation;
  const std::vector<int>& ranks;
  bool direct;
  const std::vector<TensorType>& tensors = operation.request.tensors;

  void operator()(const AllreduceRequest& request) const {
    for (size_t i = 0; i < tensors.size(); ++i) {
      allreduce(program, operation.inputs[i], reduction(operation, request.how, i), direct);
    }
  }

  void operator()(const MajorityVoteRequest& request) const {
    const int64_t words = vote_words(operation.request);
    if (words == 0) return;
    const bool ties = verdict_can_be_zero(program.size(), request.abstain, false);
    const Vote vote{request.exchange, words, request.abstain,
                    planes_at(operation.packed.get(), words, request.abstain),
                    planes_at(program.scratch(planes_bytes(words, ties)), words, ties)};
    exchange_ballots(program, vote, all_positions(program));
    program.after(1, [&lane = program.lane(), &operation = operation, verdict = vote.verdict] {
      for_each_bucket(operation, [&](const Bucket& bucket, size_t) {
        lane.kernels.unpack(bucket, verdict, lane.stream);
      });
    });
  }

  void operator()(const AllgatherRequest&) const {
    for (size_t i = 0; i < tensors.size(); ++i) {
      const Parts received = received_bytes(i);
      allgather(program, operation.inputs[i], add_result(received.total()), received);
    }
  }

  void operator()(const BroadcastRequest& request) const {
    for (size_t i = 0; i < tensors.size(); ++i) {
      broadcast(program, operation.outputs[i], tensors[i].bytes(), position_of(request.root, ranks),
                direct || program.size() == 2);
    }
  }

  void operator()(const AlltoallRequest& request) const {
    const Parts received = received_bytes(0);
    alltoall(program, operation.inputs.at(0), Parts(request.splits).times(row_bytes(tensors.at(0))),
             add_result(received.total()), received);
  }

  void operator()(const ReducescatterRequest& request) const {
    for (size_t i = 0; i < tensors.size(); ++i) {
      const Parts rows = Parts::even(tensors[i].shape[0], program.size());
      reducescatter(program, operation.inputs[i], rows.times(tensors[i].row_elements()),
                    reduction(operation, request.how, i));
    }
  }

  void operator()(const CastRequest& request) const {
    const PackedBits& bits = operation.bits;
    exchange_ballots(program,
                     {request.exchange, request.words, request.abstain, bits.ballot, bits.verdict,
                      request.carries, bits.carry, bits.next_carry},
                     all_positions(program));
  }

  void operator()(const MeanRequest& request) const {
    const TensorType& ballot = tensors.at(0);
    if (ballot.dtype != DType::Int16) return (*this)(AllreduceRequest{{Op::Average}});
    const bool is_fine = ballot.shape.at(1) == sizeof(FineBlock) / sizeof(int16_t);
    exchange_blocks(program, request.exchange, is_fine ? Code::Fine : Code::Compact,
                    ballot.shape.at(0), operation.inputs[0], operation.outputs[0],
                    operation.remainder);
  }

  void operator()(const VerdictRequest&) const {
    const auto& round = std::get<VerdictOutcome>(operation.outcome.details);
    const Bits verdict = planes_at(add_result(planes_bytes(round.words, true)), round.words, true);
    std::vector<int> voters;
    for (const Report& report : round.reports) {
      for (const int rank : report.ranks.list()) voters.push_back(position_of(rank, ranks));
    }
    exchange_ballots(program, {round.exchange, round.words, true, operation.bits.ballot, verdict},
                     voters);
  }

  // The sequencer answers the rest itself.
  template <typename Other>
  void operator()(const Other&) const {
    throw std::logic_error(label(operation.request) + " was launched, but has nothing to send");
  }

  Parts received_bytes(size_t tensor) const {
    const auto& outcome = std::get<RowsOutcome>(operation.outcome.details);
    return Parts(outcome.of_tensor(tensor, program.size())).times(row_bytes(tensors.at(tensor)));
  }

  std::byte* add_result(size_t bytes) const {
    return operation.results.emplace_back(program.lane().pool.take(bytes)).get();
  }
};

}  // namespace

void pack_vote(Operation& operation, const Lane& lane, int32_t* nonfinite) {
  const int64_t words = vote_words(operation.request);
  if (words == 0) return;
  const bool abstain = std::get<MajorityVoteRequest>(operation.request.details).abstain;
  operation.packed = lane.pool.take(planes_bytes(words, abstain));
  const Bits ballot = planes_at(operation.packed.get(), words, abstain);
  for_each_bucket(operation, [&](const Bucket& bucket, size_t first) {
    lane.kernels.cast(bucket, ballot, nonfinite + first, lane.stream);
  });
}

void add_to_program(Program& program, Operation& operation, const std::vector<int>& ranks,
                    size_t launch_bytes) {
  const bool direct = launch_bytes * (program.size() - 1) <= kMaxDirectBytes;
  std::visit(Adder{program, operation, ranks, direct}, operation.request.details);
}

}  // namespace horosign
