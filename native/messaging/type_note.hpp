#pragma once

// How a message of plain buffers tells its receiver their element types. The note is empty for
// bytes, and the type's name if there is only one. Otherwise it has a line "<bytes> <name>\n" for
// each stretch of one type, with an empty name for bytes.

#include "memory/layout.hpp"

namespace ferry {

std::string type_note_of(const Layout& layout);
// Fails where a typed part of a message of `nbytes` would land in a buffer of another type.
Status check_type_note(std::string_view note, uint64_t nbytes, const Layout& destination);

}  // namespace ferry
