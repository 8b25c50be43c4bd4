// Buffers that are used again, as page faults on fresh memory cost more than the work done in it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

namespace horosign {

// Goes back to its pool when dropped, on any thread, and keeps the pool alive until then.
using Buffer = std::shared_ptr<std::byte>;

class Pool : public std::enable_shared_from_this<Pool> {
 public:
  struct Usage {
    uint64_t bytes = 0, allocations = 0;
  };

  // When spares that have long been of no use are released.
  enum class Trim { WhileTaking, WhenAsked };

  Pool(std::function<void*(size_t)> allocate, std::function<void(void*)> release,
       Trim when = Trim::WhileTaking);
  Pool(const Pool&) = delete;
  ~Pool();

  static std::shared_ptr<Pool> on_host();

  Buffer take(size_t bytes);
  void trim();
  Usage usage() const;

 private:
  struct Spare {
    void* memory;
    uint64_t returned_at;
  };

  void release_unwanted();

  std::function<void*(size_t)> allocate_;
  std::function<void(void*)> release_;
  Trim when_;

  mutable std::mutex mutex_;  // Guards the rest.
  std::multimap<size_t, Spare> spares_;
  uint64_t takes_ = 0;
  Usage usage_;
};

}  // namespace horosign
