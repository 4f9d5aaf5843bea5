#pragma once

// The fixed-size parts of the protocol, which docs/internals/protocol.md describes.

#include <bit>
#include <cstdint>

#include "base/secrets.hpp"
#include "base/status.hpp"
#include "memory/layout.hpp"

namespace ferry {

static_assert(std::endian::native == std::endian::little, "the wire is little-endian");

// Each transport has a fixed bit.
struct TransportSet {
  uint32_t bits = 0;

  bool has(int bit) const { return bits >> bit & 1; }
  void add(int bit) { bits |= 1u << bit; }
  void remove(int bit) { bits &= ~(1u << bit); }
};

inline constexpr uint32_t kMagic = 0x59524654;  // "TFRY"
// All that a listener says on a connection for which it has no descriptor to spare.
inline constexpr uint32_t kMagicNoDescriptors = 0x58524654;  // "TFRX"
inline constexpr uint32_t kWireVersion = 4;

inline constexpr uint32_t kMaxRefusalBytes = 512;
inline constexpr size_t kMaxRequestBlocks = 4096;
inline constexpr uint64_t kMaxNotificationBytes = 64 * KiB;
inline constexpr uint64_t kMaxRequestBody = 64 * KiB;
// A pull through a fabric has the keys of its source too.
inline constexpr uint64_t kMaxFabricBody = 512 * KiB;
inline constexpr size_t kMaxRequestsInFlight = 256;
// Replies, and requests from a trusted peer, can list a million spans.
inline constexpr uint64_t kMaxLongBody = 256 * MiB;
inline constexpr uint64_t kMaxDescriptionBytes = 64 * MiB;

// Starts each side's first frame, in every version.
struct Preamble {
  uint32_t magic = kMagic;
  uint32_t version = kWireVersion;
};

enum class Purpose : uint32_t {
  kTransfers,
  kChannel,
  kInquiry,  // Ends at the welcome, which tells how best to reach a listener.
  kStripe,   // A further connection of the channel whose hello had the same `link` and `epoch`.
};

enum class Security : uint8_t { kNone, kAuthenticate, kEncrypt };

// The secret that a client will prove, apart from the key.
enum class Credential : uint8_t {
  kNone,
  kTicket,  // That of a region, or of a listener that has one.
  kLink,    // That which the first connection of its link has derived.
};

// The two ends of a socket that has the same IP address at both, and otherwise all zeros.
struct HostEnds {
  std::array<uint8_t, 16> ip{};  // An IPv4 address is in its mapped form.
  uint16_t client_port = 0;
  uint16_t server_port = 0;

  bool operator==(const HostEnds&) const = default;
};

struct Hello {
  static constexpr uint32_t kHasKey = 1;
  static constexpr uint32_t kDemandsKey = 2;
  // The kernel has told the client that the server is a local process of the same user.
  static constexpr uint32_t kSameUser = 4;

  // What a fence names this connection by.
  uint64_t connection_id() const { return std::bit_cast<std::array<uint64_t, 2>>(nonce)[0]; }

  Token owner;  // All zeros: whoever has published regions on this port.
  Token nonce;
  // A hello with the same `link` and a later `epoch` closes the connections of earlier epochs.
  uint64_t link;
  uint64_t epoch;
  uint64_t credential_id;
  Purpose purpose;
  uint32_t flags;
  uint16_t upgrade;  // One more than the bit of the stream to change to after the welcome, or 0.
  Security security;
  Credential credential;
  HostEnds ends;
};

struct Challenge {
  // The terms of the connection.
  static constexpr uint16_t kKeyed = 1;
  static constexpr uint16_t kEncrypted = 2;
  static constexpr uint16_t kTrusted = 4;

  Token nonce{};
  Code code = Code::kOk;
  uint16_t terms = 0;
  uint32_t cause_bytes = 0;  // The cause of a refusal follows the frame.
};

// What each end of a connection says of itself.
struct Capabilities {
  TransportSet transports;
  uint32_t reserved = 0;
  // Only for a local peer of the same user: where it can read `token`, to try a back end.
  uint64_t probe = 0;
  Token token{};
};

struct Proof {
  Digest mac;
  std::array<char, 288> address;  // Padded with zeros.
  Capabilities capabilities;
};

struct Welcome {
  Code code;
  uint16_t trusted;      // The region table's descriptor has been sent.
  uint32_t cause_bytes;  // The cause of a refused upgrade follows the frame.
  uint64_t link_id;      // The `credential_id` of the link's further connections.
  Token owner;
  Capabilities capabilities;
  Digest mac;
};

enum class Op : uint16_t {
  kOpen,
  kLookUp,
  kRead,
  kWrite,
  kPull,
  kNotify,
  kWatch,
  kLeaveNote,
  kListNotes,
  kLease,
  kFence,
};

inline bool is_write(Op op) { return op == Op::kWrite || op == Op::kPull; }
// The bodies of the other requests, and of all replies but refusals, may hold secrets and are
// sealed.
inline bool moves_data(Op op) { return op == Op::kRead || is_write(op); }

struct RegionKey {
  uint64_t id = 0;
  Token secret{};
};

struct Request {
  // The request is part of a transfer that is too large for the cache.
  static constexpr uint16_t kLarge = 1;
  // The client could not import what an earlier open gave it, so segments must be passed anew.
  static constexpr uint16_t kRetry = 2;
  // Descriptors of segments were sent just before the request.
  static constexpr uint16_t kWithSegments = 4;
  // The first write after some have expired. Until it comes, the owner refuses every write as
  // expired, so that the client can send them again in their order.
  static constexpr uint16_t kResumes = 8;

  Op op = Op::kOpen;
  uint16_t flags = 0;
  uint32_t body_bytes = 0;
  RegionKey region;
  uint64_t argument = 0;
  // When a write expires, by the owner's clock: nanoseconds since it welcomed the connection.
  uint64_t expires = 0;
};

struct Reply {
  // A pull was refused for a reason that will hold for the next one too.
  static constexpr uint16_t kLasting = 1;
  static constexpr uint16_t kExpired = 2;

  Code code = Code::kOk;
  uint16_t flags = 0;
  uint32_t body_bytes = 0;
  uint64_t value = 0;  // For a write that has landed or expired, the owner's clock.
};

// How far the owner got with the requests of a connection. It is the answer to a fence.
struct Served {
  void note_answer(bool succeeded) { refused[answered++ % refused.size()] = !succeeded; }
  // `number` counts the connection's requests from 0, and is that of one which was in flight.
  bool succeeded(uint64_t number) const {
    return number < answered && !refused[number % refused.size()];
  }

  uint64_t answered = 0;
  uint64_t landed_bytes = 0;  // Of the next request, if that is a write.
  std::array<uint8_t, kMaxRequestsInFlight> refused{};
};

}  // namespace ferry
