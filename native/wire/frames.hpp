#pragma once

// The fixed-size parts of the protocol, which docs/protocol.md describes.

#include <bit>
#include <cstdint>

#include "base/secrets.hpp"
#include "base/status.hpp"
#include "memory/layout.hpp"

namespace ferry {

static_assert(std::endian::native == std::endian::little, "the wire is little-endian");

// Fastest first.
enum class Transport : uint8_t { kMapped, kCma, kRing, kUcx, kTcp };
inline constexpr const char* kTransportNames[] = {"mapped", "cma", "ring", "ucx", "tcp"};

struct TransportSet {
  uint32_t bits = 0;

  bool has(Transport transport) const { return bits >> static_cast<int>(transport) & 1; }
  bool has_local() const {
    return has(Transport::kMapped) || has(Transport::kCma) || has(Transport::kRing);
  }
};

inline constexpr uint32_t kMagic = 0x59524654;  // "TFRY"
// All that a listener says on a connection for which it has no descriptor to spare.
inline constexpr uint32_t kMagicNoDescriptors = 0x58524654;  // "TFRX"
inline constexpr uint32_t kWireVersion = 2;

inline constexpr size_t kMaxRequestBlocks = 4096;
inline constexpr uint64_t kMaxNotificationBytes = 64 * KiB;
inline constexpr uint64_t kMaxRequestBody = 64 * KiB;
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
};

struct Hello {
  Token owner;  // All zeros: whoever has published regions on this port.
  Token nonce;
  // A later epoch of a link ends the connections of its earlier ones.
  uint64_t link;
  uint64_t epoch;
  Purpose purpose;
  uint16_t keyed;
  uint16_t over_ucx;  // Both ends change to UCX after the welcome.
};

struct Challenge {
  Token nonce;
  uint64_t keyed;
};

struct Proof {
  Digest mac;
  std::array<char, 288> address;  // Padded with zeros.
};

struct Welcome {
  Code code;
  uint16_t trusted;  // The region table's descriptor has been sent.
  TransportSet transports;
  Token owner;
  uint64_t probe;  // Where the owner keeps `owner`, to try cma on.
  Digest mac;
};

enum class Op : uint16_t {
  kOpen,
  kLookUp,
  kMap,
  kRead,
  kWrite,
  kOffer,
  kPull,
  kNotify,
  kCheck,
  kHold,
  kRelease,
};

struct RegionKey {
  uint64_t id = 0;
  Token secret{};
};

struct Request {
  // The request is part of a transfer that is too large for the cache.
  static constexpr uint16_t kLarge = 1;
  // A pull's body starts with the description of a `DeviceExport`, in which its runs lie.
  static constexpr uint16_t kFromDevice = 2;

  Op op = Op::kCheck;
  uint16_t flags = 0;
  uint32_t body_bytes = 0;
  RegionKey region;
  uint64_t argument = 0;
};

struct Reply {
  static constexpr uint16_t kWithDescriptor = 1;

  Code code = Code::kOk;
  uint16_t flags = 0;
  uint32_t body_bytes = 0;
  uint64_t value = 0;
};

// Where the owner finds the next bytes of a pull.
struct SourceRun {
  uint64_t segment;  // 0: `position` is an address in the writer.
  uint64_t position;
  uint64_t length;
};

}  // namespace ferry
