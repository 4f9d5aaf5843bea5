#pragma once

// The transports of this build. Each folder of streams/ and copy/ adds its own as the module loads,
// and nothing else names one.

#include <map>

#include "device/parallel_copy.hpp"
#include "memory/segment.hpp"
#include "net/sockets.hpp"
#include "wire/frames.hpp"

namespace ferry {

class Fabric;
class Stream;
struct Network;

struct TransportInfo {
  const char* name;
  int bit;                // In a `TransportSet`, on the wire. It never changes.
  int priority;           // The highest that works is used.
  bool automatic = true;  // Used without being listed.

  // Whether the user of an engine with these transports is owed a reason if this one is not used.
  bool expected_by(TransportSet transports) const { return automatic || transports.has(bit); }
};

using Transport = const TransportInfo*;

struct ByPriority {
  bool operator()(Transport one, Transport other) const { return one->priority > other->priority; }
};
// Why each of some transports is not used.
using Reasons = std::map<Transport, std::string, ByPriority>;

enum class Role { kClient, kServer };

// What a stream is told of the connection that it will take over.
struct Upgrade {
  const Stream& base;
  Network& network;
  Role role;
  std::string peer_name;
  bool base_allowed;  // Both ends list the transport of `base` too.
};

// What a socket that probes often has heard of its peer's host. If the host vanishes, no socket to
// it still `kAnswers` by the time that the first is `kSilent`.
enum class PathState { kAnswers, kUncertain, kSilent };

// A kind of byte stream.
class StreamType {
 public:
  enum class Reach {
    kThisHost,  // It finds a listener by its id.
    kAddress,   // It finds a listener by its address, and every listener takes it.
    kUpgrade,   // It replaces a `kAddress` stream after the handshake.
  };

  // A transfer of `bulk_bytes` or more is worth several connections.
  StreamType(TransportInfo info, Reach reach, uint64_t bulk_bytes = UINT64_MAX)
      : info(info), reach(reach), bulk_bytes(bulk_bytes) {}

  // All but an upgrade have these three. `accept` leaves the socket alone if it runs out of
  // descriptors, and `connect` returns null if the listener is not on this host.
  virtual UniqueFd listen(const Token& /*id*/, const Endpoint&) const { return {}; }
  virtual std::unique_ptr<Stream> accept(UniqueFd& /*socket*/) const;
  virtual std::unique_ptr<Stream> connect(const Token& /*id*/, const Endpoint&) const;
  // For a socket from `connect`. The first has the kernel ask for a sign of life every idle second.
  virtual void probe_often(int /*socket*/) const {}
  virtual PathState state_of_path(int /*socket*/) const { return PathState::kUncertain; }
  // Throws if it cannot start, and then `base` can still carry the refusal.
  virtual std::unique_ptr<Stream> upgrade(const Upgrade&) const;
  // Whether an upgrade goes on sending users' bytes over its base, which is then encrypted.
  virtual bool keeps_base() const { return false; }

  const TransportInfo info;
  const Reach reach;
  const uint64_t bulk_bytes;
};

// What a connection's handshake has shown of its other end.
struct PeerInfo {
  LocalPeer process;  // Empty unless the stream is local.
  Capabilities capabilities;
};

// Memory of ours, as a back end offers it to peers.
class Export {
 public:
  virtual ~Export() = default;
  virtual std::string descriptor() { return {}; }
  // The segments that a peer must be passed before it can import.
  virtual std::vector<std::shared_ptr<Segment>> segments() const { return {}; }
  // Called before the memory may be freed. No peer can delay the call.
  virtual void revoke() {}
};

// A peer's export, opened here.
class Import {
 public:
  virtual ~Import() = default;
  // Moves a span from the peer's addresses to those that a copy reads. Throws kPathRefused.
  virtual Span translate(Span span) const { return span; }
  virtual const ForeignMemory* foreign() const { return kHere; }
  virtual Gate* gate() const { return nullptr; }
  // Reaches the spans that `translate` has left unmapped.
  virtual const DeviceBounce* bounce() const { return nullptr; }
  // Holding these for a moment makes the next import of the same memory faster.
  virtual std::vector<std::shared_ptr<const void>> worth_keeping() const { return {}; }
};

// A way to read a peer's memory without its threads. Such a read is a check, a copy and a check,
// and a write asks the owner to read. A call that cannot work throws kPathRefused with the reason.
class CopyBackend {
 public:
  // A back end for device memory has the name and bit of the one for host memory that it joins.
  // One that takes only some host memory has a `limit`, which tells a user why it passed some over.
  explicit CopyBackend(TransportInfo info, const char* limit = nullptr, bool for_devices = false)
      : info(info), limit(limit), for_devices(for_devices) {}

  // Whether we can read this peer's memory now. It is a local process of the same user.
  virtual void probe(const PeerInfo&) const {}
  // Exports the layout's host spans, or its device spans. Null if they are beyond its limit.
  virtual std::shared_ptr<Export> export_memory(const Layout&) const {
    return std::make_shared<Export>();
  }
  // `segments` are those that the peer has passed. Device memory opens on `near` if it can.
  virtual std::shared_ptr<Import> import_memory(const PeerInfo& peer, Imports& segments,
                                                std::string_view descriptor, Device near) const = 0;

  const TransportInfo info;
  const char* const limit;
  const bool for_devices;
};

// Registration returns true, so that it can initialise a static variable.
bool add_transport(const StreamType* stream);
bool add_transport(const CopyBackend* backend);

// Highest priority first. The back ends are those for host memory.
const std::vector<const StreamType*>& stream_types();
const std::vector<const CopyBackend*>& copy_backends();
// Null if this build has no back end for device memory.
const CopyBackend* device_backend();
const StreamType* stream_type_with(int bit);
const CopyBackend* copy_backend_with(int bit);

// Whether an engine with these transports uses the stream: for its bytes or, if it is local, for
// the requests of a copy back end.
bool uses(TransportSet transports, const StreamType& stream);

}  // namespace ferry
