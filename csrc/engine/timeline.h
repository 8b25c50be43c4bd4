// The Chrome trace that rank 0 writes for all ranks.
#pragma once

#include <fstream>
#include <map>

#include "engine/messages.h"
#include "engine/settings.h"

namespace horosign {

// The file is whole JSON after every call, so it can be opened after a crash.
class Timeline {
 public:
  // Throws std::system_error if the file cannot be written.
  Timeline(const std::string& path, const Settings& settings);

  // Returns false once the file takes no more.
  bool add(int rank, const std::vector<Span>& spans);

 private:
  bool append(const std::string& events);

  std::ofstream file_;
  // By rank, when the last span of each row ends. Spans of one row may not overlap.
  std::map<int, std::vector<int64_t>> row_ends_;
};

}  // namespace horosign
