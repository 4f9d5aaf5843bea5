#pragma once

#include "memory/mapping.hpp"
#include "net/network.hpp"
#include "net/stream.hpp"
#include "streams/rdma/reader.hpp"

namespace ferry::rdma {

// All that one connection has of RDMA: its ports, its buffers, and the memory that it exports.
class Session final : public Fabric, public std::enable_shared_from_this<Session> {
 public:
  // What each end tells the other first. Its ports and their keys of the ring follow.
  struct Greeting {
    Token id;
    uint64_t ring_address;
    uint64_t ring_bytes;
  };

  // Throws kUnavailable if this host has no port, or too little locked memory.
  Session(Network& network, Role role, std::string peer_name);

  std::string greeting() const;
  // Starts the rails. Only then can memory be exported and imported.
  void hear_greeting(std::string_view theirs);
  bool greeted() const { return reader_ != nullptr; }
  // What the connection sleeps on.
  std::vector<int> descriptors() const;

  Rails& rails() { return *rails_; }
  // The peer reads `outgoing` into the same places of its own `incoming`.
  std::span<std::byte> outgoing() const { return outgoing_.bytes; }
  std::span<std::byte> incoming() const { return incoming_.bytes; }
  // Starts that read of a range, unless no rail has room.
  std::shared_ptr<Batch> fetch(Extent range);

  void progress();
  void tidy();
  // Once this returns, no read of this connection changes any memory here.
  void close();

  Transport transport() const override;
  std::shared_ptr<Export> export_memory(const Layout& layout) override;
  std::shared_ptr<FabricImport> import_memory(std::string_view descriptor) override;
  std::string why_down() override { return rails_->why_down(); }
  void poll(const Gate& end, Instant deadline) override;

 private:
  class Keys;

  Buffer make_buffer(uint64_t nbytes, Registration::Access access, uint64_t address);
  std::shared_ptr<Keys> make_keys(const Layout& layout);
  // An address by which the peer will know the range, and has never known another.
  uint64_t address_for(const Range& range);

  Network& network_;
  const Role role_;
  const std::string peer_name_;
  Greeting ours_{}, theirs_{};
  std::vector<uint32_t> their_ring_keys_;
  const std::shared_ptr<Rails> rails_;
  std::shared_ptr<Reader> reader_;
  Buffer outgoing_, incoming_, bounce_;
  std::atomic<uint64_t> next_address_;
  std::atomic<bool> told_of_staging_{false};

  std::mutex mutex_;
  std::vector<std::shared_ptr<Domain>> domains_;  // Empty once closed.
  std::vector<std::weak_ptr<Export>> exports_;
};

}  // namespace ferry::rdma
