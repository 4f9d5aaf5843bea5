#pragma once

// Moving memory between two processes through the copy back ends. Reads, writes and messages all
// choose a back end, describe their memory and import the peer's in this one way.

#include <set>

#include "net/fabric.hpp"

namespace ferry {

// The exports of one layout, each made when a peer first needs it. Any thread may use it.
class ExportedMemory {
 public:
  struct Offer {
    Transport transport;
    std::string descriptor;  // Followed by spans, it is what `PeerMemory::import` takes.
    std::vector<std::shared_ptr<Segment>> segments;
  };

  // Whether a peer's copy of `nbytes` in so many blocks of the layout beats sending them.
  static bool pays(const Layout& layout, uint64_t nbytes, size_t blocks);

  // Exports by the best allowed back end that can take the layout. Call it under a pin.
  std::optional<Offer> offer(const Layout& layout, TransportSet allowed,
                             Reasons* passed_over = nullptr);
  // The offer with all the spans of its layout.
  static std::string describe(const Offer& offer, const Layout& layout);
  // The descriptor for the peer of one fabric. Call it under a pin. Throws kPathRefused.
  std::string offer(const Layout& layout, const std::shared_ptr<Fabric>& fabric);
  void revoke();

 private:
  Export* by(const CopyBackend& backend, const Layout& layout);

  std::mutex mutex_;
  std::map<const CopyBackend*, std::shared_ptr<Export>> exports_;
  std::map<std::weak_ptr<Fabric>, std::shared_ptr<Export>, std::owner_less<>> by_fabric_;
};

// What one connection knows and has imported of its peer's memory. Any thread may use it.
class PeerMemory {
 public:
  PeerMemory(TransportSet ours, PeerInfo peer) : ours_(ours), peer_(peer) {}

  const PeerInfo& peer() const { return peer_; }
  bool trusted() const { return peer_.process.same_user; }
  // Empty if both ends allow the transport.
  std::string why_not_allowed(Transport transport) const;
  // Empty if we can read the peer's memory through it now.
  std::string why_not_usable(const CopyBackend& backend) const;
  // The back ends by which the peer may be offered our memory.
  TransportSet exportable() const;

  // The back end that a description is for. Throws if there is none.
  static const CopyBackend& backend_of(std::string_view description);
  // Throws kPathRefused with the reason.
  std::shared_ptr<const CopySource> import(std::string_view description, Device near);
  Imports& segments() { return segments_; }

  // Called about twice a second. It lets go of what the peer has freed or no longer offers.
  void tidy();
  void clear();

 private:
  const TransportSet ours_;
  const PeerInfo peer_;
  Imports segments_;
  std::mutex mutex_;
  // Opening device memory takes far longer than most copies, and the peer does not say when it
  // frees some. So what an import has opened is kept for a second or so.
  std::set<std::shared_ptr<const void>> recent_, older_;
};

}  // namespace ferry
