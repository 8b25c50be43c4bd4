#include "transport/pool.h"

#include <new>

namespace horosign {
namespace {

constexpr std::align_val_t kCacheLine{64};
// A spare that this many takes in a row have passed over belongs to no steady step.
constexpr uint64_t kPatienceTakes = 4096;

// Eight sizes to each doubling, so that near sizes share buffers and waste an eighth at most.
size_t size_class(size_t bytes) {
  size_t grain = 256;
  while (grain * 16 <= bytes) grain *= 2;
  return (bytes + grain - 1) / grain * grain;
}

}  // namespace

Pool::Pool(std::function<void*(size_t)> allocate, std::function<void(void*)> release, Trim when)
    : allocate_(std::move(allocate)), release_(std::move(release)), when_(when) {}

Pool::~Pool() {
  for (const auto& [bytes, spare] : spares_) release_(spare.memory);
}

std::shared_ptr<Pool> Pool::on_host() {
  return std::make_shared<Pool>([](size_t bytes) { return operator new(bytes, kCacheLine); },
                                [](void* memory) { operator delete(memory, kCacheLine); });
}

Buffer Pool::take(size_t bytes) {
  if (bytes == 0) return nullptr;
  bytes = size_class(bytes);
  void* memory = nullptr;
  {
    const std::lock_guard lock(mutex_);
    const auto spare = spares_.lower_bound(bytes);
    if (spare != spares_.end() && spare->first <= 2 * bytes) {
      bytes = spare->first;
      memory = spare->second.memory;
      spares_.erase(spare);
    } else {
      memory = allocate_(bytes);
      usage_.bytes += bytes;
      ++usage_.allocations;
    }
    if (++takes_ % 64 == 0 && when_ == Trim::WhileTaking) release_unwanted();
  }
  return Buffer(static_cast<std::byte*>(memory), [pool = shared_from_this(), bytes](void* spare) {
    const std::lock_guard lock(pool->mutex_);
    // In front of its equals, so that the one still in the cache is taken first.
    pool->spares_.emplace_hint(pool->spares_.lower_bound(bytes), bytes, Spare{spare, pool->takes_});
  });
}

void Pool::trim() {
  const std::lock_guard lock(mutex_);
  release_unwanted();
}

void Pool::release_unwanted() {
  for (auto spare = spares_.begin(); spare != spares_.end();) {
    if (takes_ - spare->second.returned_at < kPatienceTakes) {
      ++spare;
      continue;
    }
    release_(spare->second.memory);
    usage_.bytes -= spare->first;
    spare = spares_.erase(spare);
  }
}

Pool::Usage Pool::usage() const {
  const std::lock_guard lock(mutex_);
  return usage_;
}

}  // namespace horosign
