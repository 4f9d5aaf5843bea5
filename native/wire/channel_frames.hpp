#pragma once

// What travels on a channel after the handshake. docs/internals/protocol.md describes it.

#include <compare>

#include "wire/frames.hpp"

namespace ferry {

// A message up to this size is sent eagerly, while the window has room.
inline constexpr uint64_t kMaxEagerBytes = 64 * KiB;
inline constexpr uint64_t kEagerWindow = 4 * MiB;
// Other messages are offered, and their bytes stay with the sender until they are wanted.
inline constexpr uint64_t kOfferWindow = 16 * MiB;
// What a message takes of its window beyond its body, so that empty ones are bounded too.
inline constexpr uint64_t kMessageCharge = 256;
inline constexpr uint64_t kMaxNoteBytes = 8 * MiB;
inline constexpr uint64_t kMaxGoodbyeBytes = 512;

// Messages match receives with the same key, in order.
struct MatchKey {
  // Messages in this space go to the matcher that an engine's pooled channels share.
  static constexpr uint8_t kPooled = 255;
  // In this space, a pooled channel fetches large messages before any receive, within a budget.
  static constexpr uint8_t kActive = 254;

  uint8_t space = 0;
  uint64_t tag = 0;

  auto operator<=>(const MatchKey&) const = default;
};

struct ChannelFrame {
  enum Kind : uint8_t {
    kOpen,
    kGoodbye,
    kPing,
    kPong,
    // From the sender of a message.
    kEager,
    kOffer,
    kWithdraw,
    kChunk,
    // From the receiver of a message.
    kCredit,
    kFetch,
    kPulling,
    kPause,
    kDone,
    kProgress,
  };

  // The sender of a withdrawn offer has a copy, from which a receive that has begun can finish.
  static constexpr uint8_t kCopied = 1;
  // The offered memory is on a device.
  static constexpr uint8_t kFromDevice = 2;
  // Descriptors of segments were sent just before the offer.
  static constexpr uint8_t kWithSegments = 4;

  Kind kind = kOpen;
  uint8_t flags = 0;
  uint8_t space = 0;
  uint8_t form = 0;  // How the layer above reads the note. 0: there is none.
  uint32_t body_bytes = 0;
  uint64_t id = 0;   // The id of an offer.
  uint64_t tag = 0;  // In frames about a fetch, the number that the receiver gave it.
  uint64_t nbytes = 0;
};

}  // namespace ferry
