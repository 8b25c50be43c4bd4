// What a rank does for one launch: two phases of messages, each followed by local work.
#pragma once

#include <array>
#include <functional>

#include "kernels/kernels.h"
#include "transport/pool.h"
#include "transport/transport.h"

namespace horosign {

// Where a program runs: on the CPU, or on the engine's stream of a GPU.
struct Lane {
  const Kernels& kernels;
  Stream stream;
  Pool& pool;
  Transport& transport;
};

// A larger piece is not worth the copy that fusing it takes.
constexpr size_t kMaxFusedPieceBytes = 256 << 10;

// Collectives add their messages and their work, and then the engine advances it. When several add
// to one program, it fuses them: the small pieces that a phase has for one peer travel together.
class Program {
 public:
  static constexpr int kPhases = 2;

  // `ranks` take part, and are known to collectives by their position. The program uses the tags
  // from `tag` to `tag + kPhases - 1`. No fused message exceeds `fusion_bytes`.
  Program(Lane lane, std::vector<int> ranks, int position, Tag tag, size_t fusion_bytes);

  int size() const { return static_cast<int>(ranks_.size()); }
  int position() const { return position_; }
  // The other positions, starting after this one so that not all ranks turn to one peer at once.
  const std::vector<int>& peers() const { return peers_; }
  const Lane& lane() const { return lane_; }
  // The transport's own collectives, if it has any and this program fuses nothing.
  Builtins* builtins() const { return fusion_bytes_ ? nullptr : lane_.transport.builtins(); }

  // Memory that lasts as long as the program.
  std::byte* scratch(size_t bytes);

  void send(int phase, int to, const void* data, size_t bytes);
  void receive(int phase, int from, void* data, size_t bytes);
  void after(int phase, std::function<void()> work);
  void copy_after(int phase, void* to, const void* from, size_t bytes);
  // As `after`, for work that calls the builtins and so counts as a phase.
  void builtin(int phase, std::function<void()> call);

  // Does what can be done without waiting, and says whether that was anything.
  bool advance();
  // On a GPU this means that all is queued on the stream.
  bool finished() const { return next_ == kPhases; }

  int phases_used = 0;
  double work_seconds = 0;

 private:
  struct Stage {
    Phase phase;
    std::unique_ptr<Transfer> transfer;  // Null until the stage has started.
    std::vector<Copy> copies;
    std::vector<std::function<void()>> work;
  };

  std::unique_ptr<Transfer> start(Stage& stage);
  void fuse(std::vector<Message>& messages, std::vector<Copy>& copies, bool outgoing);
  void copy(const std::vector<Copy>& copies) const;

  Lane lane_;
  std::vector<int> ranks_, peers_;
  int position_;
  Tag tag_;
  size_t fusion_bytes_;

  std::vector<Buffer> buffers_;  // Before the stages, whose transfers must be dropped first.
  std::byte* spare_ = nullptr;
  size_t spare_bytes_ = 0;
  std::array<Stage, kPhases> stages_;
  int next_ = 0;
};

// A whole cut into one consecutive part for each position.
class Parts {
 public:
  explicit Parts(const std::vector<int64_t>& counts);
  // Each part holds total / parts, and the first total % parts hold one more.
  static Parts even(int64_t total, int parts);

  Parts times(int64_t factor) const;
  int64_t first(int position) const { return starts_[position]; }
  int64_t count(int position) const { return starts_[position + 1] - starts_[position]; }
  int64_t total() const { return starts_.back(); }

 private:
  std::vector<int64_t> starts_;
};

// Every position sends the others its own part of `whole`, in place.
void share_parts(Program& program, int phase, void* whole, const Parts& bytes);

}  // namespace horosign
