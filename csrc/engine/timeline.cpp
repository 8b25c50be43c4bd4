#include "engine/timeline.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "engine/words.h"

namespace horosign {
namespace {

constexpr std::string_view kEnd = "\n]}\n";

std::string quoted(const std::string& text) {
  std::string json = "\"";
  for (const unsigned char c : text) {
    if (c < 0x20 || c == '"' || c == '\\') {
      char escape[8];
      std::snprintf(escape, sizeof escape, "\\u%04x", c);
      json += escape;
    } else {
      json += static_cast<char>(c);
    }
  }
  return json + '"';
}

}  // namespace

Timeline::Timeline(const std::string& path, const Settings& settings) {
  // Unbuffered, so that events and the closing brackets reach the file in one write.
  file_.rdbuf()->pubsetbuf(nullptr, 0);
  file_.open(path, std::ios::binary);
  std::string head = R"({"traceEvents":[)";
  for (int rank = 0; rank < settings.size(); ++rank) {
    head += std::string(rank ? ",\n" : "\n") + R"({"ph":"M","name":"process_name","pid":)" +
            std::to_string(rank) + R"(,"args":{"name":)" + quoted(rank_on_host(settings, rank)) +
            "}}";
  }
  if (!file_ || !append(head)) {
    throw std::system_error(errno, std::generic_category(), "cannot write the timeline " + path);
  }
}

bool Timeline::add(int rank, const std::vector<Span>& spans) {
  std::vector<int64_t>& ends = row_ends_[rank];
  std::string events;
  for (const Span& span : spans) {
    auto row =
        std::find_if(ends.begin(), ends.end(), [&](auto end) { return end <= span.start_us; });
    if (row == ends.end()) row = ends.emplace(row);
    *row = span.start_us + span.length_us;
    events += ",\n{\"ph\":\"X\",\"name\":" + quoted(span.name + ": " + span.phase) +
              ",\"cat\":" + quoted(span.phase) + ",\"pid\":" + std::to_string(rank) +
              ",\"tid\":" + std::to_string(row - ends.begin() + 1) +
              ",\"ts\":" + std::to_string(span.start_us) +
              ",\"dur\":" + std::to_string(span.length_us) + "}";
  }
  return append(events);
}

bool Timeline::append(const std::string& events) {
  file_ << events + std::string(kEnd);
  file_.seekp(-static_cast<std::streamoff>(kEnd.size()), std::ios::cur);
  return file_.good();
}

}  // namespace horosign
