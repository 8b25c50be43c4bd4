#include "fake_gpu.h"
#include "kernels/cpu/paths.h"

namespace horosign::testing {
namespace {

Bits behind(Bits bits) { return {memory_behind(bits.negative), memory_behind(bits.nonzero)}; }

// Lists in host memory are read during the call, and device memory only when the stream gets there.
class QueuedKernels final : public Kernels {
 public:
  explicit QueuedKernels(FakeGpu& gpu) : gpu_(gpu) {}

  void cast(const Bucket& bucket, Bits ballot, int32_t* nonfinite, Stream stream) const override {
    over(bucket, stream, [ballot, nonfinite](const Bucket& copy) {
      cpu().cast(copy, behind(ballot), memory_behind(nonfinite), nullptr);
    });
  }

  void unpack(const Bucket& bucket, Bits bits, Stream stream) const override {
    over(bucket, stream, [bits](const Bucket& copy) { cpu().unpack(copy, behind(bits), nullptr); });
  }

  void tally(const Tally& given, Stream stream) const override {
    std::vector<Bits> ballots;
    for (int i = 0; i < given.voters; ++i) ballots.push_back(behind(given.ballots[i]));
    gpu_.queue(stream, [tally = given, ballots]() mutable {
      tally.ballots = ballots.data();
      tally.verdict = behind(tally.verdict);
      tally.carry = memory_behind(tally.carry);
      tally.next_carry = memory_behind(tally.next_carry);
      return cpu().tally(tally, nullptr), true;
    });
  }

  void reduce(const Reduction& given, Stream stream) const override {
    std::vector<const void*> sources;
    for (int i = 0; i < given.count; ++i) sources.push_back(memory_behind(given.sources[i]));
    gpu_.queue(stream, [how = given, sources]() mutable {
      how.sources = sources.data();
      how.output = memory_behind(how.output);
      return cpu().reduce(how, nullptr), true;
    });
  }

  void copy(const Copy* given, int64_t count, Stream stream) const override {
    std::vector<Copy> copies;
    for (const Copy* copy = given; copy != given + count; ++copy) {
      copies.push_back({memory_behind(copy->to), memory_behind(copy->from), copy->bytes});
    }
    gpu_.queue(stream,
               [copies] { return cpu().copy(copies.data(), copies.size(), nullptr), true; });
  }

  void measure(const Distances& given, void* ballot, int32_t*, Stream stream) const override {
    over(given, stream, [ballot](const Distances& copy) {
      cpu().measure(copy, memory_behind(ballot), nullptr, nullptr);
    });
  }

  void outer_step(const Distances& given, const OuterStep& how, Stream stream) const override {
    over(given, stream, [how](const Distances& copy) {
      OuterStep step = how;
      step.ballots = memory_behind(how.ballots);
      step.own = memory_behind(how.own);
      cpu().outer_step(copy, step, nullptr);
    });
  }

  void commit(const Bucket&, Bits, Stream) const override { fail("the engine never commits"); }
  void advance(const Tracks&, int32_t*, Stream) const override {
    fail("the engine moves no weight");
  }
  void count(const Bits*, int, int64_t, int32_t*, Stream) const override {
    fail("the engine never counts");
  }
  void compare(Bits, Bits, int64_t, int64_t*, Stream) const override {
    fail("the engine never compares");
  }

 private:
  static const Kernels& cpu() { return cpu::portable_kernels(); }

  void over(const Bucket& given, Stream stream, std::function<void(const Bucket&)> kernel) const {
    CHECK(given.rule == Rule::Sign);
    std::vector<Slot> slots(given.slots, given.slots + given.count);
    for (Slot& slot : slots) {
      slot.gradient = memory_behind(slot.gradient);
      slot.weight = memory_behind(slot.weight);
    }
    gpu_.queue(stream, [bucket = given, slots, kernel]() mutable {
      bucket.slots = slots.data();
      return kernel(bucket), true;
    });
  }

  // The engine has one stretch at a time: a shard's remainder.
  void over(const Distances& given, Stream stream,
            std::function<void(const Distances&)> kernel) const {
    CHECK(given.count == 1);
    Stretch stretch = *given.stretches;
    stretch.weight = memory_behind(stretch.weight);
    gpu_.queue(stream, [distances = given, stretch, kernel]() mutable {
      distances.stretches = &stretch;
      return kernel(distances), true;
    });
  }

  FakeGpu& gpu_;
};

}  // namespace

std::unique_ptr<Kernels> queued_kernels(FakeGpu& gpu) {
  return std::make_unique<QueuedKernels>(gpu);
}

}  // namespace horosign::testing
