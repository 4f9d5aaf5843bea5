#pragma once

#include <atomic>
#include <deque>
#include <memory>

#include "memory/mapping.hpp"
#include "transport/sockets.hpp"
#include "transport/stream.hpp"

namespace ferry {

// How a sender that withdraws a message and a receiver that pulls it see each other. Each side
// stores its own number before it loads the other, so at least one of them notices.
struct OfferCounters {
  std::atomic<uint64_t> withdrawn;       // How many offers the sender has withdrawn.
  std::atomic<uint64_t> highest_pulled;  // The highest offer that the receiver has begun to pull.
};

// Bytes travel through two rings in shared memory. A local socket beside them wakes a sleeper,
// carries descriptors and shows the peer's death. The peer can scribble on all that is shared, so
// nothing read from there is used as an address unchecked.
class RingStream final : public Stream {
 public:
  static Descriptor make_rings();
  // A client's. Until the rings arrive, it acts as if it were full.
  explicit RingStream(Descriptor socket);
  // The owner's, with new rings.
  RingStream(Descriptor socket, const Descriptor& memfd);

  Transport transport() const override { return Transport::kRing; }
  size_t send(std::span<const iovec> runs) override;
  size_t receive(std::span<const iovec> runs, bool raw) override;
  size_t send_hint() override;
  void on_signal() override;
  std::optional<uint32_t> prepare_to_sleep(Wants wants) override;
  void tidy() override;

  const LocalPeer& peer() const { return peer_; }
  // Asks the kernel, where `on_signal` only remembers.
  bool peer_is_connected();

  // Send one before the frame that mentions it, so that it is there when that frame is read.
  bool send_descriptor(const Descriptor& descriptor);
  // Empty if we had no room for it.
  Descriptor take_descriptor();

  // The pull that the client still wants. The result keeps the rings mapped.
  std::shared_ptr<std::atomic<uint64_t>> wanted_pull() const;
  // For the messages that this end of a channel sends, and for the peer's. Both keep the rings
  // mapped.
  std::shared_ptr<OfferCounters> own_offers() const;
  std::shared_ptr<OfferCounters> peer_offers() const;

 private:
  enum Side { kOwner, kClient };
  struct Header;
  struct Ring;

  void attach(const Descriptor& memfd);
  Header& header() const;
  Ring& ring_from(Side writer) const;
  std::byte* bytes_from(Side writer) const;
  Side other() const { return side_ == kOwner ? kClient : kOwner; }
  uint64_t readable() const;
  uint64_t writable() const;
  void wake_if(std::atomic<uint32_t>& sleeping);

  const Side side_;
  const LocalPeer peer_;
  std::shared_ptr<Mapping> shared_;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  uint64_t sent_at_tidy_ = 0;
  uint64_t sent_at_trim_ = 0;
  bool hung_up_ = false;
  std::deque<Descriptor> descriptors_;
};

}  // namespace ferry
