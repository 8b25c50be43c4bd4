// A set of ranks as a bitmap, which is also how it travels.
#pragma once

#include <string>
#include <vector>

namespace horosign {

struct RankSet {
  std::string bits;  // Never ends in a zero byte, so equal sets have equal bits.

  RankSet() = default;
  explicit RankSet(const std::vector<int>& ranks) {
    for (const int rank : ranks) add(rank);
  }

  void add(int rank) {
    if (bits.size() <= static_cast<size_t>(rank / 8)) bits.resize(rank / 8 + 1);
    bits[rank / 8] = static_cast<char>(bits[rank / 8] | 1 << rank % 8);
  }

  bool has(int rank) const {
    return static_cast<size_t>(rank / 8) < bits.size() && (bits[rank / 8] >> rank % 8 & 1);
  }

  std::vector<int> list() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < 8 * static_cast<int>(bits.size()); ++rank) {
      if (has(rank)) ranks.push_back(rank);
    }
    return ranks;
  }
};

}  // namespace horosign
