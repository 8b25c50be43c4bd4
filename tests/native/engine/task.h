// Operations on tensors whose contents follow from a seed, so every rank knows the right result.
#pragma once

#include <random>

#include "job.h"

namespace horosign::testing {

// What all members submit.
struct Task {
  Kind kind = Kind::Allreduce;  // Up to Reducescatter, or Barrier or Cast.
  Op op = Op::Sum;
  std::vector<int64_t> rows{100};  // Of each tensor. Words for a Cast.
  int64_t columns = 1;
  DType dtype = DType::Float32;
  bool on_gpu = true, nccl_is_taken = false, in_place = false;
  double prescale = 1, postscale = 1;
  int root_position = 0;
  Exchange exchange = Exchange::Allgather;
  bool abstain = false, carries = false;
  std::vector<int> members;  // Empty for all ranks.
  uint64_t seed = 0;         // It is also the name.

  bool includes(int rank) const;
  static Task random(std::mt19937_64& random, int size, uint64_t seed);
};

// One rank's tensors for an operation. They are freed with it, so that ASan sees any later use.
class Tensors {
 public:
  Tensors(const Rank& rank, bool on_gpu) : gpu_(on_gpu ? &rank.gpu : nullptr) {}

  // On a GPU they hold rubbish until the stream that `produce` makes has run.
  void* add(const std::string& bytes);
  // Memory that the engine is to fill. That stream is not yet done with its earlier contents.
  void* add_output(size_t bytes) { return add(std::string(bytes, '\x5A')); }
  void produce(Operation& operation);
  // Reads without running any stream.
  const char* peek(const void* address) const;

  FakeGpu::Work gate;  // If set, what that stream does first.

 private:
  struct Block {
    std::vector<char> memory;
    std::string contents;
  };

  FakeGpu* gpu_;
  std::shared_ptr<std::deque<Block>> blocks_ = std::make_shared<std::deque<Block>>();
};

// A task in flight on one rank.
class Started {
 public:
  // `change` can spoil the operation before it is submitted.
  Started(const Rank& rank, Task task, bool wake = true,
          const std::function<void(Operation&, Tensors&)>& change = nullptr);

  // Waits, and checks every element of the result.
  void check() const;
  // Waits, and returns the error of an operation that must have failed.
  std::string error(Failure failure) const;

  const OperationPtr operation = std::make_shared<Operation>();

 private:
  int size() const { return static_cast<int>(task_.members.size()); }
  int64_t rows_of(int position, size_t tensor) const;
  int64_t rows_between(int from, int to) const;
  int value(int position, size_t tensor, int64_t index) const;
  int vote(int position, size_t tensor, int64_t index) const;
  int stored_carry(int64_t index) const;
  std::pair<int64_t, int64_t> tallied_words() const;
  Request::Details details() const;
  void add_tensor(size_t tensor);
  void add_cast();
  double reduced(size_t tensor, int64_t index) const;
  std::vector<double> expected(size_t tensor) const;
  void check_cast() const;

  const Rank& rank_;
  Task task_;
  int position_;
  Tensors tensors_;
};

// Starts all that include this rank, and then checks them. Each gets a seed of its own.
void run_together(const Rank& rank, std::vector<Task> tasks);
// Checks each before it starts the next, so that none are fused.
void run_singly(const Rank& rank, const std::vector<Task>& tasks);

// A plane of `words` words, in which `bit` gives each.
std::string plane_of(int64_t words, const std::function<bool(int64_t)>& bit);

}  // namespace horosign::testing
