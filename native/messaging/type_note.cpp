#include "messaging/type_note.hpp"

#include <charconv>

#include "base/codec.hpp"

namespace ferry {
namespace {

Status check_stretch(std::string_view type, uint64_t start, uint64_t end, const Layout& layout) {
  if (type.empty() || start >= std::min(end, layout.nbytes())) return {};
  for (size_t i = layout.index_at(start); i < layout.size() && layout.start_of(i) < end; ++i) {
    if (layout[i].dtype && *layout[i].dtype != type)
      return type_mismatch("message", printable(type), *layout[i].dtype);
  }
  return {};
}

}  // namespace

std::string type_note_of(const Layout& layout) {
  if (!layout.typed()) return {};
  if (layout.dtype()) return *layout.dtype();
  std::string note;
  uint64_t nbytes = 0;
  for (size_t i = 0; i < layout.size(); ++i) {
    const std::string* type = layout[i].dtype;
    nbytes += layout[i].nbytes;
    if (i + 1 < layout.size() && layout[i + 1].dtype == type) continue;
    note += std::to_string(std::exchange(nbytes, 0)) + ' ' + (type ? *type : "") + '\n';
  }
  return note;
}

Status check_type_note(std::string_view note, uint64_t nbytes, const Layout& destination) {
  if (!destination.typed()) return {};
  if (!note.ends_with('\n')) return check_stretch(note, 0, nbytes, destination);
  for (uint64_t start = 0; !note.empty();) {
    std::string_view state = note.substr(0, note.find('\n'));
    note.remove_prefix(state.size() + 1);
    uint64_t length = 0;
    auto [rest, error] = std::from_chars(state.data(), state.data() + state.size(), length);
    state.remove_prefix(rest - state.data());
    if (error != std::errc() || !state.starts_with(' ') || length > nbytes - start)
      return {Code::kInvalid, "the element types that the sender gave do not fit its message"};
    Status status = check_stretch(state.substr(1), start, start + length, destination);
    if (!status.ok()) return status;
    start += length;
  }
  return {};
}

}  // namespace ferry
