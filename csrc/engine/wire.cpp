// Control messages as bytes: numbers in seven-bit groups, lists behind their length, and variants
// behind their index.
#include <cstring>
#include <limits>
#include <stdexcept>
#include <type_traits>

#include "engine/messages.h"

namespace horosign {
namespace {

constexpr auto last(DType) { return DType::Bool; }
constexpr auto last(Exchange) { return Exchange::Sharded; }
constexpr auto last(Placement) { return Placement::GpuWithNcclTaken; }
constexpr auto last(Op) { return Op::Product; }
constexpr auto last(Failure) { return Failure::RankDied; }
constexpr auto last(Stage) { return Stage::Closed; }

class Writer {
 public:
  template <typename T>
  void operator()(T& value) {
    if constexpr (std::is_class_v<T>) {
      std::apply([this](auto&... field) { ((*this)(field), ...); }, value.fields());
    } else if constexpr (std::is_signed_v<T>) {
      const auto wide = static_cast<int64_t>(value);
      number(static_cast<uint64_t>(wide) << 1 ^ (wide < 0 ? ~uint64_t{0} : 0));
    } else {
      number(static_cast<uint64_t>(value));
    }
  }

  // With its bytes reversed, a round number is mostly leading zeros.
  void operator()(double& value) {
    uint64_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    number(__builtin_bswap64(bits));
  }

  void operator()(std::string& text) {
    number(text.size());
    bytes += text;
  }

  void operator()(RankSet& ranks) { (*this)(ranks.bits); }

  template <typename T>
  void operator()(std::vector<T>& list) {
    number(list.size());
    for (T& item : list) (*this)(item);
  }

  template <typename... T>
  void operator()(std::variant<T...>& one) {
    number(one.index());
    std::visit(*this, one);
  }

  void number(uint64_t value) {
    for (; value >= 128; value >>= 7) bytes += static_cast<char>(value | 128);
    bytes += static_cast<char>(value);
  }

  std::string bytes;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  template <typename T>
  void operator()(T& value) {
    if constexpr (std::is_class_v<T>) {
      std::apply([this](auto&... field) { ((*this)(field), ...); }, value.fields());
    } else if constexpr (std::is_enum_v<T>) {
      value = static_cast<T>(number(static_cast<uint64_t>(last(T{}))));
    } else if constexpr (std::is_signed_v<T>) {
      const uint64_t folded = number(std::numeric_limits<std::make_unsigned_t<T>>::max());
      value = static_cast<T>(folded >> 1 ^ (folded & 1 ? ~uint64_t{0} : 0));
    } else {
      value = static_cast<T>(number(std::numeric_limits<T>::max()));
    }
  }

  void operator()(double& value) {
    const uint64_t bits = __builtin_bswap64(number(~uint64_t{0}));
    std::memcpy(&value, &bits, sizeof bits);
  }

  void operator()(std::string& text) {
    text = bytes_.substr(0, length());
    bytes_.remove_prefix(text.size());
  }

  void operator()(RankSet& ranks) {
    (*this)(ranks.bits);
    require(ranks.bits.size() <= kMaxVoters / 8 + 1 && (ranks.bits.empty() || ranks.bits.back()));
  }

  // The list grows as items are read, so a false length cannot claim memory.
  template <typename T>
  void operator()(std::vector<T>& list) {
    for (size_t left = length(); left > 0; --left) (*this)(list.emplace_back());
  }

  template <typename... T>
  void operator()(std::variant<T...>& one) {
    const uint64_t index = number(sizeof...(T) - 1);
    uint64_t next = 0;
    ((next++ == index ? (*this)(one.template emplace<T>()) : void()), ...);
  }

  void require_end() const { require(bytes_.empty()); }

 private:
  uint64_t number(uint64_t most) {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      require(!bytes_.empty());
      const auto byte = static_cast<unsigned char>(bytes_.front());
      bytes_.remove_prefix(1);
      // No bits past the 64th, and no leading zeros.
      require((shift < 63 || byte == 1) && (shift == 0 || byte != 0));
      value |= static_cast<uint64_t>(byte & 127) << shift;
      if (byte < 128) break;
    }
    require(value <= most);
    return value;
  }

  size_t length() {
    const uint64_t items = number(~uint64_t{0});
    require(items <= bytes_.size());
    return items;
  }

  static void require(bool holds) {
    if (!holds) throw std::runtime_error("a control message arrived damaged");
  }

  std::string_view bytes_;
};

}  // namespace

std::string encode(Control message) {
  Writer writer;
  writer(message);
  return std::move(writer.bytes);
}

Control decode(std::string_view bytes) {
  Reader reader(bytes);
  Control message;
  reader(message);
  reader.require_end();
  return message;
}

}  // namespace horosign
