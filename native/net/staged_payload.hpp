#pragma once

// What staged and carried payloads have in common.

#include "device/copy.hpp"
#include "net/wire.hpp"

namespace ferry {

// The next bytes of a cursor, described in a way that outlasts the cursor's extents.
class PayloadPart {
 public:
  PayloadPart(Cursor& cursor, uint64_t nbytes) : whole_{0, nbytes} {
    while (layout_.nbytes() < nbytes) layout_.append(cursor.take_span(nbytes - layout_.nbytes()));
  }

  uint64_t nbytes() const { return whole_.length; }
  Cursor cursor() const { return Cursor(layout_, {&whole_, 1}); }

 private:
  Layout layout_;
  Extent whole_;
};

// While a copy runs, only its thread sets `buffer` and `length`.
struct Payload::Staged {
  std::unique_ptr<Staging> buffer;
  // A sender's bytes that are not yet sent, or a receiver's that are not yet being uploaded.
  Extent on_host{0, 0};
  Extent copied{0, 0};  // The bytes of the last copy that was started.
  bool allocating = false;
  std::optional<Length> length;  // A fragment's, if a carried copy has read it on the device.
};

}  // namespace ferry
