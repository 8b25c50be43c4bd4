// The arguments of every kernel, the same on the CPU and on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>

namespace horosign {

// The first four can vote. horosign/_kernels.py holds the same numbers.
enum class DType : uint8_t {
  Float32,
  Float16,
  BFloat16,
  Float64,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Bool
};

constexpr size_t element_bytes(DType dtype) {
  constexpr size_t kBytes[] = {4, 2, 2, 8, 1, 1, 2, 4, 8, 1};
  return kBytes[static_cast<size_t>(dtype)];
}

// Element i is bit i % 64 of word i / 64. Words are little-endian, so also bit i % 8 of byte i / 8.
using Word = uint64_t;
constexpr int64_t kWordBits = 64;
constexpr int64_t words_for(int64_t numel) { return (numel + kWordBits - 1) / kWordBits; }

// A ballot or a verdict: one plane of bits for values of -1 and +1, two when 0 can occur too.
// A zero has both of its bits clear. Planes are aligned to a word and no more.
struct Bits {
  Word* negative = nullptr;
  Word* nonzero = nullptr;  // Null in the one-bit form.

  Bits from(int64_t word) const { return {negative + word, nonzero ? nonzero + word : nullptr}; }
};

// What a ballot is the sign of. The arithmetic is fp32 (fp64 for fp64 tensors), as is the state:
// one IEEE operation at a time, in the order written, with each scalar such as 1 - beta1 computed
// in double and rounded once. A denormal or -0 becomes +0 when stored as state, and only then.
enum class Rule : uint8_t {
  // g. No state.
  Sign,
  // beta1*m + (1-beta1)*g. Commit stores state[0] = m = beta2*m + (1-beta2)*g.
  Momentum,
  // With m = beta1*m + (1-beta1)*g, v = beta2*v + (1-beta2)*(g*g) and
  // u = (m/bias1) / (sqrt(v/bias2) + eps): the value c + clamp(u, -1, 1), whose zeros vote +1.
  // Commit stores state[0] = m, state[1] = v and state[2] = c = that value minus its ballot.
  AdamW,
  // As AdamW, with u = g. Commit stores state[0] = c.
  Carry,
};

// One tensor of a bucket. Every field takes eight bytes, as Python fills tables of these.
// Tensors are dense, and aligned to their element and no more.
struct Slot {
  const void* gradient;  // Null counts as zeros.
  void* weight;          // What commit moves and unpack overwrites. Null: commit only stores state.
  float* master;         // The fp32 copy of a 16-bit weight. Null: the weight stands alone.
  void* state[3];
  int64_t numel;
  int64_t first_word;  // Where its bits start in the planes. Ascending over a table; gaps allowed.
  int64_t zero_negative;  // 1 if zeros vote -1 in the first plane. 0 where they abstain or vote +1.
  double beta1, beta2, eps, bias1, bias2;
  double lr, decay;  // w = w*decay - lr*verdict
};

// A bucket's tensors, all of one dtype. The table is in host memory and is read during the call.
struct Bucket {
  const Slot* slots;
  int64_t count;
  DType dtype;
  Rule rule;
};

// One tensor under a delayed schedule, whose weight is a shared weight plus a local step. Every
// field takes eight bytes, as in a Slot.
struct Track {
  // w = w*decay - lr*bit. With an lr of 0 and a decay of 1 it changes nothing, and reads no bits.
  struct Move {
    double lr, decay;
  };
  // The local step that the weight holds, the verdict, and the local step that it is to hold.
  enum { kPlaced, kVerdict, kLocal, kMoves };

  void* weight;
  void* shared;  // In fp32, or fp64 for fp64 weights.
  int64_t numel;
  int64_t first_word;  // In the planes of every move.
  Move moves[kMoves];
};

// The table is in host memory and is read during the call.
struct Tracks {
  const Track* tracks;
  int64_t count;
  DType dtype;
  Bits bits[Track::kMoves];
};

// How a ballot of local steps holds each 64 distances d. A number becomes a bfloat16 by way of
// fp32, and elements that do not exist count as +0. Bytes that are all zero decode to zeros.
enum class Code : uint8_t {
  Compact = 0,  // A Block.
  Whole = 1,    // 64 numbers, d itself.
  Fine = 2,     // A FineBlock.
};

// Signs or peaks, whichever leaves the smaller squared error.
//
// Signs: each element is `scale`, a bfloat16, negated if its bit is set. The scale is total / count
// over the elements that exist. With p[j] the sum of every eighth |d| from j on, the total is
// ((p0+p4) + (p2+p6)) + ((p1+p5) + (p3+p7)).
//
// Peaks, if `scale` has its sign bit: the three elements of the largest |d|, and +0 for the others.
// Among equals the first count. In the order of their places, bytes 0 to 5 hold them as bfloat16,
// and bytes 6 to 8 hold their places.
//
// A size q that stands for n sizes whose sum is t takes q * (2*t - n*q) off the squared error.
// Peaks are chosen if their three such gains, in fp64 and added from the largest |d| down, are more
// than the gain of the signs, and the scale of the signs is finite.
struct Block {
  static constexpr uint16_t kHasPeaks = 0x8000;
  uint8_t negative[8];
  uint16_t scale;
};

// Each element is level * scale. The scale is the largest |d| / 7, as a bfloat16. A level is
// d / scale, held within -7 and 7 and rounded to the nearest whole number, with ties to even. It is
// 0 if the scale is 0 or not finite. Element i has four bits of byte i / 2, the low ones if i is
// even, in two's complement.
//
// No element is further from its d than (1 + 2^-7) / 14 of the block's largest |d|, plus 2^-131.
struct FineBlock {
  static constexpr int kTopLevel = 7;
  uint8_t levels[32];
  uint16_t scale;
};

static_assert(sizeof(Block) == 10 && sizeof(FineBlock) == 34);

// Consecutive elements of one tensor under local steps. Every field takes eight bytes, as in a
// Slot. All but the weight are fp32, or fp64 for fp64 weights, as is the arithmetic.
struct Stretch {
  void* weight;
  float* master;   // As in a Slot.
  void* shared;    // Null counts as zeros.
  void* momentum;  // Null: the outer step has none.
  int64_t numel;
  int64_t first_word;  // The first of its blocks in a ballot.
};

// The table is in host memory and is read during the call. A distance is d = shared - weight.
struct Distances {
  const Stretch* stretches;
  int64_t count;
  DType dtype;
  Code code;
};

// With a = (0 + each ballot in turn) / voters: m = momentum*m + a, move = lr * (a + momentum*m),
// shared -= move and weight += own - move. A denormal m becomes +0.
struct OuterStep {
  const void* ballots;  // One after the other.
  int voters;           // With none, a is 0.
  int64_t words;        // The blocks of each.
  const void* own;      // This rank's ballot. Null counts as zeros.
  double lr, momentum;
  // For a flush: weight = shared - a, and nothing else changes. It needs no own, lr or momentum.
  bool settles = false;
};

// Planes that hold the tally's carry for `voters` voters: enough bits for 0 to voters - 1.
constexpr int carry_planes(int voters) {
  int planes = 0;
  while ((int64_t{1} << planes) < voters) ++planes;
  return planes;
}

constexpr int kMaxVoters = 65535;

struct Tally {
  const Bits* ballots;  // In host memory. All one-bit or all two-bit.
  int voters;
  int64_t words;
  // Two-bit unless no verdict can be 0. Its planes may be the same planes of one of the ballots.
  Bits verdict;
  // With `carries`, ballots and verdict are one-bit and the tally is s = k + sum(ballots), verdict
  // -1 if s < 0 and else +1, k = s - voters*verdict. As k stays even, it is stored as
  // u = k/2 + voters/2 (rounded down), which lies in [0, voters): add the votes for +1 to u, and
  // the verdict is +1 when that wraps around. Bit p of u is in word p*words + w. The two never
  // overlap.
  bool carries = false;
  const Word* carry = nullptr;
  Word* next_carry = nullptr;
};

enum class ReduceOp : uint8_t { Sum, Min, Max, Product };

// output = (op over sources, in their order, of source*prescale) * postscale / divisor.
// Each prescaled source, the reduction and the result are rounded to the dtype; 16-bit floats
// accumulate in fp32. Integers wrap when reduced, and scale in fp64, truncating toward zero and
// saturating; with a postscale of 1 they divide exactly. fp64 scales in fp64, other floats in fp32
// by the factor rounded to fp32 (to fp16, for fp16 on a GPU). A factor of 1 is skipped. NaN passes
// through Min and Max.
struct Reduction {
  const void* const* sources;  // The list is in host memory.
  int count;
  void* output;  // May be one of the sources.
  int64_t numel;
  DType dtype;  // Not Bool.
  ReduceOp op;
  double prescale = 1, postscale = 1;
  int divisor = 1;
};

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

// Threads for the CPU's passes over tensors. `run` has up to so many call `work`, and waits for
// them. It is OpenMP's GOMP_parallel, so they are the threads that torch has already.
struct Team {
  void (*run)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  int64_t threads;
};

// A cudaStream_t. On the CPU a Team, or null for the calling thread alone.
using Stream = void*;

}  // namespace horosign
