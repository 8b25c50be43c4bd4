#include "task.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "engine/words.h"

namespace horosign::testing {
namespace {

uint64_t mixed(uint64_t a, uint64_t b) {
  const uint64_t x = (a ^ b * 0x9E3779B97F4A7C15) * 0xBF58476D1CE4E5B9;
  return (x ^ x >> 29) * 0x94D049BB133111EB >> 16;
}

int sign(int value) { return (value > 0) - (value < 0); }

// The bits of `value` in that dtype. In the 16-bit floats it must be exact.
uint64_t bits_of(double value, DType dtype) {
  const auto single = static_cast<float>(value);
  uint64_t bits = 0;
  if (dtype == DType::Float64) return std::memcpy(&bits, &value, 8), bits;
  if (dtype > DType::Float64) return static_cast<int64_t>(value);
  std::memcpy(&bits, &single, 4);
  if (dtype != DType::Float16) return dtype == DType::Float32 ? bits : bits >> 16;
  return (bits >> 16 & 0x8000) | (value == 0 ? 0 : ((bits & 0x7FFFFFFF) >> 13) - (112 << 10));
}

std::string stored(const std::vector<double>& values, DType dtype) {
  const size_t width = element_bytes(dtype);
  std::string bytes(values.size() * width, '\0');
  for (size_t i = 0; i < values.size(); ++i) {
    const uint64_t bits = bits_of(values[i], dtype);
    std::memcpy(&bytes[i * width], &bits, width);
  }
  return bytes;
}

// The first item and the number of items of one of `parts` parts, the larger ones first.
std::pair<int64_t, int64_t> share(int64_t total, int parts, int part) {
  return {total / parts * part + std::min<int64_t>(part, total % parts),
          total / parts + (part < total % parts)};
}

}  // namespace

std::string plane_of(int64_t words, const std::function<bool(int64_t)>& bit) {
  std::string bytes(words * sizeof(Word), '\0');
  for (int64_t i = 0; i < words * kWordBits; ++i) bytes[i / 8] |= bit(i) << i % 8;
  return bytes;
}

bool Task::includes(int rank) const {
  return members.empty() || std::count(members.begin(), members.end(), rank);
}

Task Task::random(std::mt19937_64& random, int size, uint64_t seed) {
  const auto one_of = [&](const auto&... choices) {
    return std::array{choices...}[random() % sizeof...(choices)];
  };
  Task task;
  task.seed = seed;
  task.kind = one_of(Kind::Allreduce, Kind::Allreduce, Kind::Allreduce, Kind::Cast, Kind::Allgather,
                     Kind::Broadcast, Kind::Alltoall, Kind::Reducescatter, Kind::Barrier);
  for (int rank = 0, some = random() % 3 ? -1 : random() % 1024; rank < size; ++rank) {
    if (some >> rank & 1) task.members.push_back(rank);
  }
  task.on_gpu = task.kind != Kind::Barrier && random() % 2;
  task.in_place = random() % 2;
  task.dtype = one_of(DType::Float32, DType::Float16, DType::BFloat16, DType::Float64, DType::Int16,
                      DType::Int32);
  task.columns = one_of(1, 1, 3);
  const bool single = task.kind == Kind::Alltoall || task.kind == Kind::Cast;
  task.rows.resize(task.kind == Kind::Barrier ? 0 : single ? 1 : one_of(1, 1, 2, 5));
  for (int64_t& rows : task.rows) {
    const int most = random() % 200 ? one_of(2, 70, 200) : 30000;
    rows = random() % most / (task.kind == Kind::Cast ? 16 : 1);
  }
  task.root_position = random() % (task.members.empty() ? size : task.members.size());
  task.exchange = one_of(Exchange::Allgather, Exchange::Sharded);
  task.abstain = random() % 2;
  task.carries = task.kind == Kind::Cast && !task.abstain && random() % 2;
  if (task.kind == Kind::Allreduce) {
    const Op for_floats = task.dtype <= DType::Float64 ? Op::MajorityVote : Op::Sum;
    task.op = one_of(Op::Sum, Op::Min, Op::Max, Op::Product, for_floats, for_floats);
  }
  return task;
}

void* Tensors::add(const std::string& bytes) {
  Block& block = blocks_->emplace_back(Block{std::vector<char>(bytes.size(), '\x3C'), bytes});
  if (gpu_) return device_address(block.memory.data());
  std::copy(bytes.begin(), bytes.end(), block.memory.begin());
  return block.memory.data();
}

// A stream for each operation, so that waiting for one makes up for no other.
void Tensors::produce(Operation& operation) {
  if (!gpu_) return;
  const Stream stream = gpu_->create_user_stream();
  if (gate) gpu_->queue(stream, gate);
  gpu_->queue(stream, [blocks = blocks_] {
    for (Block& block : *blocks) {
      std::copy(block.contents.begin(), block.contents.end(), block.memory.begin());
    }
    return true;
  });
  operation.request.placement = std::max(operation.request.placement, Placement::Gpu);
  operation.gpu = gpu_;
  operation.produced = std::make_unique<Fence>(*gpu_, stream);
  gpu_->destroy_stream(stream);
}

const char* Tensors::peek(const void* address) const {
  return static_cast<const char*>(gpu_ ? memory_behind(address) : address);
}

// With an odd seed, the members of an allgather differ in their rows.
int64_t Started::rows_of(int position, size_t tensor) const {
  int64_t rows = 0;
  if (task_.kind == Kind::Alltoall) {
    for (int to = 0; to < size(); ++to) rows += rows_between(position, to);
    return rows;
  }
  return task_.rows[tensor] + (task_.kind == Kind::Allgather && task_.seed % 2 ? position : 0);
}

int64_t Started::rows_between(int from, int to) const {
  return mixed(task_.seed, from * 64 + to) % (task_.rows[0] / size() + 2);
}

// From -2 to 2, so that every sum and product is exact in every dtype and order.
int Started::value(int position, size_t tensor, int64_t index) const {
  return static_cast<int>(mixed(task_.seed << 12 | position << 6 | tensor, index) % 5) - 2;
}

// In a one-bit ballot, the zeros of odd positions vote -1.
int Started::vote(int position, size_t tensor, int64_t index) const {
  const int own = sign(value(position, tensor, index));
  return own || task_.abstain ? own : position % 2 ? -1 : 1;
}

int Started::stored_carry(int64_t index) const { return mixed(~task_.seed, index) % size(); }

std::pair<int64_t, int64_t> Started::tallied_words() const {
  return task_.exchange == Exchange::Sharded ? share(task_.rows[0], size(), position_)
                                             : share(task_.rows[0], 1, 0);
}

Started::Started(const Rank& rank, Task task, bool wake,
                 const std::function<void(Operation&, Tensors&)>& change)
    : rank_(rank), task_(std::move(task)), tensors_(rank, task_.on_gpu) {
  std::vector<int>& members = task_.members;
  if (members.empty()) members = rank.everyone();
  position_ = std::find(members.begin(), members.end(), rank.rank) - members.begin();
  Request& request = operation->request;
  request.members = RankSet(members);
  request.name = "task " + std::to_string(task_.seed);
  if (task_.nccl_is_taken) request.placement = Placement::GpuWithNcclTaken;
  request.details = details();
  operation->zero_negative = position_ % 2 && !task_.abstain;
  if (task_.kind == Kind::Cast) {
    add_cast();
  } else {
    for (size_t i = 0; i < task_.rows.size(); ++i) add_tensor(i);
  }
  if (change) change(*operation, tensors_);
  tensors_.produce(*operation);
  rank.engine.submit(operation, wake);
}

Request::Details Started::details() const {
  const Reducing how{task_.op, task_.prescale, task_.postscale};
  switch (task_.kind) {
    case Kind::Allreduce:
      if (task_.op == Op::MajorityVote) return MajorityVoteRequest{task_.exchange, task_.abstain};
      return AllreduceRequest{how};
    case Kind::Allgather:
      return AllgatherRequest{how};
    case Kind::Broadcast:
      return BroadcastRequest{task_.members.at(task_.root_position)};
    case Kind::Alltoall: {
      AlltoallRequest request;
      for (int to = 0; to < size(); ++to) request.splits.push_back(rows_between(position_, to));
      return request;
    }
    case Kind::Reducescatter:
      return ReducescatterRequest{how};
    case Kind::Cast:
      return CastRequest{task_.rows[0], task_.exchange, task_.abstain, task_.carries, {}};
    default:
      CHECK(task_.kind == Kind::Barrier);
      return BarrierRequest{};
  }
}

void Started::add_tensor(size_t tensor) {
  const int64_t rows = rows_of(position_, tensor);
  std::vector<double> values(rows * task_.columns);
  for (size_t i = 0; i < values.size(); ++i) values[i] = value(position_, tensor, i);
  void* input = tensors_.add(stored(values, task_.dtype));
  void* output = input;
  const size_t row_bytes = task_.columns * element_bytes(task_.dtype);
  if (task_.kind == Kind::Reducescatter) {
    output = tensors_.add_output(share(rows, size(), position_).second * row_bytes);
  } else if (task_.kind == Kind::Allreduce && !task_.in_place) {
    output = tensors_.add_output(rows * row_bytes);
  }
  operation->request.tensors.push_back({task_.dtype, {rows, task_.columns}});
  operation->inputs.push_back(input);
  operation->outputs.push_back(output);
}

void Started::add_cast() {
  const int64_t words = task_.rows[0];
  const auto plane = [&](const std::string& bytes) {
    return static_cast<Word*>(tensors_.add(bytes));
  };
  const std::string blank(words * sizeof(Word), '\x5A');
  PackedBits& own = operation->bits;
  own.ballot.negative =
      plane(plane_of(words, [&](int64_t i) { return vote(position_, 0, i) < 0; }));
  if (task_.abstain) {
    own.ballot.nonzero = plane(plane_of(words, [&](int64_t i) { return vote(position_, 0, i); }));
  }
  own.verdict.negative = plane(blank);
  if (!task_.carries && (task_.abstain || size() % 2 == 0)) own.verdict.nonzero = plane(blank);
  if (!task_.carries) return;
  const std::pair<int64_t, int64_t> shard = tallied_words();
  std::string carry;
  for (int p = 0; p < carry_planes(size()); ++p) {
    carry += plane_of(shard.second, [&](int64_t i) {
      return stored_carry(shard.first * kWordBits + i) >> p & 1;
    });
  }
  own.carry = plane(carry);
  own.next_carry = static_cast<Word*>(tensors_.add_output(carry.size()));
}

double Started::reduced(size_t tensor, int64_t index) const {
  if (task_.op == Op::MajorityVote) {
    int sum = 0;
    for (int position = 0; position < size(); ++position) sum += vote(position, tensor, index);
    return sign(sum);
  }
  double result = value(0, tensor, index) * task_.prescale;
  for (int position = 1; position < size(); ++position) {
    const double next = value(position, tensor, index) * task_.prescale;
    result = task_.op == Op::Min       ? std::min(result, next)
             : task_.op == Op::Max     ? std::max(result, next)
             : task_.op == Op::Product ? result * next
                                       : result + next;
  }
  return result * task_.postscale / (task_.op == Op::Average ? size() : 1);
}

std::vector<double> Started::expected(size_t tensor) const {
  std::vector<double> values;
  const int64_t columns = task_.columns;
  const auto take = [&](int position, int64_t first_row, int64_t rows) {
    for (int64_t i = first_row * columns; i < (first_row + rows) * columns; ++i) {
      values.push_back(position < 0 ? reduced(tensor, i) : value(position, tensor, i));
    }
  };
  const int64_t rows = task_.rows[tensor];
  if (task_.kind == Kind::Allreduce) take(-1, 0, rows);
  if (task_.kind == Kind::Broadcast) take(task_.root_position, 0, rows);
  if (task_.kind == Kind::Reducescatter) {
    const auto [first, count] = share(rows, size(), position_);
    take(-1, first, count);
  }
  for (int from = 0; from < size(); ++from) {
    if (task_.kind == Kind::Allgather) take(from, 0, rows_of(from, tensor));
    if (task_.kind != Kind::Alltoall) continue;
    int64_t first = 0;
    for (int to = 0; to < position_; ++to) first += rows_between(from, to);
    take(from, first, rows_between(from, position_));
  }
  return values;
}

void Started::check_cast() const {
  const PackedBits& own = operation->bits;
  const auto bit = [&](const Word* plane, int64_t i) {
    return tensors_.peek(plane)[i / 8] >> i % 8 & 1;
  };
  const auto [first, words] = tallied_words();
  for (int64_t i = 0; i < task_.rows[0] * kWordBits; ++i) {
    int sum = task_.carries ? 2 * (stored_carry(i) - size() / 2) : 0;
    for (int position = 0; position < size(); ++position) sum += vote(position, 0, i);
    const int verdict = task_.carries && sum == 0 ? 1 : sign(sum);
    CHECK_THAT(bit(own.verdict.negative, i) == (verdict < 0), operation->request.name);
    CHECK(own.verdict.nonzero ? bit(own.verdict.nonzero, i) == (verdict != 0) : verdict != 0);
    const int64_t local = i - first * kWordBits;
    if (!task_.carries || local < 0 || local >= words * kWordBits) continue;
    const int next = (sum - size() * verdict) / 2 + size() / 2;
    for (int p = 0; p < carry_planes(size()); ++p) {
      CHECK(bit(own.next_carry + p * words, local) == (next >> p & 1));
    }
  }
}

void Started::check() const {
  rank_.wait(*operation);
  CHECK_THAT(operation->outcome.failure() == Failure::None, operation->outcome.error());
  if (task_.kind == Kind::Cast) return check_cast();
  const bool engine_made_it = task_.kind == Kind::Allgather || task_.kind == Kind::Alltoall;
  for (size_t i = 0; i < task_.rows.size(); ++i) {
    const std::string right = stored(expected(i), task_.dtype);
    const void* result = engine_made_it ? operation->results.at(i).get() : operation->outputs[i];
    CHECK_THAT(right.empty() || std::memcmp(right.data(), tensors_.peek(result), right.size()) == 0,
               "Rank " + std::to_string(rank_.rank) + " got a wrong " + label(operation->request));
  }
}

std::string Started::error(Failure failure) const {
  rank_.wait(*operation);
  CHECK_THAT(operation->outcome.failure() == failure, operation->outcome.error());
  return operation->outcome.error();
}

void run_together(const Rank& rank, std::vector<Task> tasks) {
  std::deque<Started> started;
  for (size_t i = 0; i < tasks.size(); ++i) {
    tasks[i].seed = i;
    if (tasks[i].includes(rank.rank)) started.emplace_back(rank, tasks[i], false);
  }
  for (; !started.empty(); started.pop_back()) started.back().check();
}

void run_singly(const Rank& rank, const std::vector<Task>& tasks) {
  for (size_t i = 0; i < tasks.size(); ++i) {
    Task task = tasks[i];
    task.seed = i;
    if (task.includes(rank.rank)) Started(rank, task, false).check();
  }
}

}  // namespace horosign::testing
