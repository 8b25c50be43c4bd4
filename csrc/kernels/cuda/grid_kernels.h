// Turns each call into a table, a grid and one launch. It names nothing of CUDA's, so that the
// same grids can be run on the host.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "kernels/cuda/bucket_bodies.h"
#include "kernels/cuda/distance_bodies.h"
#include "kernels/cuda/flat_bodies.h"
#include "kernels/kernels.h"

namespace horosign::cuda {

// Launcher::launch(body, rows, count, blocks, stream) calls body(rows, count, block, thread) for
// kThreads threads in each of `blocks` blocks, with a copy of the rows that the body can reach.
template <class Launcher>
class GridKernels final : public Kernels {
 public:
  explicit GridKernels(Launcher launcher) : launcher_(launcher) {}

  void cast(const Bucket& bucket, Bits ballot, int32_t* nonfinite, Stream stream) const override {
    with_rule<ThreadLanes>(bucket, "cast", [&](auto format, auto rule) {
      using F = decltype(format);
      launch_over<F>(bucket, Cast<F, decltype(rule)::value>{ballot, nonfinite}, stream);
    });
  }

  void commit(const Bucket& bucket, Bits verdict, Stream stream) const override {
    with_rule<ThreadLanes>(bucket, "commit", [&](auto format, auto rule) {
      using F = decltype(format);
      launch_over<F>(bucket, Commit<F, decltype(rule)::value>{verdict}, stream);
    });
  }

  void advance(const Tracks& tracks, int32_t* edited, Stream stream) const override {
    with_float_format<ThreadLanes>(tracks.dtype, "advance", [&](auto format) {
      using F = decltype(format);
      using T = typename F::Number;
      auto& rows = empty_rows<typename Advance<F>::Row>();
      int64_t blocks = 0;
      for (int64_t i = 0; i < tracks.count; ++i) {
        const Track& track = tracks.tracks[i];
        if (!track.numel) continue;
        rows.push_back({{blocks, track.numel, track.first_word * int64_t{sizeof(Word)}},
                        static_cast<typename F::Stored*>(track.weight),
                        static_cast<T*>(track.shared),
                        static_cast<int32_t>(i),
                        moves_of<T>(track)});
        blocks += blocks_for(track.numel, kTile);
      }
      const Advance<F> body{{tracks.bits[0], tracks.bits[1], tracks.bits[2]}, edited};
      launch(body, rows.data(), rows.size(), blocks, stream);
    });
  }

  void measure(const Distances& distances, void* ballot, int32_t* nonfinite,
               Stream stream) const override {
    check_code(distances.code);
    with_float_format<ThreadLanes>(distances.dtype, "measure", [&](auto format) {
      using F = decltype(format);
      launch_over<F>(distances, Measure<F>{distances.code, ballot, nonfinite}, stream);
    });
  }

  void outer_step(const Distances& distances, const OuterStep& step, Stream stream) const override {
    check_code(distances.code);
    with_float_format<ThreadLanes>(distances.dtype, "outer_step", [&](auto format) {
      using F = decltype(format);
      const StepOuter<F> body{distances.code, step, factors_of<typename F::Number>(step)};
      launch_over<F>(distances, body, stream);
    });
  }

  void unpack(const Bucket& bucket, Bits bits, Stream stream) const override {
    with_float_format<ThreadLanes>(bucket.dtype, "unpack", [&](auto format) {
      using F = decltype(format);
      launch_over<F>(bucket, Unpack<F>{bits}, stream);
    });
  }

  void tally(const Tally& tally, Stream stream) const override {
    with_planes(tally.voters, [&](auto planes) {
      launch(TallyWords<decltype(planes)::value>{tally}, tally.ballots, tally.voters,
             blocks_for(tally.words, kThreads), stream);
    });
  }

  void count(const Bits* ballots, int voters, int64_t numel, int32_t* sums,
             Stream stream) const override {
    check_voters(voters);
    launch(Count{numel, sums}, ballots, voters, blocks_for(numel, kThreads), stream);
  }

  void compare(Bits ballot, Bits verdict, int64_t words, int64_t* counts,
               Stream stream) const override {
    const int64_t blocks = std::min(blocks_for(words, kThreads), Compare::kMostBlocks);
    launch(Compare{ballot, verdict, words, blocks * kThreads, counts}, nullptr, 0, blocks, stream);
  }

  void reduce(const Reduction& reduction, Stream stream) const override {
    check_reduction(reduction);
    Reduction r = reduction;
    if (r.dtype == DType::Float16) {
      for (double* factor : {&r.prescale, &r.postscale}) {
        *factor = ScalarLanes::from_half(ScalarLanes::to_half(static_cast<float>(*factor)));
      }
    }
    with_format<ThreadLanes>(r.dtype, "reduce", [&](auto format) {
      using F = decltype(format);
      const Reduce<F> body{Reducer<F>(r), r.op, static_cast<typename F::Stored*>(r.output),
                           r.numel};
      launch(body, r.sources, r.count, blocks_for(r.numel, kThreads * Reduce<F>::kCount), stream);
    });
  }

  void copy(const Copy* copies, int64_t count, Stream stream) const override {
    std::vector<CopyRanges::Row>& rows = empty_rows<CopyRanges::Row>();
    int64_t blocks = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (!copies[i].bytes) continue;
      rows.push_back({blocks, copies[i]});
      blocks += blocks_for(static_cast<int64_t>(copies[i].bytes), CopyRanges::kTileBytes);
    }
    launch(CopyRanges{}, rows.data(), rows.size(), blocks, stream);
  }

 private:
  static int64_t blocks_for(int64_t items, int64_t each) { return (items + each - 1) / each; }

  // Each thread keeps the memory of its tables, so that a steady step allocates none.
  template <class Row>
  static std::vector<Row>& empty_rows() {
    thread_local std::vector<Row> rows;
    rows.clear();
    return rows;
  }

  template <class F, class Body>
  void launch_over(const Bucket& bucket, const Body& body, Stream stream) const {
    using Stored = typename F::Stored;
    using T = typename F::Number;
    std::vector<TensorRow<F>>& rows = empty_rows<TensorRow<F>>();
    int64_t blocks = 0;
    for (int64_t i = 0; i < bucket.count; ++i) {
      const Slot& slot = bucket.slots[i];
      if (!slot.numel) continue;
      TensorRow<F>& row = rows.emplace_back();
      row.first_block = blocks;
      row.numel = slot.numel;
      row.first_byte = slot.first_word * int64_t{sizeof(Word)};
      row.gradient = static_cast<const Stored*>(slot.gradient);
      row.weight = static_cast<Stored*>(slot.weight);
      row.master = slot.master;
      for (int k = 0; k < 3; ++k) row.state[k] = static_cast<T*>(slot.state[k]);
      row.slot = static_cast<int32_t>(i);
      row.zero_negative = slot.zero_negative != 0;
      row.factors = factors_of<T>(slot);
      blocks += blocks_for(slot.numel, kTile);
    }
    launch(body, rows.data(), rows.size(), blocks, stream);
  }

  template <class F, class Body>
  void launch_over(const Distances& distances, const Body& body, Stream stream) const {
    using T = typename F::Number;
    std::vector<StretchRow<F>>& rows = empty_rows<StretchRow<F>>();
    int64_t blocks = 0;
    for (int64_t i = 0; i < distances.count; ++i) {
      const Stretch& s = distances.stretches[i];
      if (!s.numel) continue;
      rows.push_back({blocks, s.numel, s.first_word, static_cast<typename F::Stored*>(s.weight),
                      kHasMaster<F> ? reinterpret_cast<T*>(s.master) : nullptr,
                      static_cast<T*>(s.shared), static_cast<T*>(s.momentum),
                      static_cast<int32_t>(i)});
      blocks += blocks_for(s.numel, Body::kTile);
    }
    launch(body, rows.data(), rows.size(), blocks, stream);
  }

  template <class Body>
  void launch(const Body& body, const typename Body::Row* rows, size_t count, int64_t blocks,
              Stream stream) const {
    if (blocks > std::numeric_limits<int32_t>::max()) {
      throw std::runtime_error(
          "a launch would need more blocks than CUDA allows; split the tensor");
    }
    // A row owns a block or is a rank's, so `count` fits too.
    if (blocks) launcher_.launch(body, rows, static_cast<int>(count), blocks, stream);
  }

  Launcher launcher_;
};

}  // namespace horosign::cuda
