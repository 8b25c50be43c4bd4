// The Kernels of one CPU path, written once over a layer from lanes.h.
#pragma once

#include "kernels/cpu/distance_passes.h"
#include "kernels/cpu/exact_mode.h"
#include "kernels/cpu/passes.h"
#include "kernels/cpu/team.h"
#include "kernels/kernels.h"
#include "kernels/tally.h"

namespace horosign::cpu {

// The two passes of a vote's step.
template <class L>
class RuleKernels : public Kernels {
 public:
  void cast(const Bucket& bucket, Bits ballot, int32_t* nonfinite, Stream team) const override {
    with_rule<L>(bucket, "cast", [&](auto format, auto rule) {
      using F = decltype(format);
      constexpr Rule kRule = decltype(rule)::value;
      each_row<F>(bucket.slots, bucket.count, team, nonfinite,
                  [&](const Slot& slot) { return !cast_tensor<F, kRule>(slot, ballot); });
    });
  }

  void commit(const Bucket& bucket, Bits verdict, Stream team) const override {
    with_rule<L>(bucket, "commit", [&](auto format, auto rule) {
      using F = decltype(format);
      constexpr Rule kRule = decltype(rule)::value;
      each_row<F>(bucket.slots, bucket.count, team, nullptr, [&](const Slot& slot) {
        commit_tensor<F, kRule>(slot, verdict);
        return false;
      });
    });
  }
};

template <class L>
class VectorKernels final : public RuleKernels<L> {
 public:
  // Never destroyed, as the engine's thread may outlive static objects.
  static const Kernels& instance() {
    static const Kernels* const kernels = new VectorKernels;
    return *kernels;
  }

  void advance(const Tracks& tracks, int32_t* edited, Stream team) const override {
    with_float_format<L>(tracks.dtype, "advance", [&](auto format) {
      using F = decltype(format);
      each_row<F>(tracks.tracks, tracks.count, team, edited,
                  [&](const Track& track) { return advance_tensor<F>(track, tracks.bits); });
    });
  }

  void measure(const Distances& distances, void* ballot, int32_t* nonfinite,
               Stream team) const override {
    check_code(distances.code);
    with_float_format<L>(distances.dtype, "measure", [&](auto format) {
      using F = decltype(format);
      each_row<F>(distances.stretches, distances.count, team, nonfinite, [&](const Stretch& own) {
        return !measure_stretch<F>(own, distances.code, ballot);
      });
    });
  }

  void outer_step(const Distances& distances, const OuterStep& step, Stream team) const override {
    check_code(distances.code);
    with_float_format<L>(distances.dtype, "outer_step", [&](auto format) {
      using F = decltype(format);
      each_row<F>(distances.stretches, distances.count, team, nullptr, [&](const Stretch& own) {
        outer_step_stretch<F>(own, distances.code, step);
        return false;
      });
    });
  }

  void unpack(const Bucket& bucket, Bits bits, Stream team) const override {
    with_float_format<L>(bucket.dtype, "unpack", [&](auto format) {
      using F = decltype(format);
      each_row<F>(bucket.slots, bucket.count, team, nullptr, [&](const Slot& slot) {
        unpack_tensor<F>(slot, bits);
        return false;
      });
    });
  }

  void tally(const Tally& tally, Stream) const override {
    using Words = typename L::template Of<Word>;
    with_planes(tally.voters, [&](auto planes) {
      const Tally t = tally;  // A copy, which the stores cannot be taken to change.
      int64_t w = 0;
      for (; w + kLanes<Words> <= t.words; w += kLanes<Words>) tally_words<Words, planes>(t, w);
      for (; w < t.words; ++w) tally_words<Word, planes>(t, w);
    });
  }

  void count(const Bits* ballots, int voters, int64_t numel, int32_t* sums, Stream) const override {
    using V = typename L::template Of<int32_t>;
    check_voters(voters);
    each_word(numel, [&](int64_t word, auto in_word) {
      each_vector<V>(in_word, [&](int bit, int count) {
        V against{};  // A set mask is -1.
        for (int v = 0; v < voters; ++v) {
          against += bit_cast<V>(L::template mask<uint32_t>(ballots[v].negative[word] >> bit));
        }
        store(sums + word * kWordBits + bit, voters + 2 * against, count);
      });
    });
  }

  void compare(Bits ballot, Bits verdict, int64_t words, int64_t* counts, Stream) const override {
    int64_t both = 0, differ = 0;
    for (int64_t w = 0; w < words; ++w) {
      const Agreement bits = agreement(ballot, verdict, w);
      both += __builtin_popcountll(bits.both);
      differ += __builtin_popcountll(bits.differ);
    }
    counts[0] += both;
    counts[1] += differ;
  }

  void reduce(const Reduction& reduction, Stream) const override {
    const ExactMode exact;
    check_reduction(reduction);
    with_format<L>(reduction.dtype, "reduce",
                   [&](auto format) { reduce_tensor<decltype(format)>(reduction); });
  }

  void copy(const Copy* copies, int64_t count, Stream) const override {
    for (int64_t i = 0; i < count; ++i) {
      if (copies[i].bytes) memcpy(copies[i].to, copies[i].from, copies[i].bytes);
    }
  }
};

}  // namespace horosign::cpu
