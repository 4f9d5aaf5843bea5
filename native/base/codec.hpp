#pragma once

#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/status.hpp"

namespace ferry {

// A plain type has no padding, through which memory could leak.
template <class T>
concept Plain = std::has_unique_object_representations_v<T>;

template <Plain T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

[[noreturn]] inline void throw_malformed(const std::string& what) {
  throw Error(Code::kPeerLost, "the peer broke the protocol: " + what);
}

class Encoder {
 public:
  explicit Encoder(std::string& out) : out_(out) {}

  template <Plain T>
  void put(const T& value) {
    out_ += bytes_of(value);
  }

  // Appends the items with no count before them, for the last part of a body.
  template <Plain T>
  void put_rest(std::span<const T> items) {
    if (!items.empty())
      out_.append(reinterpret_cast<const char*>(items.data()), items.size_bytes());
  }

  template <Plain T>
  void put_list(std::span<const T> items) {
    put<uint64_t>(items.size());
    put_rest(items);
  }

 private:
  std::string& out_;
};

// Reads what `Encoder` wrote. It does no I/O, and throws rather than read past the end.
class Decoder {
 public:
  explicit Decoder(std::string_view in) : in_(in) {}

  template <Plain T>
  T get() {
    T value;
    std::memcpy(&value, take(1, sizeof value), sizeof value);
    return value;
  }

  template <Plain T>
  void get_rest(std::vector<T>& items) {
    if (in_.size() % sizeof(T) != 0) throw_malformed("a list ends inside an entry");
    get_items(items, in_.size() / sizeof(T));
  }

  template <class List>
  void get_list(List& items) {
    get_items(items, get<uint64_t>());
  }

  std::string_view rest() const { return in_; }

 private:
  const char* take(uint64_t count, size_t size) {
    if (count > in_.size() / size) throw_malformed("a frame is too short");
    const char* start = in_.data();
    in_.remove_prefix(count * size);
    return start;
  }

  template <class List>
  void get_items(List& items, uint64_t count) {
    constexpr size_t size = sizeof(typename List::value_type);
    const char* start = take(count, size);
    items.resize(count);
    if (count > 0) std::memcpy(items.data(), start, count * size);
  }

  std::string_view in_;
};

// Makes text from a peer safe to show.
inline std::string printable(std::string_view text) {
  std::string shown(text.substr(0, 512));
  for (char& letter : shown) {
    if (letter < ' ' || letter > '~') letter = '?';
  }
  return shown;
}

}  // namespace ferry
