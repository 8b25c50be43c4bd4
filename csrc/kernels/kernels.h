// The kernels of one instruction set or one GPU.
#pragma once

#include <string>
#include <vector>

#include "kernels/types.h"

namespace horosign {

// Any thread may call. On the CPU a call does the work; on a GPU it queues one launch on `stream`,
// without waiting for the device, and throws std::runtime_error if it cannot. Pointers are to the
// memory of that device unless their comment says host.
class Kernels {
 public:
  virtual ~Kernels() = default;

  // Packs the rule's signs, changing neither gradient nor state. The spare bits of a tensor's last
  // word are cleared. Sets nonfinite[i] to 1 if slot i's gradient or new state holds a NaN or an
  // infinity, and otherwise leaves it. A NaN votes by its sign bit under Rule::Sign.
  virtual void cast(const Bucket& bucket, Bits ballot, int32_t* nonfinite, Stream stream) const = 0;

  // Stores the rule's new state and applies the verdict to the weights. A 16-bit weight that no
  // longer equals its rounded master, bit for bit, replaces the master first.
  virtual void commit(const Bucket& bucket, Bits verdict, Stream stream) const = 0;

  // Applies the verdict to the shared weights, and sets each weight to its shared one plus the
  // local step. A weight that differs in any bit from its shared one plus the placed step has been
  // edited: it replaces the shared one first, and sets edited[i] to 1 for its tensor.
  virtual void advance(const Tracks& tracks, int32_t* edited, Stream stream) const = 0;

  // Writes the blocks of the stretches' ballot, with spare bits cleared. Unless `nonfinite` is
  // null, sets nonfinite[i] to 1 if a block of stretch i has a scale that is not finite: that of
  // its signs under any code, or that of its levels.
  virtual void measure(const Distances& distances, void* ballot, int32_t* nonfinite,
                       Stream stream) const = 0;

  virtual void outer_step(const Distances& distances, const OuterStep& step,
                          Stream stream) const = 0;

  // Writes -1, +0 or +1 to each slot's `weight`.
  virtual void unpack(const Bucket& bucket, Bits bits, Stream stream) const = 0;

  virtual void tally(const Tally& tally, Stream stream) const = 0;

  // Writes each element's signed sum of one-bit `ballots` (a list in host memory).
  virtual void count(const Bits* ballots, int voters, int64_t numel, int32_t* sums,
                     Stream stream) const = 0;

  // Of the bits where neither is 0, adds how many there are to counts[0], and in how many the two
  // differ to counts[1].
  virtual void compare(Bits ballot, Bits verdict, int64_t words, int64_t* counts,
                       Stream stream) const = 0;

  virtual void reduce(const Reduction& reduction, Stream stream) const = 0;

  // Copies between ranges that do not overlap. The list is in host memory.
  virtual void copy(const Copy* copies, int64_t count, Stream stream) const = 0;
};

// The instruction sets that this build holds and this processor runs, fastest first.
std::vector<std::string> cpu_paths();

// Throws std::invalid_argument for a path that cpu_paths() does not list.
const Kernels& cpu_kernels(const std::string& path);

}  // namespace horosign
