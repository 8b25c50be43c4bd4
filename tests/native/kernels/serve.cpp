// Runs the kernel calls that support/kernel_server.py writes to stdin, so that one set of tests
// reaches an emulator, a sanitizer and a GPU alike.
//
// A request is a run of 8-byte numbers: a count of buffers; for each its size, its distance from
// an aligned address and its bytes; then the kernel and its arguments, where a pointer is 0 or a
// buffer's number from 1. The reply is every buffer's bytes.
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <stdexcept>

#include "target.h"

namespace {

using namespace horosign;

template <class T = int64_t>
T next() {
  T value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

// An array between two fences, which nothing may write to, nor read under AddressSanitizer.
class Buffer {
 public:
  explicit Buffer(Gpu* gpu)
      : gpu_(gpu), size_(next()), start_(kFence + next()), host_(start_ + size_ + kFence, kPaint) {
    if (std::fread(&host_[start_], 1, size_, stdin) != size_) std::exit(1);
    if (gpu_) {
      device_ = static_cast<char*>(gpu_->allocate(host_.size(), nullptr));
      gpu_->transfer(device_, host_.data(), host_.size(), nullptr);
    }
    ASAN_POISON_MEMORY_REGION(host_.data(), start_);
    ASAN_POISON_MEMORY_REGION(&host_[start_ + size_], kFence);
  }

  void* data() { return (gpu_ ? device_ : host_.data()) + start_; }

  void reply() {
    ASAN_UNPOISON_MEMORY_REGION(host_.data(), host_.size());
    if (gpu_) {
      gpu_->transfer(host_.data(), device_, host_.size(), nullptr);
      gpu_->release(device_, nullptr);
      const Event done = gpu_->create_event();
      gpu_->record(done, nullptr);
      while (!gpu_->reached(done)) continue;
      gpu_->destroy_event(done);
    }
    const auto painted = [](char byte) { return byte == kPaint; };
    if (!std::all_of(host_.begin(), host_.begin() + start_, painted) ||
        !std::all_of(host_.end() - kFence, host_.end(), painted)) {
      throw std::runtime_error("a kernel wrote outside an array");
    }
    std::fwrite(&host_[start_], 1, size_, stdout);
  }

 private:
  static constexpr size_t kFence = 64;
  static constexpr char kPaint = 0x7f;
  Gpu* gpu_;
  size_t size_, start_;
  std::vector<char> host_;
  char* device_ = nullptr;
};

// Arguments are read in braces or in statements of their own, where C++ fixes the order.
class Request {
 public:
  explicit Request(Gpu* gpu) {
    for (int64_t count = next(); count; --count) buffers_.emplace_back(gpu);
  }

  void serve(const Kernels& kernels) {
    enum {
      kCast,
      kCommit,
      kUnpack,
      kTally,
      kCount,
      kCompare,
      kReduce,
      kCopy,
      kAdvance,
      kMeasure,
      kOuterStep
    };
    const int64_t kernel = next();
    if (kernel <= kUnpack) {
      const auto slots = list([&] { return slot(); });
      const Bucket bucket{slots.data(), int64_t(slots.size()), DType(next()), Rule(next())};
      const Bits planes = bits();
      if (kernel == kCast) kernels.cast(bucket, planes, pointer<int32_t>(), nullptr);
      if (kernel == kCommit) kernels.commit(bucket, planes, nullptr);
      if (kernel == kUnpack) kernels.unpack(bucket, planes, nullptr);
    } else if (kernel == kTally) {
      const auto ballots = list([&] { return bits(); });
      kernels.tally({ballots.data(), int(ballots.size()), next(), bits(), next() != 0,
                     pointer<Word>(), pointer<Word>()},
                    nullptr);
    } else if (kernel == kCount) {
      const auto ballots = list([&] { return bits(); });
      const int64_t numel = next();
      kernels.count(ballots.data(), ballots.size(), numel, pointer<int32_t>(), nullptr);
    } else if (kernel == kCompare) {
      const Bits ballot = bits(), verdict = bits();
      const int64_t words = next();
      kernels.compare(ballot, verdict, words, pointer<int64_t>(), nullptr);
    } else if (kernel == kReduce) {
      const auto sources = list([&] { return pointer<const void>(); });
      kernels.reduce({sources.data(), int(sources.size()), pointer(), next(), DType(next()),
                      ReduceOp(next()), next<double>(), next<double>(), int(next())},
                     nullptr);
    } else if (kernel == kCopy) {
      const auto copies = list([&] { return Copy{pointer(), pointer(), next<size_t>()}; });
      kernels.copy(copies.data(), copies.size(), nullptr);
    } else if (kernel == kAdvance) {
      const auto move = [] { return Track::Move{next<double>(), next<double>()}; };
      const auto table = list(
          [&] { return Track{pointer(), pointer(), next(), next(), {move(), move(), move()}}; });
      const Tracks tracks{
          table.data(), int64_t(table.size()), DType(next()), {bits(), bits(), bits()}};
      kernels.advance(tracks, pointer<int32_t>(), nullptr);
    } else {
      const auto table = list([&] {
        return Stretch{pointer(), pointer<float>(), pointer(), pointer(), next(), next()};
      });
      const Distances distances{table.data(), int64_t(table.size()), DType(next()), Code(next())};
      void* const ballots = pointer();
      if (kernel == kMeasure) kernels.measure(distances, ballots, pointer<int32_t>(), nullptr);
      if (kernel == kOuterStep) {
        kernels.outer_step(
            distances,
            {ballots, int(next()), next(), pointer(), next<double>(), next<double>(), next() != 0},
            nullptr);
      }
    }
    for (Buffer& buffer : buffers_) buffer.reply();
    std::fflush(stdout);
  }

 private:
  template <class Read>
  static auto list(Read read) -> std::vector<decltype(read())> {
    std::vector<decltype(read())> items(next());
    for (auto& item : items) item = read();
    return items;
  }

  template <class T = void>
  T* pointer() {
    const int64_t number = next();
    return number ? static_cast<T*>(buffers_.at(number - 1).data()) : nullptr;
  }

  Bits bits() { return {pointer<Word>(), pointer<Word>()}; }

  Slot slot() {
    Slot s{};
    s.gradient = pointer();
    s.weight = pointer();
    s.master = pointer<float>();
    for (void*& state : s.state) state = pointer();
    for (int64_t* field : {&s.numel, &s.first_word, &s.zero_negative}) *field = next();
    for (double* field : {&s.beta1, &s.beta2, &s.eps, &s.bias1, &s.bias2, &s.lr, &s.decay}) {
      *field = next<double>();
    }
    return s;
  }

  std::deque<Buffer> buffers_;
};

}  // namespace

int main(int, char** arguments) try {
  const Target target = open_target(arguments[1]);
  for (;;) Request(target.gpu).serve(target.kernels);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
